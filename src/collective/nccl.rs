use moeity_core::{Backend, Communicator, Result};

/// The name of a group of NCCL or RCCL ranks: an `ncclUniqueId`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// Starts a group. One rank calls this, and hands the bytes to all by any means.
    pub fn new(backend: &Backend) -> Result<Self> {
        moeity_gpu::nccl::unique_id(backend).map(Self)
    }
}

/// Joins the group `id` with NCCL or RCCL, as `backend` needs. Each rank has a GPU of its own.
///
/// It returns when all ranks have joined; the library gives that no deadline.
pub fn nccl(backend: &Backend, id: &NcclId, rank: usize, ranks: usize) -> Result<Communicator> {
    moeity_gpu::nccl::join(backend, &id.0, rank, ranks)
}

/// Uses an engine's own `ncclComm_t`, which is never destroyed here.
///
/// Nor is it aborted: after an error its kernels may be stuck until the engine does that, so the
/// exchange's memory is leaked instead of freed. Abort it before you drop a buffer, a graph or a
/// layer, since those wait for the stream.
///
/// # Safety
///
/// The communicator is of the library that this process has loaded, and outlives the result and
/// every exchange over it. No other thread uses it during their calls.
pub unsafe fn nccl_borrowed(backend: &Backend, communicator: u64) -> Result<Communicator> {
    // SAFETY: the caller's promise.
    unsafe { moeity_gpu::nccl::borrow(backend, communicator) }
}
