//! The stages of a run, and their times when there is no trace.

use std::time::{Duration, Instant};

use moeity::{Stage, Stream};
use moeity_core::ops::RawStream;

pub const STAGES: [(Stage, &str); 6] = [
    (Stage::Gate, "gate"),
    (Stage::Route, "route"),
    (Stage::Dispatch, "dispatch"),
    (Stage::Shared, "shared"),
    (Stage::Experts, "experts"),
    (Stage::Combine, "combine"),
];

/// Adds up each stage's time on the host's clock, by waiting for the stream after it.
pub struct Stopwatch<'a> {
    pub stream: &'a Stream,
    pub patience: Option<Duration>,
    pub last: Instant,
    pub times: &'a mut [Option<Duration>; STAGES.len()],
}

impl Stopwatch<'_> {
    pub fn lap(&mut self, stage: Stage) -> moeity::Result<()> {
        let (runtime, raw) = (self.stream.backend().runtime(), RawStream(self.stream.handle()));
        match self.patience {
            None => self.stream.synchronize()?,
            Some(most) => {
                // SAFETY: the stream is live. If it stays busy, the exchange's own wait says so.
                while self.last.elapsed() < most && !unsafe { runtime.is_idle(raw) }? {
                    std::thread::yield_now()
                }
            }
        }
        let start = std::mem::replace(&mut self.last, Instant::now());
        for (time, _) in self.times.iter_mut().zip(STAGES).filter(|(_, known)| known.0 == stage) {
            *time.get_or_insert_default() += self.last - start;
        }
        Ok(())
    }
}
