//! The CPU's flags under every interleaving and reordering that loom finds.
//!
//! The flag code is the real one. Around it, each rank touches what the exchange does, in its order.
//! Each further handshake multiplies the executions, so a run has at most four.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use moeity_core::Phase;
use moeity_core::host::flags::{self, Flag};

#[derive(Default)]
struct Word<const ORDERED: bool>(AtomicU64);

impl<const ORDERED: bool> Flag for Word<ORDERED> {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, if ORDERED { order } else { Ordering::Relaxed });
    }
}

/// What the other rank writes.
#[derive(Default)]
struct Arena<const ORDERED: bool> {
    flags: [Word<ORDERED>; 1],
    counts: [UnsafeCell<u64>; 2],
    inbox: UnsafeCell<u64>,
    returns: UnsafeCell<u64>,
}

struct Rank<'a, const ORDERED: bool> {
    ours: &'a Arena<ORDERED>,
    theirs: &'a Arena<ORDERED>,
    epoch: u64,
}

impl<const ORDERED: bool> Rank<'_, ORDERED> {
    /// Writes to the peer, meets it, and reads what it wrote.
    fn swap(
        &mut self,
        phase: Phase,
        cell: impl Fn(&Arena<ORDERED>) -> &UnsafeCell<u64>,
    ) -> Result<(), u64> {
        self.write(&cell);
        self.signal();
        self.wait(phase)?;
        self.read(&cell);
        Ok(())
    }

    /// Writes the epoch that the next signal will have.
    fn write(&self, cell: impl Fn(&Arena<ORDERED>) -> &UnsafeCell<u64>) {
        // SAFETY: loom checks that no access races with another.
        cell(self.theirs).with_mut(|at| unsafe { *at = self.epoch + 1 });
    }

    fn read(&self, cell: impl Fn(&Arena<ORDERED>) -> &UnsafeCell<u64>) {
        // SAFETY: as in `write`.
        assert_eq!(cell(self.ours).with(|at| unsafe { *at }), self.epoch);
    }

    fn signal(&mut self) {
        self.epoch += 1;
        flags::signal(self.theirs.flags.iter(), self.epoch);
    }

    fn wait(&self, phase: Phase) -> Result<(), u64> {
        flags::wait(&self.ours.flags, self.epoch, phase, |_| {
            loom::thread::yield_now();
            true
        })
    }

    /// At low latency rows leave with the counts, and a step has one wait for returns.
    fn low_latency_steps(&mut self, rounds: &[usize], awaits_returns: bool) -> Result<(), u64> {
        for (step, &rounds) in rounds.iter().enumerate() {
            self.write(|arena| &arena.inbox);
            self.swap(Phase::Rows, |arena| &arena.counts[step % 2])?;
            if rounds == 0 {
                continue;
            }
            for _ in 0..rounds {
                self.read(|arena| &arena.inbox);
                self.write(|arena| &arena.returns);
            }
            self.signal();
            if awaits_returns {
                self.wait(Phase::Returns)?;
                self.read(|arena| &arena.returns);
            }
        }
        Ok(())
    }

    /// A step with too many rounds has none.
    fn steps(&mut self, rounds: &[usize], halves: usize) -> Result<(), u64> {
        for (step, &rounds) in rounds.iter().enumerate() {
            self.swap(Phase::Counts, |arena| &arena.counts[step % halves])?;
            for _ in 0..rounds {
                self.swap(Phase::Rows, |arena| &arena.inbox)?;
                self.swap(Phase::Returns, |arena| &arena.returns)?;
            }
        }
        Ok(())
    }
}

fn explore<const ORDERED: bool>(work: fn(usize, &mut Rank<'_, ORDERED>)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let arenas = Rc::new([Arena::default(), Arena::default()]);
        let run = move |index: usize, arenas: &[Arena<ORDERED>; 2]| {
            work(index, &mut Rank { ours: &arenas[index], theirs: &arenas[1 - index], epoch: 0 });
        };
        let other = loom::thread::spawn({
            let arenas = arenas.clone();
            move || run(1, &arenas)
        });
        run(0, &arenas);
        other.join().unwrap();
    });
}

#[test]
fn a_step_and_the_next_ones_counts_never_race() {
    explore::<true>(|_, rank| rank.steps(&[1, 0], 2).unwrap());
}

#[test]
fn a_second_round_never_races() {
    explore::<true>(|_, rank| {
        for phase in [Phase::Rows, Phase::Returns, Phase::Rows, Phase::Returns] {
            rank.swap(
                phase,
                |arena| if phase == Phase::Rows { &arena.inbox } else { &arena.returns },
            )
            .unwrap();
        }
    });
}

#[test]
fn refused_steps_never_race() {
    explore::<true>(|_, rank| rank.steps(&[0, 0, 0], 2).unwrap());
}

#[test]
fn a_failure_reaches_a_waiting_rank() {
    explore::<true>(|index, rank| {
        let failure = flags::failure(1, Phase::Rows);
        if index == 0 {
            return assert_eq!(rank.steps(&[1], 2), Err(failure));
        }
        rank.steps(&[0], 2).unwrap();
        flags::signal(rank.theirs.flags.iter(), failure);
    });
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_relaxed_signal_would_race() {
    explore::<false>(|_, rank| rank.steps(&[1], 2).unwrap());
}

#[test]
#[should_panic(expected = "Causality violation")]
fn counts_with_one_buffer_would_race() {
    explore::<true>(|_, rank| rank.steps(&[0, 0], 1).unwrap());
}

#[test]
fn low_latency_steps_never_race() {
    explore::<true>(|_, rank| rank.low_latency_steps(&[2, 1], true).unwrap());
}

#[test]
fn refused_low_latency_steps_never_race() {
    explore::<true>(|_, rank| rank.low_latency_steps(&[0, 0, 1], true).unwrap());
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_low_latency_step_without_its_last_wait_would_race() {
    explore::<true>(|_, rank| rank.low_latency_steps(&[1, 1], false).unwrap());
}
