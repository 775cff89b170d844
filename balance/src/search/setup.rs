//! From a layer's load to its weights, its pools and its lower bound.

use moeity_core::Topology;

use super::greedy::replica_counts;
use super::groups;
use super::layer::{Layer, Pool, largest};

impl Layer {
    pub fn new(topology: Topology, groups: Option<usize>, load: &[f64]) -> Self {
        let (most, ranks) = (largest(load), topology.ranks());
        let mut weights = load.to_vec();
        if most > 0.0 {
            // In two steps, since the sum of finite loads need not be finite.
            weights.iter_mut().for_each(|weight| *weight /= most);
            let scale = ranks as f64 / weights.iter().sum::<f64>();
            weights.iter_mut().for_each(|weight| *weight *= scale);
        }
        let pools = vec![Pool { ranks: 0..ranks, experts: (0..load.len() as u32).collect() }];
        let mut layer =
            Self { topology, groups, weights, has_load: most > 0.0, pools, lower_bound: 1.0 };
        // Some rank holds the largest replica, which no choice of counts makes smaller than this.
        let counts = replica_counts(&layer, &layer.pools, ranks);
        layer.lower_bound = largest(&layer.shares(&counts)).max(1.0);
        if let Some(groups) = groups {
            let (homes, bound) = groups::balanced(&layer.group_loads(groups), topology.nodes());
            layer.pools = layer.pools_for(&homes);
            layer.lower_bound = layer.lower_bound.max(bound / topology.ranks_per_node() as f64);
        }
        layer
    }
}
