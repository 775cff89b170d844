//! Counts what each launch does. `device/traffic.h` reports the accesses, in a build that has it.
//!
//! An access counts if it is to a device's allocation, whether or not a cache would serve it. Lanes
//! of a wave that make the same access from the same place in the source count once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use moeity_core::ops::Address;

use crate::grid::Grid;
use crate::lock;
use crate::thread::Stop;

/// The end of each live allocation, by its start.
static ALLOCATIONS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static COUNTER: RefCell<Option<Counter>> = const { RefCell::new(None) };
    static THREAD: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub kernel: &'static str,
    pub blocks: usize,
    /// Fences at system scope, of all threads. A flag's release is not among them.
    pub fences: usize,
    pub read: usize,
    pub written: usize,
    /// The most bytes that one block wrote.
    pub block_written: usize,
    /// Of both, the bytes in accesses of 16.
    pub wide: usize,
    /// The most barriers of the block that a thread passed.
    pub barriers: usize,
    /// The most shuffles, ballots and maxima that a thread took part in.
    pub lane_operations: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Access {
    wave: usize,
    at: usize,
    bytes: usize,
    writes: bool,
    site: usize,
}

#[derive(Default)]
struct Counter {
    launches: Vec<Counts>,
    allocations: Vec<(usize, usize)>,
    lanes: usize,
    /// Those of the running block, each with its thread.
    accesses: Vec<(Access, usize)>,
    /// For each thread of that block, its barriers and lane operations.
    stops: Vec<[usize; 2]>,
}

/// The launches that `work` makes on this thread.
pub fn count(work: impl FnOnce()) -> Vec<Counts> {
    COUNTER.set(Some(Counter::default()));
    work();
    COUNTER.take().unwrap().launches
}

fn with_counter(work: impl FnOnce(&mut Counter)) {
    COUNTER.with_borrow_mut(|counter| counter.as_mut().map(work));
}

pub fn allocated(Address(start): Address, bytes: usize) {
    lock(&ALLOCATIONS).insert(start as usize, start as usize + bytes);
}

pub fn freed(Address(start): Address) {
    lock(&ALLOCATIONS).remove(&(start as usize));
}

pub fn begin_launch(grid: &Grid) {
    with_counter(|counter| {
        counter.launches.push(Counts { kernel: grid.name, ..Counts::default() });
        counter.allocations = lock(&ALLOCATIONS).clone().into_iter().collect();
        (counter.lanes, counter.stops) = (grid.lanes as usize, vec![[0; 2]; grid.threads as usize]);
    });
}

pub fn resuming(thread: usize) {
    THREAD.set(thread);
}

pub fn stopped(stop: Stop) {
    let thread = THREAD.get();
    with_counter(|counter| match stop {
        Stop::SyncBlock => counter.stops[thread][0] += 1,
        Stop::WaveBallot | Stop::TeamBallot | Stop::Shuffle | Stop::Max => {
            counter.stops[thread][1] += 1
        }
        Stop::Exit | Stop::Pause | Stop::SyncWave | Stop::Misuse => {}
        Stop::LoadMatrices | Stop::Multiply => {}
    });
}

pub fn end_block() {
    with_counter(|Counter { launches, accesses, stops, .. }| {
        let counts = launches.last_mut().unwrap();
        counts.blocks += 1;
        let written_before = counts.written;
        accesses.sort_unstable();
        for alike in accesses.chunk_by(|a, b| a.0 == b.0) {
            let Access { bytes, writes, .. } = alike[0].0;
            let times = alike.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max().unwrap();
            *if writes { &mut counts.written } else { &mut counts.read } += times * bytes;
            counts.wide += if bytes == 16 { times * bytes } else { 0 };
        }
        counts.block_written = counts.block_written.max(counts.written - written_before);
        accesses.clear();
        for [barriers, lane_operations] in stops.iter_mut().map(std::mem::take) {
            counts.barriers = counts.barriers.max(barriers);
            counts.lane_operations = counts.lane_operations.max(lane_operations);
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn moeity_sim_access(
    at: *const c_void,
    bytes: usize,
    writes: bool,
    site: *const c_void,
) {
    with_counter(|Counter { allocations, accesses, lanes, .. }| {
        let (at, site, thread) = (at.addr(), site.addr(), THREAD.get());
        let before = &allocations[..allocations.partition_point(|&(start, _)| start <= at)];
        if before.last().is_some_and(|&(_, end)| at < end) {
            accesses.push((Access { wave: thread / *lanes, at, bytes, writes, site }, thread));
        }
    });
}

#[unsafe(no_mangle)]
extern "C" fn moeity_sim_fence() {
    with_counter(|counter| counter.launches.last_mut().unwrap().fences += 1);
}
