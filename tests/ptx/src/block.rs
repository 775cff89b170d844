//! The scheduler of a grid's blocks, and of each block's warps.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::Instant;

use fastrand::Rng;
use moeity_sim::clock::{Launched, Peers};
use moeity_sim::matrix::Accumulation;

use crate::counts::Meter;
use crate::instructions::Action;
use crate::memory::Memory;
use crate::registers::{LANES, Registers};
use crate::warp::Warp;
use crate::{Kernel, Launch, Result};

/// What the warps of the running block have in common.
pub struct Block<'a> {
    pub memory: Memory<'a>,
    pub accumulation: Accumulation,
    /// It starts at the host's time, for the profiler's marks. From then on it is the simulator's
    /// virtual clock, so that a slow peer misses no deadline.
    clock: Cell<u64>,
    clock_reads: Cell<u64>,
}

impl Block<'_> {
    /// `%globaltimer`, in nanoseconds.
    pub fn read_clock(&self) -> u64 {
        self.clock_reads.update(|reads| reads + 1);
        self.clock.get()
    }
}

/// # Safety
///
/// As for [`Kernel::run`].
pub unsafe fn run_grid(
    kernel: &Kernel,
    launch: &Launch<'_>,
    mut meter: Option<&mut Meter>,
) -> Result {
    static PEERS: LazyLock<Peers> = LazyLock::new(Peers::default);
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    let Kernel { name, accumulation, .. } = kernel;
    if !launch.threads.is_multiple_of(LANES as u32) {
        return Err(format!("{name}, {} threads are not whole warps", launch.threads));
    }
    let (launched, rng) = (PEERS.launch(), &mut Rng::with_seed(launch.seed));
    shuffled(rng, launch.blocks).into_iter().try_for_each(|index| {
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::new(launch, meter.as_deref_mut()) };
        let clock = Cell::new(EPOCH.elapsed().as_nanos() as u64);
        let mut block =
            Block { memory, accumulation: *accumulation, clock, clock_reads: Cell::new(0) };
        let warps = shuffled(rng, launch.threads / LANES as u32).into_iter().map(|warp| {
            let place = [warp * LANES as u32, launch.threads, index, launch.blocks];
            Warp::new(warp, kernel, Registers::new(kernel.registers, place))
        });
        block.run(warps, rng, &launched).map_err(|fault| format!("{name}, block {index}, {fault}"))
    })
}

fn shuffled(rng: &mut Rng, count: u32) -> Vec<u32> {
    let mut order = Vec::from_iter(0..count);
    rng.shuffle(&mut order);
    order
}

impl Block<'_> {
    /// Each warp runs as far as it can before the next starts, which exposes a missing barrier.
    fn run<'a>(
        &mut self,
        all: impl ExactSizeIterator<Item = Warp<'a>>,
        rng: &mut Rng,
        launched: &Launched<'_>,
    ) -> Result {
        let (count, mut wait) = (all.len(), None);
        let mut warps = self.run_each(all)?;
        while let Some(first) = warps.first() {
            if warps.iter().any(Warp::is_asleep) {
                let wait = wait.get_or_insert_with(|| launched.wait());
                if !wait.pause(&self.clock, &self.clock_reads) {
                    return Err(format!("a deadlock with no deadline: {}", places(warps, count)));
                }
            } else if let barrier @ Some(_) = first.barrier()
                && warps.iter().filter(|warp| warp.barrier() == barrier).count() == count
            {
                warps.iter_mut().for_each(Warp::pass_barrier);
            } else {
                let is_barrier = (warps.iter().flat_map(Warp::places))
                    .all(|(_, at)| matches!(at.action, Action::Barrier));
                let what = if is_barrier { "barrier" } else { "warp collective" };
                return Err(format!("a divergent {what}: {}", places(warps, count)));
            }
            rng.shuffle(&mut warps);
            warps = self.run_each(warps.into_iter())?;
        }
        Ok(())
    }

    /// Returns the warps that have not exited. The others hand their registers on at once.
    fn run_each<'a>(&mut self, warps: impl Iterator<Item = Warp<'a>>) -> Result<Vec<Warp<'a>>> {
        let mut live = Vec::new();
        for mut warp in warps {
            warp.run(self)?;
            live.extend((!warp.has_exited()).then_some(warp));
        }
        Ok(live)
    }
}

/// Where the threads of a block of `count` warps stand.
fn places(mut warps: Vec<Warp<'_>>, count: usize) -> String {
    warps.sort_by_key(|warp| warp.index);
    let (mut text, mut exited) = (String::new(), (count * LANES) as u32);
    for warp in &warps {
        for (lanes, at) in warp.places() {
            text += &format!("lanes {lanes:#010x} of warp {} at {}; ", warp.index, at.statement);
            exited -= lanes.count_ones();
        }
    }
    format!("{text}{exited} threads have exited")
}
