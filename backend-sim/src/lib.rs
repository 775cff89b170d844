//! Executes the GPU source of moeity on the CPU, at 32 or 64 lanes.
//!
//! The source is compiled as host C++, and each thread of a block is a fiber. A launch runs at once
//! on the caller's thread, one block after another; blocks, waves and lanes run in an order drawn
//! from a seed. A divergent barrier or collective, a deadlock and a write past the end of shared
//! memory are errors that name the kernel and the block.
//!
//! ```
//! use moeity_sim::{Lanes, Simulator};
//!
//! let backend = Simulator::new(Lanes::SixtyFour).seed(7).backend();
//! assert_eq!(backend.info().backend, "sim64");
//! ```

/// Tells the tests' counter what happens.
macro_rules! counter {
    ($event:ident($($argument:expr),*)) => {
        #[cfg(test)]
        crate::tests::counter::$event($($argument),*);
    };
}

mod block;
pub mod clock;
mod device;
mod fault;
mod grid;
pub mod matrix;
mod memory;
mod races;
mod stacks;
mod stream;
#[cfg(test)]
mod tests;
mod thread;

use moeity_core::{Backend, Result};
use moeity_kernels::Launch;

pub use crate::matrix::MatrixCores;
pub use crate::memory::POISON;

/// Ticks a second of the kernels' virtual clock.
pub const CLOCK_RATE: u64 = 1_000_000_000;

/// Threads in a wave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lanes {
    /// As on NVIDIA, and on AMD's RDNA.
    ThirtyTwo = 32,
    /// As on AMD's CDNA.
    SixtyFour = 64,
}

impl Lanes {
    fn usual_cores(self) -> MatrixCores {
        match self {
            Self::ThirtyTwo => MatrixCores::Nvidia,
            Self::SixtyFour => MatrixCores::Gfx9,
        }
    }
}

/// The settings of a simulated device.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Simulator {
    cores: MatrixCores,
    seed: u64,
    processors: usize,
}

impl Simulator {
    /// A device with seed 0 and two multiprocessors.
    pub fn new(lanes: Lanes) -> Self {
        Self { cores: lanes.usual_cores(), seed: 0, processors: 2 }
    }

    /// For the kernels' tests: chooses the matrix cores, and with them the lanes and the target that
    /// launches are planned for. Otherwise 32 lanes have NVIDIA's, and 64 have gfx9's.
    #[doc(hidden)]
    pub fn matrix_cores(self, cores: MatrixCores) -> Self {
        Self { cores, ..self }
    }

    /// Chooses the order in which blocks, waves and lanes run.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The multiprocessors that launch plans size their grids by; 0 counts as 1.
    pub fn processors(self, processors: usize) -> Self {
        Self { processors: processors.max(1), ..self }
    }

    /// Creates a new device, with an ordinal of its own.
    pub fn backend(self) -> Backend {
        moeity_kernels::backend(device::SimulatedDevice::new(self))
    }
}

/// Runs one launch on the caller's thread, for a driver double that has its own streams and memory.
///
/// All such launches in a process count as peers: one that waits sees its clock stand still while
/// another works.
///
/// # Safety
///
/// The argument keeps the kernel within host memory that is valid during the call, and that
/// nothing else accesses meanwhile but as the kernel expects.
pub unsafe fn execute(lanes: Lanes, seed: u64, launch: &Launch<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { execute_on(lanes.usual_cores(), seed, launch) }
}

/// Like [`execute`], for a launch that was planned for a target with these matrix cores.
///
/// # Safety
///
/// As for [`execute`].
pub unsafe fn execute_on(cores: MatrixCores, seed: u64, launch: &Launch<'_>) -> Result<()> {
    static PEERS: std::sync::LazyLock<clock::Peers> = std::sync::LazyLock::new(clock::Peers::new);
    let grid = grid::Grid::new(cores, launch)?;
    // SAFETY: the caller's promise.
    unsafe { grid::Worker::borrow().run(&grid, launch.argument, seed, &PEERS) }
}

/// Locks, whatever became of an earlier holder: no panic leaves our state half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
