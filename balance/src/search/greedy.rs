//! The greedy method of DeepSeek's EPLB, which is the yardstick of replanning.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::layer::{Key, Layer, Pool, largest};

/// Gives each spare slot of a pool to the expert with the highest load a replica, up to `most`
/// replicas. Slots that are left then stay uncounted.
pub(crate) fn replica_counts(layer: &Layer, pools: &[Pool], most: usize) -> Vec<u32> {
    let mut counts = vec![1_u32; layer.weights.len()];
    for pool in pools.iter().filter(|_| most > 1) {
        // Counted from the end, so that a tie goes to the first expert as it does in the engines.
        let expert_at = |from_end: usize| pool.experts[pool.experts.len() - 1 - from_end] as usize;
        let key = |at| Key::new(layer.weights[expert_at(at)], at);
        let mut hottest: BinaryHeap<_> = (0..pool.experts.len()).map(key).collect();
        for _ in pool.experts.len()..pool.ranks.len() * layer.width() {
            let Some(mut top) = hottest.peek_mut() else { break };
            let (at, expert) = (top.index(), expert_at(top.index()));
            counts[expert] += 1;
            if counts[expert] as usize == most {
                PeekMut::pop(top);
            } else {
                *top = Key::new(layer.weights[expert] / f64::from(counts[expert]), at);
            }
        }
    }
    counts
}

/// The pools of the greedy method.
pub(super) fn greedy_pools(layer: &Layer) -> Vec<Pool> {
    let Some(groups) = layer.groups else { return layer.pools.clone() };
    layer.pools_for(&pack_evenly(&layer.group_loads(groups), layer.topology.nodes()).0)
}

/// The peak of the greedy method's plan, which may have an expert twice on a rank.
pub(crate) fn greedy_peak(layer: &Layer) -> f64 {
    let pools = greedy_pools(layer);
    let counts = replica_counts(layer, &pools, usize::MAX);
    let shares = layer.shares(&counts);
    let peak = |pool: &Pool| {
        let replicas = |&it: &u32| (0..counts[it as usize]).map(move |_| it as usize);
        let items: Vec<_> = pool.experts.iter().flat_map(replicas).map(|it| shares[it]).collect();
        largest(&pack_evenly(&items, pool.ranks.len()).1)
    };
    pools.iter().map(peak).fold(0.0, f64::max)
}

/// Puts each item, largest first, in the lightest bin that has less than its share of items.
/// Of equal items the first goes first. Returns each item's bin and each bin's load.
pub(super) fn pack_evenly(items: &[f64], bins: usize) -> (Vec<usize>, Vec<f64>) {
    let mut order: Vec<_> =
        items.iter().rev().enumerate().map(|(at, &it)| Key::new(it, at)).collect();
    order.sort_unstable();
    let mut lightest: BinaryHeap<_> = (0..bins).map(|bin| Reverse(Key::new(0.0, bin))).collect();
    let (mut homes, mut loads) = (vec![0; items.len()], vec![0.0; bins]);
    let mut room = vec![items.len() / bins; bins];
    for item in order.into_iter().rev().map(|key| items.len() - 1 - key.index()) {
        let Some(mut top) = lightest.peek_mut() else { break };
        let bin = top.0.index();
        homes[item] = bin;
        loads[bin] += items[item];
        room[bin] -= 1;
        if room[bin] == 0 {
            PeekMut::pop(top);
        } else {
            *top = Reverse(Key::new(loads[bin], bin));
        }
    }
    (homes, loads)
}
