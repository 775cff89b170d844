use super::token_words;
use crate::limits::{MAX_RANKS, MAX_RECORDED_PASSES, MAX_ROWS, at_most, expert_table, positive};
use crate::ops::record::state;
use crate::{Exchange, Result, Spec, Topology};

/// What a [`Recorder`](crate::Recorder) keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct RecorderSpec {
    pub(super) model: Spec,
    pub(super) layers: usize,
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) expert_slots: Option<usize>,
    pub(super) passes: usize,
    pub(super) tokens: usize,
}

impl RecorderSpec {
    /// Totals and the last 1,000 passes of `layers` layers of `model`, on one device.
    pub fn new(model: &Spec, layers: usize) -> Self {
        Self {
            model: *model,
            layers,
            rank: 0,
            ranks: 1,
            expert_slots: None,
            passes: 1000,
            tokens: 0,
        }
    }

    /// Like [`Self::new`], with the model, the rank and the expert slots of `exchange`.
    pub fn for_exchange(exchange: &Exchange, layers: usize) -> Self {
        let spec = exchange.spec();
        let ours = Self::new(spec.model(), layers).rank(exchange.rank(), spec.ranks());
        Self { expert_slots: spec.expert_slots, ..ours }
    }

    /// Records for `rank` of `ranks`.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// Records calls with [`Replicas`](crate::Replicas) in this many slots, on all ranks together.
    pub fn expert_slots(self, slots: usize) -> Self {
        Self { expert_slots: Some(slots), ..self }
    }

    /// Keeps the counts of this many of the latest passes. With 0 there are only totals.
    pub fn passes(self, passes: usize) -> Self {
        Self { passes, ..self }
    }

    /// Keeps the ids of the first `tokens` tokens. A token takes a place in each layer.
    pub fn tokens(self, tokens: usize) -> Self {
        Self { tokens, ..self }
    }

    /// Checks the spec, and says what a recorder allocates.
    pub fn bytes(&self) -> Result<usize> {
        Ok(self.parts()?.iter().sum())
    }

    /// Counts in a row: the experts, and then the slots of a placement.
    pub(super) fn columns(&self) -> usize {
        self.model.computed_experts() + self.expert_slots.unwrap_or(0)
    }

    /// Bytes of the state, the totals, the ring, its labels and the token buffer.
    pub(super) fn parts(&self) -> Result<[usize; 5]> {
        self.model.validate()?;
        expert_table(self.layers, self.model.computed_experts())?;
        positive("ranks", self.ranks)?;
        at_most("the number of ranks", self.ranks, MAX_RANKS)?;
        at_most("the rank", self.rank, self.ranks - 1)?;
        self.expert_slots.map(|slots| Topology::new(self.ranks, slots)).transpose()?;
        at_most("the number of recorded passes", self.passes, MAX_RECORDED_PASSES)?;
        at_most("the number of recorded tokens", self.tokens, MAX_ROWS)?;
        let (rows, columns) = (self.layers * self.passes, self.columns());
        let tokens = 4 * self.tokens * token_words(&self.model);
        Ok([8 * state::WORDS, 8 * self.layers * columns, 4 * rows * columns, 8 * rows, tokens])
    }
}
