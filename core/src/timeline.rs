//! Marks on a stream, timed by the device. For the profiler; it may change in any release.
#![doc(hidden)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::limits::{MAX_EXPERT_SLOTS, at_most};
use crate::ops::timeline::{MARK_WORDS, MarkCall, STATE_WORDS, header, mark_on_host};
pub use crate::ops::timeline::{MarkKind, host_ticks};
use crate::ops::{KernelSet, MemoryKind};
use crate::{Buffer, DType, Result, Stream, View};

/// A mark as the host reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// The clock when the stream got there.
    pub ticks: u64,
    /// The sum of its counts.
    pub rows: u32,
    /// Its counts above zero.
    pub experts: u32,
    /// What [`Timeline::mark`] was given.
    pub payload: [u64; 4],
}

/// The writing end of a ring of marks.
#[derive(Debug)]
pub struct Timeline {
    ring: Arc<Ring>,
    state: Buffer,
    /// Whether the host writes a device's marks, as they are queued.
    bypasses_device: bool,
}

/// The reading end, for any thread. It never waits for the device.
#[derive(Debug)]
pub struct Ring {
    words: Buffer,
    capacity: usize,
    /// The lost spans that have been reported. Its lock also keeps readers apart.
    lost_seen: Mutex<u64>,
}

impl Timeline {
    /// A ring of at least `marks` marks, tied to `stream`. Unless `on_device`, marks launch nothing
    /// and take the host's time.
    pub fn new(stream: &Stream, marks: usize, on_device: bool) -> Result<Self> {
        at_most("the number of marks", marks, 1 << 28)?;
        let capacity = marks.max(2).next_power_of_two();
        let bypasses_device = !on_device && !stream.backend.info().is_host;
        let state = if bypasses_device {
            zeroed_on_host(stream, STATE_WORDS, STATE_WORDS)?
        } else {
            stream.backend.ops.prepare(KernelSet::Timeline)?;
            Buffer::from_slice(stream, &[0_i64; STATE_WORDS])?
        };
        let words = zeroed_on_host(stream, header::WORDS + capacity * MARK_WORDS, header::WORDS)?;
        let ring = Arc::new(Ring { words, capacity, lost_seen: Mutex::new(0) });
        Ok(Self { ring, state, bypasses_device })
    }

    /// Where the marks arrive.
    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// The nominal rate of [`Mark::ticks`].
    pub fn ticks_per_second(&self) -> u64 {
        match self.bypasses_device {
            true => 1_000_000_000,
            false => self.state.stream().backend.ops.ticks_per_second(),
        }
    }

    /// Queues a mark. `counts` are the rows of each expert, which only the device can read.
    pub fn mark(
        &mut self,
        stream: &Stream,
        kind: MarkKind,
        payload: [u64; 4],
        counts: Option<View<'_>>,
    ) -> Result<()> {
        let home = self.state.stream();
        stream.serves(&home.backend)?;
        stream.admit("profiler", home.place())?;
        let checked = |counts: View<'_>| {
            let len = counts.matrix.elements();
            at_most("the number of counts", len, MAX_EXPERT_SLOTS)?;
            stream.vector("counts", counts, DType::WORDS, len).map(|it| (it.address, len))
        };
        let counts = counts.map(checked).transpose()?.filter(|_| !self.bypasses_device);
        let Ring { words, capacity, .. } = &*self.ring;
        let (ring, state) = (words.address, self.state.address);
        let call = MarkCall { ring, state, capacity: *capacity, kind, payload, counts };
        if self.bypasses_device {
            // SAFETY: the ring and the state are mapped, of the right sizes, and no kernel has them.
            unsafe { mark_on_host(&call) };
            return Ok(());
        }
        // SAFETY: the stream admits the counts, and the ring and the state, which wait for it
        // before they are freed.
        unsafe { home.backend.ops.mark(stream.raw, &call) }
    }
}

/// Mapped memory of `words` words, of which the first `zeros` are 0.
fn zeroed_on_host(stream: &Stream, words: usize, zeros: usize) -> Result<Buffer> {
    let buffer = Buffer::of_kind(stream, words * size_of::<u64>(), MemoryKind::Mapped)?;
    // SAFETY: the host reaches mapped memory, and nothing else has this yet.
    unsafe { buffer.address.slice_mut::<u64>(zeros) }.fill(0);
    Ok(buffer)
}

impl Ring {
    /// Steps that the device has finished, whether or not they found room.
    pub fn steps(&self) -> u64 {
        self.atomics()[header::STEPS].load(Ordering::Acquire)
    }

    /// Takes the marks of all finished steps, and the number of spans lost since the last call.
    pub fn take(&self) -> (Vec<Mark>, u64) {
        let (words, mut lost_seen) = (self.atomics(), crate::lock(&self.lost_seen));
        let written = words[header::WRITTEN].load(Ordering::Acquire);
        let taken = words[header::TAKEN].load(Ordering::Relaxed);
        let read = |index: u64| {
            let at = header::WORDS + (index as usize & (self.capacity - 1)) * MARK_WORDS;
            let [ticks, counted, payload @ ..]: [u64; MARK_WORDS] =
                std::array::from_fn(|word| words[at + word].load(Ordering::Relaxed));
            Mark { ticks, rows: counted as u32, experts: (counted >> 32) as u32, payload }
        };
        let marks = (taken..written).take(self.capacity).map(read).collect();
        words[header::TAKEN].store(written, Ordering::Release);
        let lost = words[header::LOST].load(Ordering::Relaxed);
        (marks, lost.saturating_sub(std::mem::replace(&mut *lost_seen, lost)))
    }

    fn atomics(&self) -> &[AtomicU64] {
        // SAFETY: the host reaches mapped memory, and all that write these words do so atomically.
        unsafe { self.words.address.slice(self.words.bytes() / size_of::<u64>()) }
    }
}
