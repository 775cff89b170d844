//! Running a launch: its limits, the order of its blocks, and the fibers that it borrows.

use std::cell::Cell;
use std::sync::Mutex;

use fastrand::Rng;
use moeity_core::{Error, Result};
use moeity_kernels::{Kernel, Launch};

use crate::block::Scheduler;
use crate::clock::Peers;
use crate::fault::Fault;
use crate::matrix::MatrixCores;
use crate::memory::Shared;
use crate::races::Races;
use crate::thread::{Block, Entry, Fiber, MAX_THREADS, Thread, suspend};
use crate::{Lanes, lock, stacks};

unsafe extern "C" {
    safe static moeity_sim_entriesNvidia: [Entry; Kernel::ALL.len()];
    safe static moeity_sim_entriesGfx9: [Entry; Kernel::ALL.len()];
    // These two have only the kernels that use matrix cores.
    safe static moeity_sim_entriesGfx11: [Option<Entry>; Kernel::ALL.len()];
    safe static moeity_sim_entriesGfx12: [Option<Entry>; Kernel::ALL.len()];
}

/// A launch within its limits, less its argument.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub name: &'static str,
    pub entry: Entry,
    pub lanes: Lanes,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

impl Grid {
    pub fn new(cores: MatrixCores, launch: &Launch<'_>) -> Result<Self> {
        let &Launch { kernel, blocks, threads, shared_bytes, argument } = launch;
        let name = kernel.name();
        let refuse = |what: String| Err(Error::invalid("launch", format!("of {name} has {what}")));
        // The most that CUDA takes, and the most threads that HIP does.
        let max_blocks = (u32::MAX / threads.max(1)).min(i32::MAX as u32);
        let max_threads = kernel.max_threads().min(MAX_THREADS as u32);
        if threads == 0 || threads % 64 != 0 || threads > max_threads {
            return refuse(format!("{threads} threads, not a multiple of 64 up to {max_threads}"));
        }
        if blocks == 0 || blocks > max_blocks {
            return refuse(format!("{blocks} blocks, not 1 to {max_blocks}"));
        }
        if shared_bytes > kernel.max_shared_bytes() {
            let limit = kernel.max_shared_bytes();
            return refuse(format!("{shared_bytes} bytes of shared memory, above {limit}"));
        }
        if argument.len() != kernel.argument_bytes() {
            let (found, expected) = (argument.len(), kernel.argument_bytes());
            return refuse(format!("an argument of {found} bytes, not {expected}"));
        }
        let (lanes, usual) = (cores.lanes(), moeity_sim_entriesNvidia[kernel.index()]);
        let entry = match cores {
            MatrixCores::Nvidia => usual,
            MatrixCores::Gfx9 => moeity_sim_entriesGfx9[kernel.index()],
            MatrixCores::Gfx11 => moeity_sim_entriesGfx11[kernel.index()].unwrap_or(usual),
            MatrixCores::Gfx12 => moeity_sim_entriesGfx12[kernel.index()].unwrap_or(usual),
        };
        Ok(Self { name, entry, lanes, blocks, threads, shared_bytes })
    }
}

/// Workers that nobody has borrowed. Stacks are costly to map, and rank threads come and go.
static IDLE: Mutex<Vec<Resources>> = Mutex::new(Vec::new());

/// What running a block takes. It grows to the largest block that it has run.
#[derive(Default)]
struct Resources {
    fibers: Vec<Fiber>,
    /// Never resized, since the fibers point into it.
    threads: Vec<Thread>,
    shared: Shared,
    races: Races,
    clock: u64,
}

// SAFETY: between launches each fiber rests in its own loop, which uses nothing thread-local, and
// every pointer is to this value's own heap memory or is set anew by the next launch.
unsafe impl Send for Resources {}

/// Runs one launch at a time.
pub struct Worker(Option<Resources>);

impl Worker {
    /// It takes its resources at the first launch, and gives them back when dropped.
    pub fn borrow() -> Self {
        Self(None)
    }

    /// Runs a grid to its end, or to its first fault.
    ///
    /// # Safety
    ///
    /// The kernel is safe to run with `argument`, which has the size of its struct.
    pub unsafe fn run(
        &mut self,
        grid: &Grid,
        argument: &[u8],
        seed: u64,
        peers: &Peers,
    ) -> Result<()> {
        let launched = peers.launch();
        let own = self.0.get_or_insert_with(|| lock(&IDLE).pop().unwrap_or_default());
        let (threads, shared_bytes) = (grid.threads as usize, grid.shared_bytes as usize);
        own.grow(threads)?;
        let mut rng = Rng::with_seed(seed);

        counter!(begin_launch(grid));
        own.races.begin_launch(grid.blocks, threads);
        let outcome = block_order(&mut rng, grid.blocks).try_for_each(|index| {
            let block = Block {
                entry: grid.entry,
                suspend,
                argument: argument.as_ptr(),
                shared: own.shared.fresh(shared_bytes)?.pointer(),
                clock: Cell::new(own.clock),
                clock_reads: Cell::new(0),
                index,
                threads: grid.threads,
                blocks: grid.blocks,
            };
            own.races.begin_block();
            let scheduler = Scheduler::new(
                &own.threads[..threads],
                &mut own.fibers[..threads],
                &mut own.races,
                &mut rng,
                grid.lanes as usize,
            );
            // SAFETY: the caller vouches for the kernel. A fiber that a fault leaves inside one is
            // dropped below.
            let mut outcome = unsafe { scheduler.run(&block, &launched) };
            counter!(end_block());
            own.clock = block.clock.get();
            if outcome.is_ok() && own.shared.is_overrun(shared_bytes) {
                outcome = Err(Fault::shared_overrun(shared_bytes));
            }
            outcome.map_err(|fault| {
                own.fibers.clear();
                fault.into_error(grid.name, index)
            })
        });
        own.races.end_launch();
        outcome
    }

    /// Notes that the host has waited for this worker's launches.
    pub fn synchronize(&mut self) {
        if let Some(own) = &mut self.0 {
            own.races.synchronize();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.synchronize();
        lock(&IDLE).extend(self.0.take());
    }
}

impl Resources {
    fn grow(&mut self, threads: usize) -> Result<()> {
        if self.threads.is_empty() {
            self.threads = (0..MAX_THREADS as u32).map(Thread::new).collect();
        }
        while self.fibers.len() < threads {
            for stack in stacks::allocate(self.fibers.len())? {
                // SAFETY: the threads never move, and are dropped after the fibers.
                self.fibers.push(unsafe { Fiber::new(&self.threads[self.fibers.len()], stack) });
            }
        }
        Ok(())
    }
}

/// A random permutation that needs no table: a bijection on the next power of two, filtered.
fn block_order(rng: &mut Rng, blocks: u32) -> impl Iterator<Item = u32> + use<> {
    let span = blocks.next_power_of_two();
    let shift = span.trailing_zeros().div_ceil(2).max(1);
    let keys = [(); 3].map(|()| (rng.u32(..) | 1, rng.u32(..)));
    let round = move |index: u32, (factor, offset): (u32, u32)| {
        let index = index.wrapping_mul(factor).wrapping_add(offset) & (span - 1);
        index ^ index >> shift
    };
    (0..span).map(move |index| keys.into_iter().fold(index, round)).filter(move |&i| i < blocks)
}
