//! Which node each group of experts lives on: its *home*.

use super::greedy::{greedy_pools, pack_evenly};
use super::layer::{Layer, Pool, largest};
use super::moves::match_greedily;

/// Twelve groups go on four nodes in 15,400 ways, few of which the search visits.
const MOST_GROUPS_SEARCHED: usize = 12;

/// The pools to plan in. Those that balance the nodes best can be worse for the ranks.
pub(super) fn fresh_pools(layer: &Layer) -> Vec<Vec<Pool>> {
    let mut choices = vec![layer.pools.clone(), greedy_pools(layer)];
    choices.dedup();
    choices
}

/// Each group's home, and a lower bound on the busiest node's load.
pub(super) fn balanced(loads: &[f64], nodes: usize) -> (Vec<usize>, f64) {
    let (homes, node_loads) = pack_evenly(loads, nodes);
    let (peak, per_node) = (largest(&node_loads), loads.len() / nodes);
    if per_node <= 2 {
        // Pairing the largest with the smallest cannot be beaten.
        return (homes, peak);
    }
    if loads.len() > MOST_GROUPS_SEARCHED {
        let mut sorted = loads.to_vec();
        sorted.sort_by(f64::total_cmp);
        return (homes, largest(loads) + sorted[..per_node - 1].iter().sum::<f64>());
    }
    let mut best = (homes, peak);
    search(loads, &mut Vec::new(), &mut vec![(0.0, 0); nodes], &mut best);
    best
}

/// Tries every home for the next group. `nodes` has each node's load and groups so far.
fn search(
    loads: &[f64],
    homes: &mut Vec<usize>,
    nodes: &mut [(f64, usize)],
    best: &mut (Vec<usize>, f64),
) {
    let peak = nodes.iter().map(|node| node.0).fold(0.0, f64::max);
    if peak >= best.1 {
        return;
    }
    let Some(&load) = loads.get(homes.len()) else {
        *best = (homes.clone(), peak);
        return;
    };
    for node in 0..nodes.len() {
        let before = nodes[node];
        if before.1 < loads.len() / nodes.len() {
            nodes[node] = (before.0 + load, before.1 + 1);
            homes.push(node);
            search(loads, homes, nodes, best);
            homes.pop();
            nodes[node] = before;
        }
        // Empty nodes are all alike.
        if before.1 == 0 {
            break;
        }
    }
}

/// The pools that keep most of `row` where it is.
pub(super) fn present_pools(layer: &Layer, row: &[u32]) -> Vec<Pool> {
    let Some(groups) = layer.groups else { return layer.pools.clone() };
    let (size, nodes) = (layer.weights.len() / groups, layer.topology.nodes());
    let homes = nearest_nodes(layer, row, groups, |expert| expert / size, groups / nodes);
    layer.pools_for(&homes)
}

/// `pools`, each moved to the node that has most of it in `row`.
pub(super) fn nearest_pools(layer: &Layer, pools: &[Pool], row: &[u32]) -> Vec<Pool> {
    let (mut moved, owners) = (pools.to_vec(), owners(layer, pools));
    if layer.groups.is_some() {
        let homes = nearest_nodes(layer, row, pools.len(), |expert| owners[expert], 1);
        for (pool, home) in pools.iter().zip(homes) {
            moved[home].experts.clone_from(&pool.experts);
        }
    }
    moved
}

/// Whether `row` has every group on one node, and as many on each.
pub(super) fn are_gathered(layer: &Layer, row: &[u32]) -> bool {
    let owners = owners(layer, &present_pools(layer, row));
    let mut parts = row.chunks(layer.pool_size() * layer.width()).enumerate();
    parts.all(|(pool, part)| part.iter().all(|&expert| owners[expert as usize] == pool))
}

/// Each expert's pool.
fn owners(layer: &Layer, pools: &[Pool]) -> Vec<usize> {
    let mut owners = vec![0; layer.weights.len()];
    for (index, pool) in pools.iter().enumerate() {
        pool.experts.iter().for_each(|&expert| owners[expert as usize] = index);
    }
    owners
}

/// A node for each of `sets` sets of experts, `per_node` on each.
fn nearest_nodes(
    layer: &Layer,
    row: &[u32],
    sets: usize,
    set_of: impl Fn(usize) -> usize,
    per_node: usize,
) -> Vec<usize> {
    let per_part = row.len() / layer.topology.nodes();
    let pair = |(slot, &expert): (usize, &u32)| (set_of(expert as usize), slot / per_part);
    match_greedily(row.iter().enumerate().map(pair).collect(), sets, per_node)
}
