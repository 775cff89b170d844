//! The flags by which ranks on the CPU meet. Generic, so that loom can check this very code.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::Phase;
use crate::ops::FAILED;

/// A word that one rank writes and another reads.
pub trait Flag {
    /// As [`AtomicU64::load`].
    fn load(&self, order: Ordering) -> u64;
    /// As [`AtomicU64::store`].
    fn store(&self, value: u64, order: Ordering);
}

impl Flag for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
}

/// The flag that blames `culprit`.
pub fn failure(culprit: usize, phase: Phase) -> u64 {
    FAILED | (culprit as u64) << 2 | phase as u64
}

/// Publishes this rank's writes so far under an epoch, or tells of a failure.
pub fn signal<'a, F: Flag + 'a>(ours_at_peers: impl Iterator<Item = &'a F>, value: u64) {
    ours_at_peers.for_each(|flag| flag.store(value, Ordering::Release));
}

/// Waits until every flag has reached `epoch`, or returns the flag of a failure.
///
/// `pause` gets the peers that are late, and says whether there is time left.
pub fn wait<F: Flag>(
    flags: &[F],
    epoch: u64,
    phase: Phase,
    mut pause: impl FnMut(&mut dyn Iterator<Item = usize>) -> bool,
) -> Result<(), u64> {
    let mut has_time = true;
    loop {
        let mut first_late = None;
        for (peer, flag) in flags.iter().enumerate() {
            match flag.load(Ordering::Acquire) {
                told if told >= FAILED => return Err(told),
                reached if reached < epoch => first_late = first_late.or(Some(peer)),
                _ => {}
            }
        }
        let Some(first) = first_late else { return Ok(()) };
        // Only a look after the deadline convicts: it may be this rank that was stopped.
        if !has_time {
            return Err(failure(first, phase));
        }
        let is_late = |&peer: &usize| peer == first || flags[peer].load(Ordering::Relaxed) < epoch;
        has_time = pause(&mut (first..flags.len()).filter(is_late));
    }
}

/// Spins, then yields, then sleeps, so that a prompt peer costs little and a late one no core.
#[derive(Debug)]
pub struct Backoff {
    start: Instant,
    waited: Duration,
    /// When to ask next whether the wait is interrupted.
    next_question: Duration,
}

impl Backoff {
    const SPIN: Duration = Duration::from_micros(2);
    const YIELD: Duration = Duration::from_micros(300);
    const LONGEST_SLEEP: Duration = Duration::from_millis(1);
    const BETWEEN_QUESTIONS: Duration = Duration::from_millis(50);

    /// Starts the clock.
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
            waited: Duration::ZERO,
            next_question: Self::BETWEEN_QUESTIONS,
        }
    }

    /// Pauses, and returns the time since the last pause ended.
    pub fn pause(&mut self) -> Duration {
        if self.waited < Self::SPIN {
            std::hint::spin_loop();
        } else if self.waited < Self::YIELD {
            std::thread::yield_now();
        } else {
            std::thread::sleep((self.waited / 16).min(Self::LONGEST_SLEEP));
        }
        let before = std::mem::replace(&mut self.waited, self.start.elapsed());
        self.waited - before
    }

    /// Like [`Self::pause`], for a waiter whose own polling makes the progress.
    pub fn pause_awake(&mut self) {
        std::thread::yield_now();
        self.waited = self.start.elapsed();
    }

    /// Whether it is time again for questions that cost too much to ask at every pause.
    pub fn is_question_due(&mut self) -> bool {
        let is_due = self.waited >= self.next_question;
        if is_due {
            self.next_question = self.waited + Self::BETWEEN_QUESTIONS;
        }
        is_due
    }

    /// Whether the waiter should give up, by [`interrupt::allow`](crate::interrupt::allow).
    pub fn is_interrupted(&mut self) -> bool {
        self.is_question_due() && crate::interrupt::is_requested()
    }

    /// The time from the start to the end of the last pause.
    pub fn waited(&self) -> Duration {
        self.waited
    }
}
