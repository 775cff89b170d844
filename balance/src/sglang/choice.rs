//! Which replica each rank of SGLang uses, after it has loaded a map.
//!
//! A rank takes its own replica, else the first on its node unless all are there. For every other
//! expert, in order, it deals the replicas out to all ranks that have no near one, with a seeded
//! shuffle, and takes its own card. Ranks skip different experts, so their generators drift apart
//! and the cards that they take do not make a fair deal.

use moeity_core::Topology;

use super::random::PythonRandom;
use crate::search::Layer;

const SEED: u32 = 42;

/// Each rank's generator, between two layers.
#[derive(Clone)]
pub(super) struct Dealer(Vec<PythonRandom>);

impl Dealer {
    pub fn new(layers: &[Layer]) -> Self {
        let ranks = layers.first().map_or(0, |layer| layer.topology.ranks());
        Self(vec![PythonRandom::new(SEED); ranks])
    }

    /// The load of each slot of the next layer.
    pub fn deal(&mut self, layer: &Layer, row: &[u32]) -> Vec<f64> {
        let (mut loads, mut cards) = (vec![0.0; row.len()], Vec::new());
        for_each_expert(layer, row, &mut loads, |loads, slots, far, part| {
            for (seat, &rank) in far.iter().enumerate() {
                cards.clear();
                (0..far.len() / slots.len()).for_each(|_| cards.extend_from_slice(slots));
                self.0[rank].sample(slots, far.len() % slots.len(), &mut cards);
                self.0[rank].shuffle(&mut cards);
                loads[cards[seat]] += part;
            }
        });
        loads
    }
}

/// The busiest rank's load under an unknown shuffle: its mean plus one standard deviation.
pub(super) fn likely_peak(layer: &Layer, row: &[u32]) -> f64 {
    let (mut means, mut variances) = (vec![0.0; row.len()], vec![0.0; row.len()]);
    for_each_expert(layer, row, &mut means, |means, slots, far, part| {
        let (chance, draws) = (1.0 / slots.len() as f64, far.len() as f64);
        for &slot in slots {
            means[slot] += part * draws * chance;
            variances[slot] = part * part * draws * chance * (1.0 - chance);
        }
    });
    let ranks = layer.rank_loads(&means).into_iter().zip(layer.rank_loads(&variances));
    ranks.map(|(mean, variance)| mean + variance.sqrt()).fold(0.0, f64::max)
}

/// Adds to `loads` what no shuffle decides. `shuffled` gets the rest: for an expert with replicas,
/// their slots, the ranks that have no near one, and the load that one rank sends it.
fn for_each_expert(
    layer: &Layer,
    row: &[u32],
    loads: &mut [f64],
    mut shuffled: impl FnMut(&mut [f64], &[usize], &[usize], f64),
) {
    let ranks = layer.topology.ranks();
    let mut holders = vec![Vec::new(); layer.weights.len()];
    row.iter().enumerate().for_each(|(slot, &expert)| holders[expert as usize].push(slot));
    for (slots, &weight) in holders.iter().zip(&layer.weights) {
        if let [only] = slots[..] {
            loads[only] = weight;
            continue;
        }
        let (part, mut far) = (weight / ranks as f64, Vec::new());
        for rank in 0..ranks {
            match nearest(layer.topology, slots, rank) {
                Some(slot) => loads[slot] += part,
                None => far.push(rank),
            }
        }
        shuffled(loads, slots, &far, part);
    }
}

/// `slots` ascend.
fn nearest(topology: Topology, slots: &[usize], rank: usize) -> Option<usize> {
    let within = |index: usize, size: usize| {
        let [start, end] = [index, index + 1].map(|it| slots.partition_point(|&s| s < it * size));
        &slots[start..end]
    };
    let on_node = within(topology.node_of(rank), topology.slots() / topology.nodes());
    let own = within(rank, topology.slots_per_rank()).first();
    own.or(on_node.first().filter(|_| on_node.len() < slots.len())).copied()
}
