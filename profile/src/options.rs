//! A profiler's set-up.

use moeity_core::limits::{MAX_HIDDEN, MAX_RANKS};
use moeity_core::sizes::{at_most, positive};
use moeity_core::{DType, Error, Result};

use crate::Capability;

const MAX_SPANS: usize = 1 << 24;

/// How a [`Profiler`](crate::Profiler) is set up.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) capacity: usize,
    pub(crate) expert: Option<ExpertSize>,
    pub(crate) reads_environment: bool,
    /// By capability. `None` takes it if it is there, and does not miss it.
    pub(crate) wishes: [Option<bool>; Capability::ALL.len()],
}

/// A gated MLP's three matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertSize {
    pub dtype: DType,
    pub intermediate: usize,
    pub hidden: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// One rank, room for 32,767 spans, and every capability that the backend has.
    pub fn new() -> Self {
        let (expert, wishes) = Default::default();
        Self { rank: 0, ranks: 1, capacity: (1 << 15) - 1, expert, reads_environment: true, wishes }
    }

    /// This rank, and how many there are.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// Keeps at least this many spans between two collections, or in one window's file. A step
    /// counts as a span, and each takes 96 bytes, rounded up to a power of two in all.
    pub fn capacity(self, spans: usize) -> Self {
        Self { capacity: spans, ..self }
    }

    /// The type and the size of a routed expert's three matrices, for the roofline.
    pub fn expert_size(self, dtype: DType, intermediate: usize, hidden: usize) -> Self {
        Self { expert: Some(ExpertSize { dtype, intermediate, hidden }), ..self }
    }

    /// Asks for `capability`. If the backend lacks it, [`Trace::missing`](crate::Trace) says so.
    pub fn with(mut self, capability: Capability) -> Self {
        self.wishes[capability as usize] = Some(true);
        self
    }

    /// Does without `capability`.
    pub fn without(mut self, capability: Capability) -> Self {
        self.wishes[capability as usize] = Some(false);
        self
    }

    /// Does not start the window in `MOEITY_PROFILE`.
    pub fn ignore_environment(self) -> Self {
        Self { reads_environment: false, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        at_most("the number of ranks", self.ranks, MAX_RANKS)?;
        at_most("the capacity in spans", self.capacity, MAX_SPANS)?;
        if let Some(ExpertSize { intermediate, hidden, .. }) = self.expert {
            at_most("the intermediate size", intermediate, MAX_HIDDEN)?;
            at_most("the hidden size", hidden, MAX_HIDDEN)?;
        }
        if self.rank >= self.ranks {
            let reason = format!("is {}, but there are {} ranks", self.rank, self.ranks);
            return Err(Error::invalid("rank", reason));
        }
        positive("capacity", self.capacity)
    }
}

impl ExpertSize {
    /// Bytes and operations of `rows` rows of `activations` on `experts` experts. Each expert's
    /// weights are read once, and each row is read and written once.
    pub fn cost(self, rows: u64, experts: u64, activations: DType) -> (u64, u64) {
        let weights = 3 * self.intermediate as u64 * self.hidden as u64;
        let row_bytes = (self.hidden * activations.size()) as u64;
        let bytes = experts * weights * self.dtype.size() as u64 + 2 * rows * row_bytes;
        (bytes, (2 * rows).saturating_mul(weights))
    }
}
