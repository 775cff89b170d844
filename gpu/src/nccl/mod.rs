//! NCCL and RCCL as a transport, loaded at run time.

mod api;
mod neighbours;

use std::ffi::c_int;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use moeity_core::host::flags::Backoff;
use moeity_core::ops::{Collective, RawStream, Transfer, Wait};
use moeity_core::{Backend, Communicator, Error, Result, Stream};

use self::api::{Api, IN_PROGRESS, Pointer, UINT8, UniqueId, call};
use self::neighbours::Neighbours;
use crate::Vendor;

/// The size of an `ncclUniqueId`.
pub const ID_BYTES: usize = 128;
/// How long to wait for a communicator to end, before leaving that to its thread.
const PATIENCE: Duration = Duration::from_secs(5);

/// Loads a vendor's library and every function that is used, and returns its version code.
pub fn version(vendor: Vendor) -> Result<i32> {
    Api::get(vendor)?.version()
}

/// Starts a group. One rank calls this, and hands the result to all.
pub fn unique_id(backend: &Backend) -> Result<[u8; ID_BYTES]> {
    let (api, mut id) = (Api::of(backend)?, UniqueId([0; _]));
    // SAFETY: the output is valid.
    backend.runtime().with_device(&mut || unsafe { call!(api, ncclGetUniqueId(&mut id)) })?;
    Ok(id.0)
}

/// Joins the group of `id`, and waits for all its ranks.
pub fn join(
    backend: &Backend,
    id: &[u8; ID_BYTES],
    rank: usize,
    ranks: usize,
) -> Result<Communicator> {
    let limit = moeity_core::limits::MAX_RANKS;
    if ranks > limit {
        return Err(Error::Limit { what: "the number of ranks", value: ranks, limit });
    } else if rank >= ranks {
        return Err(Error::invalid("rank", format!("is {rank}, but there are {ranks} ranks")));
    }
    let mut group = Group {
        api: Api::of(backend)?,
        backend: backend.clone(),
        handle: 0,
        is_ours: true,
        neighbours: Neighbours::join(id),
        failure: None,
    };
    // SAFETY: the device is current, and the output is valid.
    backend.runtime().with_device(&mut || unsafe {
        let mut handle = 0;
        call!(
            group.api,
            ncclCommInitRank(&mut handle, ranks as c_int, UniqueId(*id), rank as c_int)
        )?;
        group.handle = handle;
        Ok(())
    })?;
    Ok(Communicator::new(group, rank, ranks))
}

/// Uses an engine's `ncclComm_t`, which is never destroyed or aborted here.
///
/// # Safety
///
/// The communicator is of the library that this process has loaded, and outlives the result. No
/// other thread uses it during our calls.
pub unsafe fn borrow(backend: &Backend, communicator: u64) -> Result<Communicator> {
    let (api, handle) = (Api::of(backend)?, communicator as Pointer);
    if handle == 0 {
        return Err(Error::invalid("communicator", "is null"));
    }
    let [mut rank, mut ranks, mut device] = [0; 3];
    // SAFETY: the caller's promise, and the outputs are valid.
    unsafe {
        call!(api, ncclCommUserRank(handle, &mut rank))?;
        call!(api, ncclCommCount(handle, &mut ranks))?;
        call!(api, ncclCommCuDevice(handle, &mut device))?;
    }
    if device as usize != backend.info().ordinal {
        let reason = format!("is of device {device}, not {}", backend.info().ordinal);
        return Err(Error::invalid("communicator", reason));
    }
    let group = Group {
        api,
        backend: backend.clone(),
        handle,
        is_ours: false,
        neighbours: Neighbours::default(),
        failure: None,
    };
    Ok(Communicator::new(group, rank as usize, ranks as usize))
}

struct Group {
    api: &'static Api,
    backend: Backend,
    /// 0 once it has been aborted.
    handle: Pointer,
    is_ours: bool,
    neighbours: Neighbours,
    failure: Option<Error>,
}

