//! What the device tells the host without being asked.

use std::sync::atomic::{AtomicU64, Ordering};

use super::geometry::Geometry;
use crate::fork::Process;
use crate::ops::{Address, FAILED, MISPLACED, MemoryKind, report};
use crate::{Buffer, Error, Phase, Result, Stream};

#[derive(Debug)]
pub(super) struct Report {
    pub words: Buffer,
    /// The steps with too many rounds that the caller knows of.
    overflows_seen: u32,
    process: Process,
}

impl Report {
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        let report = Self {
            words: Buffer::of_kind(stream, bytes, MemoryKind::Mapped)?,
            overflows_seen: 0,
            process: Process::current(),
        };
        report.atomics().iter().for_each(|word| word.store(0, Ordering::Release));
        Ok(report)
    }

    pub fn address(&self) -> Address {
        self.words.address
    }

    /// A word of [`report`], or 0 past the last.
    pub fn word(&self, index: usize) -> u64 {
        self.atomics().get(index).map_or(0, |word| word.load(Ordering::Acquire))
    }

    fn atomics(&self) -> &[AtomicU64] {
        // A driver does not pass its mappings on to a forked child.
        if !self.process.is_current() && !self.words.stream().backend().info().is_host {
            return &[];
        }
        // SAFETY: the host reaches mapped memory, and all that write these words do so atomically.
        unsafe { self.address().slice(self.words.bytes() / 8) }
    }

    pub fn failure(&self) -> Result<()> {
        let flag = self.word(report::FAILURE);
        let peer = ((flag & !FAILED) / 4) as usize;
        let phase = match flag % 4 {
            _ if flag == 0 => return Ok(()),
            MISPLACED => return Err(Error::PlacementMismatch { peer }),
            0 => Phase::Counts,
            1 => Phase::Rows,
            _ => Phase::Returns,
        };
        Err(Error::PeerLost { peer, phase })
    }

    /// Reports the latest step that needed too many rounds, once.
    pub fn take_overflow(&mut self, geometry: &Geometry) -> Result<()> {
        let word = self.word(report::OVERFLOW);
        let (count, peak) = ((word >> 32) as u32, word as u32 as usize);
        if std::mem::replace(&mut self.overflows_seen, count) == count {
            return Ok(());
        }
        let allowed = geometry.max_rounds;
        let (needed, capacity) = (peak.div_ceil(geometry.round_rows), peak.div_ceil(allowed));
        Err(Error::TooManyRounds { needed, allowed, capacity })
    }
}
