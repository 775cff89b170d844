//! The operations of moeity in SIMD and threads. Engines use it through the crate `moeity`.
//!
//! - The instruction set is chosen at run time. All of them give the same bits, but for bf16 dot
//!   products, so ranks on different machines agree.
//! - The thread pool is our own, since a call must not allocate and must come from any thread.
//! - Work is shared out by what it writes, never by a caller's indices, which may repeat.

mod combine;
mod exchange;
mod ids;
mod lanes;
mod multiply;
mod permute;
mod pool;
mod route;
mod rows;
mod sets;
mod simd;
mod sort;
#[cfg(test)]
mod tests;

use moeity_core::host::HostRuntime;
use moeity_core::limits::{MAX_SHARED_EXPERTS, MAX_TOP_K};
use moeity_core::ops::{Operations, Runtime};
use moeity_core::{Backend, DeviceInfo, Error, Result};
pub use sets::InstructionSet;

use crate::multiply::TileKernels;
use crate::pool::Pool;
use crate::simd::Simd;

const MAX_SLOTS: usize = MAX_TOP_K + MAX_SHARED_EXPERTS;
const MAX_THREADS: usize = 1024;

/// The settings of a CPU backend.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Cpu {
    threads: Option<usize>,
    instruction_set: Option<InstructionSet>,
}

impl Cpu {
    /// One thread for each core, and the widest instruction set that the machine has.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses this many threads, the caller's included. With 1 it starts none.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Uses this instruction set, which the machine must have.
    pub fn instruction_set(self, set: InstructionSet) -> Self {
        Self { instruction_set: Some(set), ..self }
    }

    /// Starts the threads. They serve one call at a time; a call that finds them busy works alone.
    pub fn backend(self) -> Result<Backend> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let threads = match self.threads.unwrap_or_else(cores) {
            0 => return Err(Error::invalid("threads", "must be at least 1")),
            value @ ..=MAX_THREADS => value,
            value => {
                return Err(Error::Limit {
                    what: "the number of threads",
                    value,
                    limit: MAX_THREADS,
                });
            }
        };
        let set = self.instruction_set.unwrap_or_else(InstructionSet::widest);
        let mut info = DeviceInfo::new("cpu", std::env::consts::ARCH, set.to_string());
        info.processors = threads;
        let unavailable = |reason| Error::Unavailable { backend: "cpu", reason };
        let pool = Pool::new(threads)
            .map_err(|error| unavailable(format!("cannot start a thread: {error}")))?;
        set.backend(Parts { pool, runtime: HostRuntime::new(info) })
            .ok_or_else(|| unavailable(format!("this machine lacks {set}")))
    }
}

/// A backend, but for its instruction set.
struct Parts {
    pool: Pool,
    runtime: HostRuntime,
}

impl Parts {
    fn backend<S: Simd>(self, simd: S, tiles: TileKernels) -> Backend {
        Backend::new(Tuned { simd, tiles, pool: self.pool, runtime: self.runtime })
    }
}

struct Tuned<S> {
    simd: S,
    tiles: TileKernels,
    pool: Pool,
    runtime: HostRuntime,
}

impl<S: Simd> Operations for Tuned<S> {
    fn runtime(&self) -> &dyn Runtime {
        &self.runtime
    }
}

/// The first `len` elements of stack memory, as `value`. Clearing it all would cost a small call
/// more than its work.
#[inline(always)]
fn filled<T: Copy>(memory: &mut [std::mem::MaybeUninit<T>], len: usize, value: T) -> &mut [T] {
    let used = &mut memory[..len];
    used.fill(std::mem::MaybeUninit::new(value));
    // SAFETY: every element was just written.
    unsafe { used.assume_init_mut() }
}
