//! Rows to start from, which differ in how much load they leave to the shuffle.

use crate::search::{Layer, Row, VACANT, fill, fresh, replica_counts};

/// The largest replica that each start allows, as a part of the lower bound.
const LARGEST_SHARES: [f64; 4] = [0.98, 0.88, 0.7, 0.45];

pub(super) fn starts(layer: &Layer) -> Vec<Row> {
    let mut rows = vec![fresh(layer)];
    if !layer.has_load || layer.width() >= layer.pools[0].experts.len() {
        return rows;
    }
    let greedy = replica_counts(layer, &layer.pools, layer.pool_size());
    let mut choices = Vec::new();
    for share in LARGEST_SHARES {
        // An expert with a replica on every node needs no shuffle.
        for step in [layer.topology.nodes() / layer.pools.len(), 1] {
            choices.extend(sparing_counts(layer, share * layer.lower_bound, step));
        }
    }
    choices.push(greedy);
    choices.sort();
    choices.dedup();
    rows.extend(choices.iter().map(|it| fill(layer, &layer.pools, it, spread(layer, it))));
    rows
}

/// Replicas, in multiples of `step`, only for experts above `share`. The coldest experts take the
/// slots that are left, where the shuffle does least harm. `None` if the slots are too few.
fn sparing_counts(layer: &Layer, share: f64, step: usize) -> Option<Vec<u32>> {
    let mut counts = vec![1; layer.weights.len()];
    for pool in &layer.pools {
        let ranks = pool.ranks.len();
        let mut experts: Vec<_> = pool.experts.iter().map(|&expert| expert as usize).collect();
        experts.sort_by(|&a, &b| layer.weights[a].total_cmp(&layer.weights[b]));
        let mut spare = ranks * layer.width() - experts.len();
        for &expert in experts.iter().filter(|&&expert| layer.weights[expert] > share) {
            let needed = (layer.weights[expert] / share).ceil() as usize;
            counts[expert] = needed.next_multiple_of(step).min(ranks);
            spare = spare.checked_sub(counts[expert] - 1)?;
        }
        for &expert in &experts {
            let extra = spare.min(ranks - counts[expert]);
            counts[expert] += extra;
            spare -= extra;
        }
    }
    Some(counts.into_iter().map(|count| count as u32).collect())
}

/// Packs largest first, with each expert over as many nodes as it can be. A second replica
/// on a node would serve its own rank alone.
fn spread(layer: &Layer, counts: &[u32]) -> Row {
    let (topology, width, shares) = (layer.topology, layer.width(), layer.shares(counts));
    let mut row = vec![VACANT; topology.slots()];
    let (mut loads, mut used) = (vec![0.0_f64; topology.ranks()], vec![0; topology.ranks()]);
    for pool in &layer.pools {
        let mut experts = pool.experts.clone();
        experts.sort_by(|&a, &b| shares[b as usize].total_cmp(&shares[a as usize]));
        for expert in experts {
            let mut on_node = vec![0; topology.nodes()];
            for _ in 0..counts[expert as usize] {
                let is_open = |&rank: &usize| {
                    used[rank] < width && !row[rank * width..][..width].contains(&expert)
                };
                let order =
                    |&rank: &usize| (on_node[topology.node_of(rank)], loads[rank].to_bits());
                // `fill` places a replica that finds no rank here.
                let Some(rank) = pool.ranks.clone().filter(is_open).min_by_key(order) else {
                    break;
                };
                row[rank * width + used[rank]] = expert;
                used[rank] += 1;
                loads[rank] += shares[expert as usize];
                on_node[topology.node_of(rank)] += 1;
            }
        }
    }
    row
}
