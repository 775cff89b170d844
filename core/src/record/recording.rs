use crate::limits::{MAX_EXPERT_SLOTS, MAX_RANKS, at_most, expert_table, positive};
use crate::{Error, Result};

/// What an engine was doing in a pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PassKind {
    /// The engine did not say.
    #[default]
    Untagged = 0,
    /// Reading prompts.
    Prefill = 1,
    /// Generating tokens.
    Decode = 2,
}

impl PassKind {
    /// The kind whose `as u32` is `code`.
    pub fn from_code(code: u32) -> Option<Self> {
        [Self::Untagged, Self::Prefill, Self::Decode].get(code as usize).copied()
    }
}

/// Rows counted three ways. Each table is row-major, with a row for each layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts<T> {
    /// `[layers, experts]`: by the id that the router chose.
    pub logical: Vec<T>,
    /// `[layers, slots]`: by the slot that computed them, whichever expert it held then.
    pub physical: Vec<T>,
    /// `[layers, ranks]`: by the rank that computed them.
    pub by_rank: Vec<T>,
}

/// The counts of one forward pass. One that does not fit stays at `u32::MAX`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pass {
    /// How many passes were recorded before it.
    pub number: u64,
    /// Its tag.
    pub kind: PassKind,
    /// Its rows.
    pub counts: Counts<u32>,
}

/// The routes of the tokens that one rank had for one layer in one pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenRoutes {
    /// The rank that recorded them.
    pub rank: usize,
    /// The [`Pass::number`].
    pub pass: u64,
    /// The layer.
    pub layer: usize,
    /// `[tokens, ids_per_token]`: expert ids, and −1 for padding or an id out of range.
    pub logical: Vec<i16>,
    /// The same shape: the slot of each, or −1 if it has none.
    pub physical: Vec<i16>,
}

/// Expert load on the host: one rank's snapshot, or several [merged](Self::merge).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recording {
    /// Layers, dense ones included.
    pub layers: usize,
    /// Experts of a layer that get rows.
    pub experts: usize,
    /// Slots of a layer. Without a placement, each expert is a slot.
    pub slots: usize,
    /// Ranks that share the slots.
    pub ranks: usize,
    /// Ids of one token in [`Self::tokens`].
    pub ids_per_token: usize,
    /// The rows of all passes, overwritten ones included.
    pub totals: Counts<u64>,
    /// `[ranks, ranks]`: rows from each rank to each rank, over all layers.
    pub traffic: Vec<u64>,
    /// The latest passes, oldest first.
    pub passes: Vec<Pass>,
    /// The earliest tokens.
    pub tokens: Vec<TokenRoutes>,
    /// Passes that are in the totals but not in [`Self::passes`].
    pub overwritten_passes: u64,
    /// Tokens that found the token buffer full, once for each layer.
    pub dropped_tokens: u64,
}

impl Recording {
    /// A recording of nothing.
    pub fn new(layers: usize, experts: usize, slots: usize, ranks: usize) -> Result<Self> {
        check_sizes(layers, experts, slots, ranks)?;
        let zeros = |cols: usize| vec![0; layers * cols];
        Ok(Self {
            layers,
            experts,
            slots,
            ranks,
            ids_per_token: 0,
            totals: Counts {
                logical: zeros(experts),
                physical: zeros(slots),
                by_rank: zeros(ranks),
            },
            traffic: vec![0; ranks * ranks],
            passes: Vec::new(),
            tokens: Vec::new(),
            overwritten_passes: 0,
            dropped_tokens: 0,
        })
    }

