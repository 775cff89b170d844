//! Lowering the busiest rank, one cheap step at a time.
//!
//! A step rotates experts among slots, or gives a spare replica's slot to another expert. It is
//! worth the fall in the ranks' excess over a ceiling, for each move that it costs.

mod steps;

use super::{Layer, Row, largest};
use steps::Step;

/// Gains below this are rounding.
const NOISE: f64 = 1e-9;
/// The cost of changing a slot that has already been fetched, where any other costs 1.
const REFETCH: f64 = 0.1;

/// What a descent may do with the experts that have several slots.
#[derive(Clone, Copy, PartialEq)]
enum Replicas {
    /// Anything.
    Free,
    /// Move them, but change their number only when nothing else helps.
    Counted,
    /// Nothing, since their shares were given.
    Pinned,
}

pub(crate) struct Descent<'a> {
    layer: &'a Layer,
    /// The row that moves are counted from, if they matter.
    old: Option<&'a [u32]>,
    replicas: Replicas,
    row: Row,
    counts: Vec<u32>,
    slot_loads: Vec<f64>,
    rank_loads: Vec<f64>,
    costs: Vec<f64>,
    /// Each change so far: a slot, and its new expert.
    changes: Vec<(usize, u32)>,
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

    /// Takes at most `steps` steps toward `ceiling`, and returns the row.
    pub fn run(mut self, ceiling: f64, steps: usize) -> Row {
        let _ = (0..steps).all(|_| self.step(ceiling));
        self.row
    }

    /// Takes the best step, if the busiest rank is above `ceiling` and one helps it.
    pub fn step(&mut self, ceiling: f64) -> bool {
        let peak = self.peak();
        let hot = self.rank_loads.iter().position(|&load| load == peak);
        let Some(hot) = hot.filter(|_| peak > ceiling + NOISE) else { return false };
        self.best_step(hot, ceiling).map(|step| self.take(step)).is_some()
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Cycle(slots) => {
                let first = self.row[slots[0]];
                for pair in slots.windows(2) {
                    self.set(pair[0], self.row[pair[1]]);
                    self.slot_loads.swap(pair[0], pair[1]);
                }
                self.set(slots[slots.len() - 1], first);
                for rank in slots.into_iter().map(|slot| self.layer.topology.rank_of(slot)) {
                    let slots = self.layer.slots_of(rank..rank + 1);
                    self.rank_loads[rank] = self.slot_loads[slots].iter().sum();
                }
            }
            Step::Replace(slot, expert) => {
                self.counts[self.row[slot] as usize] -= 1;
                self.counts[expert as usize] += 1;
                self.set(slot, expert);
                self.slot_loads = self.layer.slot_loads(&self.row);
                self.rank_loads = self.layer.rank_loads(&self.slot_loads);
            }
        }
    }

    fn set(&mut self, slot: usize, expert: u32) {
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
