use moeity_core::Result;
use moeity_core::ops::{RawStream, Runtime};

use crate::{Kernel, Target};

/// Something that runs the kernels. It holds no MoE logic.
///
/// # Safety
///
/// A launch runs the kernel's source, in stream order, with the lanes of [`Self::target`].
pub unsafe trait Device: Runtime {
    /// What the kernels are compiled for, which decides the lanes and the variants.
    fn target(&self) -> Target;

    /// Ticks a second of the kernels' `clock_ticks`.
    fn clock_rate(&self) -> u64;

    /// Compiles and loads those of `kernels` that are not loaded yet. Once it returns, launching
    /// them neither loads code nor allocates. One that the target lacks is an error.
    fn load(&self, kernels: &[Kernel]) -> Result<()>;

    /// Queues a loaded kernel, from the caller's thread. One that is not loaded is an error.
    ///
    /// # Safety
    ///
    /// The stream is live and of this device, and the arguments keep the kernel within memory that
    /// stays valid until it has run.
    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> Result<()>;
}

/// One launch. Grids and blocks have one dimension.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    /// What runs.
    pub kernel: Kernel,
    /// Blocks in the grid, at least one.
    pub blocks: u32,
    /// Threads in a block: a multiple of 64, up to [`Kernel::max_threads`].
    pub threads: u32,
    /// Dynamic shared memory, up to [`Kernel::max_shared_bytes`]. No kernel has any other.
    pub shared_bytes: u32,
    /// The kernel's one argument: [`Kernel::argument_bytes`] bytes, aligned to 8.
    pub argument: &'a [u8],
}
