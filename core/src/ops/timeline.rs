//! The ring that marks are written to. `kernels/device/timeline.cu` is the device's side.
//!
//! The ring holds whole steps: a step's last mark always finds room, and only then does the reader
//! learn of the step. A full ring drops new marks, so nothing is ever overwritten unread.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::Address;

/// The words that start the ring's memory, which the host can reach.
pub mod header {
    /// Marks of finished steps so far.
    pub const WRITTEN: usize = 0;
    /// Marks that the host has taken.
    pub const TAKEN: usize = 1;
    /// Spans that found no room.
    pub const LOST: usize = 2;
    /// Steps that have ended, with room or without.
    pub const STEPS: usize = 3;
    /// Where the marks start.
    pub const WORDS: usize = 4;
}

/// The clock, the rows counted plus the experts with any times 2³², and the caller's four words.
pub const MARK_WORDS: usize = 6;
/// Words that only the writer uses, zero at first: the marks so far, how far they may go, the
/// gate, the spans lost and the steps ended.
pub const STATE_WORDS: usize = 5;

/// What a mark means to the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkKind {
    /// Starts a step. Marks outside a step are ignored, which silences a replayed graph.
    OpenStep = 0,
    /// Ends the step, and shows it to the host.
    CloseStep = 1,
    /// Starts a span, which counts as lost if there is no room.
    Begin = 2,
    /// Only ends a span.
    End = 3,
}

/// What becomes of a step's further marks.
pub mod gate {
    /// There is no step.
    pub const CLOSED: u64 = 0;
    /// They are stored.
    pub const OPEN: u64 = 1;
    /// The ring has filled, so only the step's end is stored.
    pub const FULL: u64 = 2;
    /// The step's start found no room, so none is stored.
    pub const REFUSED: u64 = 3;
}

/// One mark.
#[derive(Clone, Copy, Debug)]
pub struct MarkCall {
    /// The [`header`] and then `capacity` marks, in mapped memory.
    pub ring: Address,
    /// [`STATE_WORDS`] words.
    pub state: Address,
    /// Marks that the ring holds: a power of two.
    pub capacity: usize,
    /// What it means.
    pub kind: MarkKind,
    /// Words to store with it.
    pub payload: [u64; 4],
    /// i32 rows of each expert, and how many experts there are. Negative counts are 0.
    pub counts: Option<(Address, usize)>,
}

/// The host's clock: nanoseconds since this was first called.
#[inline]
pub fn host_ticks() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START.get_or_init(Instant::now).elapsed().as_nanos() as u64
}

/// Writes a mark with the host's clock. All of the call's memory is the host's.
pub unsafe fn mark_on_host(call: &MarkCall) {
    let words = header::WORDS + call.capacity * MARK_WORDS;
    // SAFETY: the caller's promise. On the host these words are only ever accessed atomically.
    let (ring, state) = unsafe {
        (call.ring.slice::<AtomicU64>(words), call.state.slice::<AtomicU64>(STATE_WORDS))
    };
    let [mut next, mut limit, mut gate, mut lost, mut steps] =
        std::array::from_fn(|word| state[word].load(Relaxed));

    if call.kind == MarkKind::OpenStep {
        gate = gate::OPEN;
    }
    let closes = call.kind == MarkKind::CloseStep;
    if gate == gate::OPEN && !closes && next + 2 > limit {
        limit = ring[header::TAKEN].load(Acquire) + call.capacity as u64;
        if next + 2 > limit {
            gate = if call.kind == MarkKind::OpenStep { gate::REFUSED } else { gate::FULL };
        }
    }
    if gate == gate::OPEN || (gate == gate::FULL && closes) {
        // SAFETY: the caller's promise.
        let counts = call.counts.map_or(&[][..], |(at, len)| unsafe { at.slice::<i32>(len) });
        let used = counts.iter().filter(|&&count| count > 0);
        let rows = used.clone().fold(0_u32, |rows, &count| rows.wrapping_add(count as u32));
        let [a, b, c, d] = call.payload;
        let mark = [host_ticks(), u64::from(rows) | (used.count() as u64) << 32, a, b, c, d];
        let at = header::WORDS + (next as usize & (call.capacity - 1)) * MARK_WORDS;
        ring[at..].iter().zip(mark).for_each(|(word, value)| word.store(value, Relaxed));
        next += 1;
    } else if gate != gate::CLOSED && call.kind == MarkKind::Begin {
        lost += 1;
    }
    if closes && gate != gate::CLOSED {
        (gate, steps) = (gate::CLOSED, steps + 1);
        ring[header::LOST].store(lost, Relaxed);
        ring[header::WRITTEN].store(next, Release);
        ring[header::STEPS].store(steps, Release);
    }
    let after = [next, limit, gate, lost, steps];
    state.iter().zip(after).for_each(|(word, value)| word.store(value, Relaxed));
}