impl Group {
    /// Runs `work`, unless the group has failed. Its error fails the group.
    fn attempt(
        &mut self,
        stream: &Stream,
        wait: Wait,
        work: impl Fn(&Self) -> Result<()>,
    ) -> Result<()> {
        if stream.backend().info() != self.backend.info() {
            return Err(Error::invalid("stream", "is of another device than the communicator"));
        }
        self.failure.clone().map_or(Ok(()), Err)?;
        let Err(cause) = self.backend.runtime().with_device(&mut || work(self)) else {
            return Ok(());
        };
        self.end(self.api.ncclCommAbort);
        let error = Error::Collective {
            library: self.api.name,
            phase: wait.phase,
            reason: cause.to_string(),
        };
        Err(self.failure.insert(error).clone())
    }

    /// Aborts or destroys the communicator, if it is ours. Both calls wait until every graph that
    /// captured it is gone, and our caller may hold one, so they get a thread of their own.
    fn end(&mut self, call: unsafe extern "C" fn(Pointer) -> c_int) {
        if !self.is_ours || self.handle == 0 {
            return;
        }
        let (api, backend, handle) =
            (self.api, self.backend.clone(), std::mem::take(&mut self.handle));
        let (done, has_ended) = mpsc::channel::<()>();
        let end = move || {
            // SAFETY: the communicator is ours, and is not used again.
            let _ = backend
                .runtime()
                .with_device(&mut || api.check("ending a communicator", unsafe { call(handle) }));
            drop((backend, done));
        };
        if thread::Builder::new().spawn(end).is_ok() {
            let _ = has_ended.recv_timeout(PATIENCE);
        }
    }

    /// Waits until the communicator is idle and `is_done`, or has failed, or the deadline passes.
    fn poll(&self, wait: Wait, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let mut backoff = Backoff::start();
        loop {
            let (is_late, mut state) = (backoff.waited() > wait.deadline, 0);
            // SAFETY: the communicator is live, and the output is valid.
            unsafe { call!(self.api, ncclCommGetAsyncError(self.handle, &mut state)) }?;
            self.api.check("a transfer", state)?;
            if state != IN_PROGRESS && is_done()? {
                return Ok(());
            } else if is_late {
                return Err(Error::invalid(
                    "deadline",
                    "passed, and the library cannot say whom it waits for",
                ));
            } else if backoff.is_interrupted() {
                return Err(moeity_core::interrupt::error());
            }
            backoff.pause();
        }
    }
}

impl Collective for Group {
    unsafe fn all_to_all(
        &mut self,
        stream: &Stream,
        transfers: &[Transfer],
        wait: Wait,
    ) -> Result<()> {
        // SAFETY: the communicator and the stream are live, and the caller vouches for the spans.
        self.attempt(stream, wait, |group @ &Self { api, handle, .. }| unsafe {
            call!(api, ncclGroupStart())?;
            let queued = transfers.iter().try_for_each(|&Transfer { peer, send, receive }| {
                let (peer, stream) = (peer as c_int, stream.handle() as Pointer);
                if send.bytes > 0 {
                    call!(
                        api,
                        ncclSend(
                            send.address.0 as Pointer,
                            send.bytes,
                            UINT8,
                            peer,
                            handle,
                            stream
                        )
                    )?;
                }
                if receive.bytes > 0 {
                    call!(
                        api,
                        ncclRecv(
                            receive.address.0 as Pointer,
                            receive.bytes,
                            UINT8,
                            peer,
                            handle,
                            stream
                        )
                    )?;
                }
                Ok(())
            });
            queued.and(call!(api, ncclGroupEnd()))?;
            // A communicator that does not block may not have queued its kernel yet.
            group.poll(wait, || Ok(true))
        })
    }

    fn wait(&mut self, stream: &Stream, wait: Wait) -> Result<()> {
        // SAFETY: `stream` keeps its handle valid.
        let is_idle = || unsafe { stream.backend().runtime().is_idle(RawStream(stream.handle())) };
        self.attempt(stream, wait, |group| group.poll(wait, is_idle))
    }

    fn meet_neighbours(&mut self, stream: &Stream, wait: Wait) -> Result<()> {
        self.neighbours.arrive();
        self.attempt(stream, wait, |group| {
            group.poll(wait, || Ok(group.neighbours.have_all_arrived()))
        })
    }

    fn may_be_stuck(&self) -> bool {
        self.failure.is_some() && !self.is_ours
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.end(self.api.ncclCommDestroy);
    }
}
