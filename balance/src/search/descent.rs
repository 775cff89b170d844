//! Lowering the busiest rank, one cheap step at a time.
//!
//! A step swaps two slots, or gives a spare replica's slot to another expert. It is worth the fall
//! in the ranks' excess over a ceiling, for each move that it costs.

use std::ops::Range;

use super::{Layer, Row, largest};

/// Gains below this are rounding.
const NOISE: f64 = 1e-9;
/// The cost of changing a slot that has already been fetched, where any other costs 1.
const REFETCH: f64 = 0.1;

#[derive(Clone, Copy)]
enum Step {
    Swap(usize, usize),
    Replace(usize, u32),
}

pub(crate) struct Descent<'a> {
    layer: &'a Layer,
    /// The row that moves are counted from, if they matter.
    old: Option<&'a [u32]>,
    /// Whether experts with replicas stay as they are, since their shares were given.
    pins_replicas: bool,
    row: Row,
    counts: Vec<u32>,
    slot_loads: Vec<f64>,
    rank_loads: Vec<f64>,
    costs: Vec<f64>,
    /// Each change so far: a slot, and its new expert.
    changes: Vec<(usize, u32)>,
}

/// The busiest rank, and the best step found for it.
struct Search {
    hot: usize,
    peak: f64,
    ceiling: f64,
    /// The ranks of its pool.
    ranks: Range<usize>,
    worth: f64,
    step: Option<Step>,
}

impl Search {
    /// Convex, so that evening out two ranks that are both too high also counts.
    fn excess(&self, load: f64) -> f64 {
        let over = if load > self.ceiling { load - self.ceiling } else { 0.0 };
        over * (1.0 + 8.0 * over)
    }

    fn gain(&self, before: f64, after: f64) -> f64 {
        self.excess(before) - self.excess(after)
    }
}

impl<'a> Descent<'a> {
    pub fn new(layer: &'a Layer, row: Row) -> Self {
        let slot_loads = layer.slot_loads(&row);
        Self { pins_replicas: false, ..Self::pinned(layer, row, slot_loads) }
    }

    /// A descent that moves only experts with one replica, from the given load of each slot.
    pub fn pinned(layer: &'a Layer, row: Row, slot_loads: Vec<f64>) -> Self {
        Self {
            layer,
            old: None,
            pins_replicas: true,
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
        let size = self.layer.pool_size();
        let ranks = hot / size * size..(hot / size + 1) * size;
        let mut search = Search { hot, peak, ceiling, ranks, worth: NOISE / 4.0, step: None };
        self.find_swap(&mut search);
        if !self.pins_replicas {
            self.find_replacement(&mut search);
        }
        search.step.map(|step| self.take(step)).is_some()
    }

    fn find_swap(&self, search: &mut Search) {
        let (hot, peak) = (search.hot, search.peak);
        for rank in search.ranks.clone() {
            let load = self.rank_loads[rank];
            let slack = peak - load;
            // No swap gains more than one that meets in the middle.
            let middle = load + slack / 2.0;
            let most = search.gain(peak, middle) + search.gain(load, middle);
            let theirs = self.layer.slots_of(rank..rank + 1);
            let least = if self.old.is_some() { REFETCH } else { 1.0 };
            for ours in self.layer.slots_of(hot..hot + 1) {
                if most <= search.worth * (self.costs[ours] + least) {
                    continue;
                }
                for (slot, share) in theirs.clone().zip(&self.slot_loads[theirs.clone()]) {
                    let shift = self.slot_loads[ours] - share;
                    if shift * (slack - shift) <= 0.0 {
                        continue;
                    }
                    let gain = search.gain(peak, peak - shift) + search.gain(load, load + shift);
                    let cost = self.costs[ours] + self.costs[slot];
                    if gain > search.worth * cost
                        && self.may_go(ours, rank)
                        && self.may_go(slot, hot)
                    {
                        (search.worth, search.step) = (gain / cost, Some(Step::Swap(ours, slot)));
                    }
                }
            }
        }
    }

    /// Either an expert of the busiest rank gains a replica, or a replica leaves that rank. The
    /// effects on other holders are added up, which for a convex excess errs on the safe side.
    fn find_replacement(&self, search: &mut Search) {
        let (layer, width) = (self.layer, self.layer.width());
        let load_at = |slot: usize| self.rank_loads[slot / width];
        let share_with = |expert: u32, extra: f64| {
            layer.weights[expert as usize] / (f64::from(self.counts[expert as usize]) + extra)
        };
        // What a slot's rank suffers if its expert loses another replica. It may not reach the peak.
        let harm_at = |slot: usize| {
            let after = load_at(slot) + share_with(self.row[slot], -1.0) - self.slot_loads[slot];
            -search.gain(load_at(slot), after) + if after < search.peak { 0.0 } else { 1e6 }
        };
        let (mut harm, mut relief) = (vec![0.0; self.counts.len()], vec![0.0; self.counts.len()]);
        let (pool, mut spares) = (layer.slots_of(search.ranks.clone()), Vec::new());
        for (slot, &expert) in self.row.iter().enumerate() {
            if self.counts[expert as usize] > 1 {
                let own = harm_at(slot);
                harm[expert as usize] += own;
                spares.extend(pool.contains(&slot).then_some((slot, own)));
            }
        }
        for (rank, &load) in self.rank_loads.iter().enumerate().filter(|it| *it.1 > search.ceiling)
        {
            for slot in layer.slots_of(rank..rank + 1) {
                let fall = self.slot_loads[slot] - share_with(self.row[slot], 1.0);
                relief[self.row[slot] as usize] += search.gain(load, load - fall);
            }
        }
        for (slot, own) in spares {
            let (rank, harm) = (slot / width, harm[self.row[slot] as usize] - own);
            if harm > 1e5 {
                continue;
            }
            let (load, hot) = (self.rank_loads[rank], search.hot);
            let takers = if rank == hot { pool.clone() } else { layer.slots_of(hot..hot + 1) };
            for &expert in &self.row[takers] {
                let after = load - self.slot_loads[slot] + share_with(expert, 1.0);
                let gain = search.gain(load, after) + relief[expert as usize] - harm;
                if after < search.peak
                    && gain > search.worth * self.costs[slot]
                    && !self.holds(rank, expert)
                {
                    search.worth = gain / self.costs[slot];
                    search.step = Some(Step::Replace(slot, expert));
                }
            }
        }
    }

    fn holds(&self, rank: usize, expert: u32) -> bool {
        self.row[self.layer.slots_of(rank..rank + 1)].contains(&expert)
    }

    fn may_go(&self, slot: usize, rank: usize) -> bool {
        let expert = self.row[slot];
        self.counts[expert as usize] == 1 || !(self.pins_replicas || self.holds(rank, expert))
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Swap(a, b) => {
                let experts = (self.row[a], self.row[b]);
                self.set(a, experts.1);
                self.set(b, experts.0);
                self.slot_loads.swap(a, b);
                for rank in [a, b].map(|slot| self.layer.topology.rank_of(slot)) {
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
