//! One layer's problem, and what a row of slots is worth in it.

use std::ops::Range;

use moeity_core::Topology;

/// The expert in each slot of one layer.
pub(crate) type Row = Vec<u32>;

/// Peaks within this factor of each other count as equal.
pub(super) const CLOSE: f64 = 1.0002;

pub(crate) struct Layer {
    pub topology: Topology,
    /// The groups to keep on nodes.
    pub groups: Option<usize>,
    /// Each expert's load, in units of the mean rank's, so that a row's peak is its imbalance.
    pub weights: Vec<f64>,
    pub has_load: bool,
    /// The pools of a fresh plan.
    pub pools: Vec<Pool>,
    pub lower_bound: f64,
}

/// Ranks, and the experts that they alone hold: a node if groups are kept, or else everything.
#[derive(Clone, PartialEq)]
pub(crate) struct Pool {
    pub ranks: Range<usize>,
    pub experts: Vec<u32>,
}

impl Layer {
    /// The peak below which nothing is worth a move or a step.
    pub fn floor(&self) -> f64 {
        self.lower_bound * CLOSE
    }

    /// Slots of one rank.
    pub fn width(&self) -> usize {
        self.topology.slots_per_rank()
    }

    /// Ranks of one pool.
    pub fn pool_size(&self) -> usize {
        self.pools[0].ranks.len()
    }

    pub fn slots_of(&self, ranks: Range<usize>) -> Range<usize> {
        ranks.start * self.width()..ranks.end * self.width()
    }

    pub fn group_loads(&self, groups: usize) -> Vec<f64> {
        self.weights.chunks(self.weights.len() / groups).map(|group| group.iter().sum()).collect()
    }

    /// A pool for each node, given each group's node.
    pub fn pools_for(&self, homes: &[usize]) -> Vec<Pool> {
        let (size, ranks) = (self.weights.len() / homes.len(), self.topology.ranks_per_node());
        let pool = |node| {
            let mut experts = Vec::with_capacity(self.weights.len() / self.topology.nodes());
            for group in (0..homes.len()).filter(|&group| homes[group] == node) {
                experts.extend((group * size) as u32..((group + 1) * size) as u32);
            }
            Pool { ranks: node * ranks..(node + 1) * ranks, experts }
        };
        (0..self.topology.nodes()).map(pool).collect()
    }

    /// Each expert's replicas in `row`.
    pub fn counts(&self, row: &[u32]) -> Vec<u32> {
        let mut counts = vec![0; self.weights.len()];
        row.iter().for_each(|&expert| counts[expert as usize] += 1);
        counts
    }

    /// The load of one replica of each expert.
    pub fn shares(&self, counts: &[u32]) -> Vec<f64> {
        self.weights.iter().zip(counts).map(|(weight, &count)| weight / f64::from(count)).collect()
    }

    /// The load of each slot, if replicas share evenly.
    pub fn slot_loads(&self, row: &[u32]) -> Vec<f64> {
        let shares = self.shares(&self.counts(row));
        row.iter().map(|&expert| shares[expert as usize]).collect()
    }

    pub fn rank_loads(&self, slot_loads: &[f64]) -> Vec<f64> {
        slot_loads.chunks(self.width()).map(|rank| rank.iter().sum()).collect()
    }

    /// The busiest rank's load, if replicas share evenly.
    pub fn peak(&self, row: &[u32]) -> f64 {
        largest(&self.rank_loads(&self.slot_loads(row)))
    }
}

pub(crate) fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |most, &value| if value > most { value } else { most })
}

/// The mean of one figure for each layer, over those that have load, and at least 1.
pub(crate) fn mean(layers: &[Layer], figures: impl Iterator<Item = f64>) -> f64 {
    let loaded = layers.iter().zip(figures).filter(|(layer, _)| layer.has_load);
    let (sum, count) = loaded.fold((0.0, 0.0), |(sum, count), (_, it)| (sum + it, count + 1.0));
    if count == 0.0 { 1.0 } else { f64::max(sum / count, 1.0) }
}

pub(crate) fn imbalance(layers: &[Layer], rows: &[Row]) -> f64 {
    mean(layers, layers.iter().zip(rows).map(|(layer, row)| layer.peak(row)))
}

/// A load and an index in one integer that sorts by the load, then by the index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(u64);

impl Key {
    /// Room for any expert or rank, at the cost of 12 of the load's 52 bits.
    const INDEX: u64 = 0xfff;

    pub fn new(load: f64, index: usize) -> Self {
        Self(load.to_bits() & !Self::INDEX | index as u64)
    }

    pub fn index(self) -> usize {
        (self.0 & Self::INDEX) as usize
    }
}