    /// Checks that the tables fit the sizes and that passes ascend, as in every snapshot.
    pub fn validate(&self) -> Result<()> {
        check_sizes(self.layers, self.experts, self.slots, self.ranks)?;
        let lens = [self.experts, self.slots, self.ranks].map(|cols| self.layers * cols);
        let fits = |routes: &TokenRoutes| {
            (routes.rank < self.ranks && routes.layer < self.layers)
                && routes.logical.len() == routes.physical.len()
                && routes.logical.len().is_multiple_of(self.ids_per_token)
        };
        let faults = [
            (self.totals.lens() != lens, "has totals of another shape"),
            (self.traffic.len() != self.ranks * self.ranks, "has traffic of another shape"),
            (self.passes.iter().any(|it| it.counts.lens() != lens), "has a pass of another shape"),
            (!self.passes.is_sorted_by(|a, b| a.number < b.number), "has passes out of order"),
            (!self.tokens.iter().all(fits), "has token routes of another shape"),
        ];
        let fault = faults.into_iter().find(|fault| fault.0);
        fault.map_or(Ok(()), |(_, reason)| Err(Error::invalid("recording", reason)))
    }

    /// Per-pass counts that stopped at `u32::MAX`. The totals are exact all the same.
    pub fn saturated_counts(&self) -> usize {
        let tables = self.passes.iter().flat_map(|pass| pass.counts.tables());
        tables.flatten().filter(|&&count| count == u32::MAX).count()
    }

    /// Adds another rank's recording of the same passes. A pass that either has overwritten is
    /// kept only in the totals, since a part of it would misstate the balance.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        self.validate().and_then(|()| other.validate())?;
        let sizes = |it: &Self| [it.layers, it.experts, it.slots, it.ranks];
        if sizes(self) != sizes(other) {
            let (theirs, ours) = (sizes(other), sizes(self));
            let reason = format!("has [layers, experts, slots, ranks] = {theirs:?}, not {ours:?}");
            return Err(Error::invalid("recording", reason));
        } else if self.tokens.is_empty() {
            self.ids_per_token = other.ids_per_token;
        } else if !other.tokens.is_empty() && self.ids_per_token != other.ids_per_token {
            let (theirs, ours) = (other.ids_per_token, self.ids_per_token);
            return Err(Error::invalid(
                "recording",
                format!("has {theirs} ids a token, not {ours}"),
            ));
        }

        self.totals.add(&other.totals, u64::saturating_add);
        add(&mut self.traffic, &other.traffic, u64::saturating_add);
        self.overwritten_passes = self.overwritten_passes.max(other.overwritten_passes);
        for pass in &other.passes {
            match self.passes.binary_search_by_key(&pass.number, |ours| ours.number) {
                Ok(at) => self.passes[at].counts.add(&pass.counts, u32::saturating_add),
                Err(at) => self.passes.insert(at, pass.clone()),
            }
        }
        self.passes.retain(|pass| pass.number >= self.overwritten_passes);
        self.tokens.extend_from_slice(&other.tokens);
        self.dropped_tokens = self.dropped_tokens.saturating_add(other.dropped_tokens);
        Ok(())
    }
}

impl<T: Copy> Counts<T> {
    fn tables(&self) -> [&[T]; 3] {
        [&self.logical, &self.physical, &self.by_rank]
    }

    fn lens(&self) -> [usize; 3] {
        self.tables().map(<[T]>::len)
    }

    fn add(&mut self, other: &Self, sum: fn(T, T) -> T) {
        add(&mut self.logical, &other.logical, sum);
        add(&mut self.physical, &other.physical, sum);
        add(&mut self.by_rank, &other.by_rank, sum);
    }
}

fn add<T: Copy>(ours: &mut [T], theirs: &[T], sum: fn(T, T) -> T) {
    ours.iter_mut().zip(theirs).for_each(|(ours, &theirs)| *ours = sum(*ours, theirs));
}

fn check_sizes(layers: usize, experts: usize, slots: usize, ranks: usize) -> Result<()> {
    expert_table(layers, experts)?;
    positive("slots", slots)?;
    positive("ranks", ranks)?;
    at_most("the number of expert slots", slots, MAX_EXPERT_SLOTS)?;
    at_most("the number of ranks", ranks, MAX_RANKS)
}
