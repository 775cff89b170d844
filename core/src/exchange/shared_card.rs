//! Ranks that share a card meet on the host between signalling and waiting.
//!
//! Their streams may share a hardware queue, where a waiting kernel would block the signal that it
//! waits for. So no wait is queued until every such rank has queued its signal.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::arena::Arena;
use crate::Phase;
use crate::host::flags::Backoff;

/// The ticket of a rank that nobody should wait for.
const GONE: u64 = u64::MAX - 1;
/// The ticket of a rank whose device will tell the others of a failure, so they need wait for none.
const FAILING: u64 = u64::MAX;
/// Bits of a ticket that count handshakes within a step.
const STEP_SHIFT: u32 = 24;
const LAST_IN_STEP: u64 = (1 << STEP_SHIFT) - 1;

#[derive(Debug)]
pub(super) struct SharedCardBarrier {
    own: Arc<Arena>,
    /// The other ranks on our device. Empty once we have left.
    neighbours: Vec<(usize, Arc<Arena>)>,
    /// Whether there ever were any.
    is_shared: bool,
    /// By rank.
    waited: Vec<Duration>,
    step: u64,
}

impl SharedCardBarrier {
    pub fn new(own: Arc<Arena>, ranks: usize) -> Self {
        Self {
            own,
            neighbours: Vec::new(),
            is_shared: false,
            waited: vec![Duration::ZERO; ranks],
            step: 0,
        }
    }

    /// Meets a rank of this process from now on, if it shares our card.
    pub fn consider(&mut self, rank: usize, arena: &Arc<Arena>) {
        let ours = self.own.backend.info();
        if !ours.is_host
            && !Arc::ptr_eq(arena, &self.own)
            && arena.backend.info().ordinal == ours.ordinal
        {
            self.neighbours.push((rank, arena.clone()));
            self.is_shared = true;
        }
    }

    pub fn waited_for(&self, rank: usize) -> Duration {
        self.waited.get(rank).copied().unwrap_or_default()
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    pub fn is_needed(&self) -> bool {
        !self.neighbours.is_empty()
    }

    fn ticket(&self, round: usize, phase: Phase) -> u64 {
        self.step << STEP_SHIFT | (2 * round as u64 + phase as u64 + 1).min(LAST_IN_STEP)
    }

    /// Says that our signal is queued.
    pub fn announce(&self, round: usize, phase: Phase) {
        self.own.ticket.fetch_max(self.ticket(round, phase), Ordering::Release);
    }

    /// Says that we queue nothing more in this step. A neighbour may still run unused rounds.
    pub fn end_step(&mut self) {
        self.own.ticket.fetch_max(self.step << STEP_SHIFT | LAST_IN_STEP, Ordering::Release);
        self.step += 1;
    }

    /// Waits for the neighbours' signals, and returns the first that missed the deadline, or our own
    /// `rank` if the wait is interrupted.
    pub fn wait(
        &mut self,
        rank: usize,
        round: usize,
        phase: Phase,
        deadline: Duration,
    ) -> Option<usize> {
        let (ticket, mut backoff, mut pause) =
            (self.ticket(round, phase), Backoff::start(), Duration::ZERO);
        loop {
            let mut first_late = None;
            for (rank, arena) in &self.neighbours {
                match arena.ticket.load(Ordering::Acquire) {
                    FAILING => return None,
                    theirs if theirs < ticket => {
                        self.waited[*rank] += pause;
                        first_late.get_or_insert(*rank);
                    }
                    _ => {}
                }
            }
            if first_late.is_none() || backoff.waited() > deadline {
                return first_late;
            } else if backoff.is_interrupted() {
                return Some(rank);
            }
            pause = backoff.pause();
        }
    }

    /// Stops meeting for good: the host cannot count the replays of a graph.
    pub fn leave(&mut self) {
        self.own.ticket.fetch_max(GONE, Ordering::Release);
        self.neighbours.clear();
    }

    /// Leaves, once the kernel that will fail the exchange is queued.
    pub fn fail(&mut self) {
        self.own.ticket.store(FAILING, Ordering::Release);
        self.neighbours.clear();
    }
}
