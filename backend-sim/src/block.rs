//! The scheduler of one block.
//!
//! A team runs as far as it can before the next one starts, which exposes a missing barrier better
//! than taking turns would, and keeps few stacks in the cache.

use std::ops::Range;

use fastrand::Rng;

use crate::clock::Launched;
use crate::fault::Fault;
use crate::matrix;
use crate::races::Races;
use crate::thread::{Block, Fiber, MAX_THREADS, Site, Stop, TEAM, Thread};

const MAX_TEAMS: usize = MAX_THREADS / TEAM;

pub struct Scheduler<'a> {
    threads: &'a [Thread],
    fibers: &'a mut [Fiber],
    races: &'a mut Races,
    rng: &'a mut Rng,
    lanes: usize,
    lane_order: [u8; TEAM],
    /// For each team, a bit for each thread that has not reached the next meeting.
    runnable: [u32; MAX_TEAMS],
}

impl<'a> Scheduler<'a> {
    pub fn new(
        threads: &'a [Thread],
        fibers: &'a mut [Fiber],
        races: &'a mut Races,
        rng: &'a mut Rng,
        lanes: usize,
    ) -> Self {
        let lane_order = shuffled(rng, TEAM);
        Self { threads, fibers, races, rng, lanes, lane_order, runnable: [!0; MAX_TEAMS] }
    }

    /// Runs the block to its end. After a fault the fibers must not be resumed.
    ///
    /// # Safety
    ///
    /// The fibers are those of the threads, and none is inside a kernel. The block's kernel is safe
    /// to run with its argument.
    pub unsafe fn run(mut self, block: &Block, launched: &Launched<'_>) -> Result<(), Fault> {
        for thread in self.threads {
            thread.block.set(block);
            thread.polls.set(0);
        }
        let all = 0..self.threads.len();
        let waves = all.len() / self.lanes;
        let mut wait = None;
        loop {
            let mut arrived = true;
            for &wave in &shuffled::<MAX_TEAMS>(self.rng, waves)[..waves] {
                arrived &= self.run_wave(usize::from(wave))?;
            }
            if !arrived {
                if !wait
                    .get_or_insert_with(|| launched.wait())
                    .pause(&block.clock, &block.clock_reads)
                {
                    return Err(Fault::deadlock(self.threads));
                }
            } else if self.meeting(all.clone(), self.lanes)?.stop == Stop::Exit {
                return Ok(());
            } else {
                self.races.barrier(all.clone());
                self.release(all.clone());
            }
        }
    }

    /// Runs a wave until it needs the rest of the block, or returns false if a thread pauses.
    fn run_wave(&mut self, wave: usize) -> Result<bool, Fault> {
        let range = wave * self.lanes..(wave + 1) * self.lanes;
        let teams = self.lanes / TEAM;
        loop {
            let first = self.rng.usize(..teams);
            let mut arrived = true;
            for turn in 0..teams {
                arrived &= self.run_team(wave * teams + (turn ^ first))?;
            }
            if !arrived {
                return Ok(false);
            }
            match self.meeting(range.clone(), TEAM)?.stop {
                Stop::SyncWave => self.races.barrier(range.clone()),
                Stop::WaveBallot => ballot(&self.threads[range.clone()]),
                // SAFETY: the whole wave has stopped there, and only waves of 32 do.
                Stop::LoadMatrices => unsafe {
                    matrix::wave::load_matrices(&self.threads[range.clone()]);
                },
                // SAFETY: the whole wave has stopped there.
                Stop::Multiply => unsafe {
                    matrix::wave::multiply_add(&self.threads[range.clone()]);
                },
                _ => return Ok(true),
            }
            self.release(range.clone());
        }
    }

    /// Runs a team until it needs the rest of its wave, or returns false if a thread pauses.
    fn run_team(&mut self, team: usize) -> Result<bool, Fault> {
        let range = team * TEAM..(team + 1) * TEAM;
        let threads = &self.threads.as_chunks::<TEAM>().0[team];
        loop {
            self.runnable[team] = self.resume(team);
            if self.runnable[team] != 0 {
                return Ok(false);
            }
            match self.meeting(range.clone(), 1)?.stop {
                Stop::Misuse => return Err(Fault::misuse(range.start, threads)),
                Stop::TeamBallot => ballot(threads),
                Stop::Max => {
                    let max = threads.iter().fold(0, |max, thread| thread.value.get().max(max));
                    threads.iter().for_each(|thread| thread.result.set(max.into()));
                }
                Stop::Shuffle => {
                    for (index, thread) in range.clone().zip(threads) {
                        let Some(source) = threads.get(thread.lane.get() as usize) else {
                            return Err(Fault::lane(index, thread));
                        };
                        thread.result.set(source.value.get().into());
                    }
                }
                _ => return Ok(true),
            }
            self.runnable[team] = !0;
        }
    }

    /// Resumes each runnable thread of a team once, and returns those that paused.
    fn resume(&mut self, team: usize) -> u32 {
        let threads = &self.threads.as_chunks::<TEAM>().0[team];
        let fibers = &mut self.fibers.as_chunks_mut::<TEAM>().0[team];
        let (runnable, twist) = (self.runnable[team], self.rng.u8(..));
        let mut paused = 0;
        for lane in self.lane_order {
            let lane = usize::from(lane ^ twist) % TEAM;
            if runnable >> lane & 1 != 0 {
                self.races.enter(team * TEAM + lane);
                counter!(resuming(team * TEAM + lane));
                // SAFETY: the promise of `run`, which returns only once no thread is inside the
                // kernel, or with a fault.
                unsafe { fibers[lane].resume() };
                counter!(stopped(threads[lane].site.get().stop));
                paused |= u32::from(threads[lane].site.get().stop == Stop::Pause) << lane;
            }
        }
        self.races.leave();
        paused
    }

    /// The one place where all of `range` stopped, given that each `agreed` threads did.
    #[inline]
    fn meeting(&self, range: Range<usize>, agreed: usize) -> Result<Site, Fault> {
        let threads = &self.threads[range.clone()];
        let site = threads[0].site.get();
        if threads.iter().step_by(agreed).all(|thread| thread.site.get() == site) {
            Ok(site)
        } else if threads.iter().any(|thread| thread.site.get().stop == Stop::Misuse) {
            Err(Fault::misuse(range.start, threads))
        } else {
            Err(Fault::divergence(range.start, threads))
        }
    }

    fn release(&mut self, range: Range<usize>) {
        self.runnable[range.start / TEAM..range.end / TEAM].fill(!0);
    }
}

fn ballot(threads: &[Thread]) {
    let votes = threads.iter().rfold(0, |votes, thread| votes << 1 | u64::from(thread.value.get()));
    threads.iter().for_each(|thread| thread.result.set(votes));
}

/// The numbers below `N`, with the first `count` in a random order.
fn shuffled<const N: usize>(rng: &mut Rng, count: usize) -> [u8; N] {
    let mut order = std::array::from_fn(|index| index as u8);
    rng.shuffle(&mut order[..count]);
    order
}
