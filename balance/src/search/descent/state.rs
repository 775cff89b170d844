//! A row during a descent, with its loads and the price of changing each slot.

use crate::search::layer::{Layer, Row, largest};

/// The cost of changing a slot that has already been fetched, where any other costs 1.
pub(super) const REFETCH: f64 = 0.1;

/// What a descent may do with the experts that have several slots.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Replicas {
    /// Anything.
    Free,
    /// Move them, but change their number only when nothing else helps.
    Counted,
    /// Nothing, since their shares were given.
    Pinned,
}

pub(crate) struct Descent<'a> {
    pub(super) layer: &'a Layer,
    /// The row that moves are counted from, if they matter.
    pub(super) old: Option<&'a [u32]>,
    pub(super) replicas: Replicas,
    pub(super) row: Row,
    pub(super) counts: Vec<u32>,
    pub(super) slot_loads: Vec<f64>,
    pub(super) rank_loads: Vec<f64>,
    pub(super) costs: Vec<f64>,
    /// Each change so far: a slot, and its new expert.
    pub(super) changes: Vec<(usize, u32)>,
}

impl<'a> Descent<'a> {
    pub fn new(layer: &'a Layer, row: Row) -> Self {
        let slot_loads = layer.slot_loads(&row);
        Self { replicas: Replicas::Free, ..Self::pinned(layer, row, slot_loads) }
    }

    /// For a row whose replica counts are good. Cheap changes to them can lead to a dead end.
    pub fn counted(layer: &'a Layer, row: Row) -> Self {
        Self { replicas: Replicas::Counted, ..Self::new(layer, row) }
    }

    /// A descent that moves only experts with one replica, from the given load of each slot.
    pub fn pinned(layer: &'a Layer, row: Row, slot_loads: Vec<f64>) -> Self {
        Self {
            layer,
            old: None,
            replicas: Replicas::Pinned,
            counts: layer.counts(&row),
            rank_loads: layer.rank_loads(&slot_loads),
            costs: vec![1.0; row.len()],
            changes: Vec::new(),
            slot_loads,
            row,
        }
    }

    /// Prefers steps that add few moves from `old`.
    pub fn counting_from(mut self, old: &'a [u32]) -> Self {
        self.old = Some(old);
        (0..old.len()).for_each(|slot| self.price(slot));
        self
    }

    pub fn peak(&self) -> f64 {
        largest(&self.rank_loads)
    }

    pub fn row(&self) -> &[u32] {
        &self.row
    }

    pub fn changes(&self) -> &[(usize, u32)] {
        &self.changes
    }

    /// The steps that examine about `pairs` pairs of slots in all.
    pub fn steps_within(&self, pairs: usize) -> usize {
        let (width, ranks) = (self.layer.width(), self.layer.pool_size());
        (pairs / (width * width * ranks + 4 * self.row.len())).max(2)
    }

    pub(super) fn set(&mut self, slot: usize, expert: u32) {
        self.row[slot] = expert;
        self.changes.push((slot, expert));
        self.price(slot);
    }

    fn price(&mut self, slot: usize) {
        if let Some(old) = self.old {
            let rank = self.layer.topology.rank_of(slot);
            let was_here = old[self.layer.slots_of(rank..rank + 1)].contains(&self.row[slot]);
            self.costs[slot] = if was_here { 1.0 } else { REFETCH };
        }
    }
}
