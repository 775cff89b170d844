//! One layer's plan from nothing.

use super::descent::Descent;
use super::greedy::replica_counts;
use super::groups;
use super::layer::{CLOSE, Layer, Pool, Row};
use super::pack::{VACANT, fill};

/// Pairs of slots examined to polish a layer: about a dozen steps for DeepSeek-V3.
const POLISH_PAIRS: usize = 24_000;
/// Layers of at most so many slots try other replica counts too, which matter most there.
const SMALL: usize = 48;

pub(crate) fn fresh(layer: &Layer) -> Row {
    let rows = groups::fresh_pools(layer).into_iter().map(|pools| fresh_in(layer, &pools));
    rows.min_by(|a, b| layer.peak(a).total_cmp(&layer.peak(b))).expect("there are always pools")
}

pub(super) fn fresh_in(layer: &Layer, pools: &[Pool]) -> Row {
    let mut row = polished(layer, pools, &replica_counts(layer, pools, layer.pool_size()));
    if row.len() <= SMALL && layer.width() < pools[0].experts.len() {
        for _ in 0..row.len() {
            let Some(better) = with_other_counts(layer, pools, &row) else { break };
            row = better;
        }
    }
    row
}

fn polished(layer: &Layer, pools: &[Pool], counts: &[u32]) -> Row {
    let row = fill(layer, pools, counts, vec![VACANT; layer.topology.slots()]);
    let descent = Descent::counted(layer, row);
    let steps = descent.steps_within(POLISH_PAIRS);
    descent.run(layer.floor(), steps)
}

/// The first better row that has one replica fewer of one expert, and one more of another.
fn with_other_counts(layer: &Layer, pools: &[Pool], row: &[u32]) -> Option<Row> {
    let (peak, counts) = (layer.peak(row), layer.counts(row));
    if peak <= layer.lower_bound * 1.01 {
        return None;
    }
    pools.iter().find_map(|pool| {
        let experts = || pool.experts.iter().map(|&expert| expert as usize);
        let takers = || experts().filter(|&it| (counts[it] as usize) < pool.ranks.len());
        let givers = experts().filter(|&it| counts[it] > 1);
        givers.flat_map(|from| takers().map(move |to| (from, to))).find_map(|(from, to)| {
            let mut counts = counts.clone();
            counts[from] -= 1;
            counts[to] += 1;
            Some(polished(layer, pools, &counts)).filter(|row| layer.peak(row) * CLOSE < peak)
        })
    })
}
