//! Replanning: the ways to repair each layer, from the cheapest to a fresh plan.

use super::budget::{Goal, choose};
use super::descent::Descent;
use super::fresh::fresh_in;
use super::greedy::{greedy_peak, replica_counts};
use super::groups;
use super::layer::{Layer, Pool, Row, imbalance, mean};
use super::moves::keep_ranks;
use super::pack::{fill, vacate};
use super::path::Options;

/// Just inside 1%, since the engines' own greedy plans round and break ties differently.
pub(crate) const TOLERANCE: f64 = 1.0095;

pub(crate) fn replan(layers: &[Layer], old: &[Row], max_moves: Option<usize>) -> Vec<Row> {
    let greedy: Vec<_> = layers.iter().map(greedy_peak).collect();
    let target = TOLERANCE * mean(layers, greedy.iter().copied());
    if max_moves.is_none() && imbalance(layers, old) <= target && keeps_groups(layers, old) {
        return old.to_vec();
    }
    let explore = |is_thorough: bool| -> Vec<_> {
        let options = layers.iter().zip(old).zip(&greedy).map(|((layer, old), greedy)| {
            let (near, bound) = (greedy * TOLERANCE, layer.floor());
            let ceilings = [near, (near + greedy) / 2.0, (greedy + bound) / 2.0, bound];
            let ceilings = if is_thorough { &ceilings } else { &ceilings[..2] };
            if max_moves.is_some() {
                improved(layer, old, ceilings)
            } else {
                mended(layer, old, ceilings)
            }
        });
        options.collect()
    };
    if let Some(budget) = max_moves {
        return choose(explore(true), Goal::Moves(budget));
    }
    let lowest = |options: &[Options]| mean(layers, options.iter().map(Options::lowest_peak));
    let options = explore(false);
    if lowest(&options) <= target {
        return choose(options, Goal::Imbalance(target));
    }
    // The greedy method owes its figure to duplicates. Other layers may make up for that; if they
    // cannot, the last fraction of a percent is not worth every move.
    let options = explore(true);
    let best = lowest(&options);
    choose(options, Goal::Imbalance(if best <= target { target } else { best * TOLERANCE }))
}

pub(crate) fn keeps_groups(layers: &[Layer], rows: &[Row]) -> bool {
    layers.iter().zip(rows).all(|(layer, row)| !layer.has_load || groups::are_gathered(layer, row))
}

/// Options that begin with the old row, whatever rules it breaks.
fn improved<'a>(layer: &'a Layer, old: &'a [u32], ceilings: &[f64]) -> Options<'a> {
    let mut options = Options::new(layer, old);
    options.explore(Descent::new(layer, old.to_vec()), ceilings);
    if layer.has_load {
        rebuild(&mut options, layer, old, ceilings);
    }
    options
}

/// Options that keep the rules. Duplicates stay only if the layer would be worse without them.
fn mended<'a>(layer: &'a Layer, old: &'a [u32], ceilings: &[f64]) -> Options<'a> {
    let is_gathered = groups::are_gathered(layer, old);
    if !layer.has_load || (is_gathered && !has_duplicates(layer, old)) {
        return improved(layer, old, ceilings);
    }
    let mut options = Options::new(layer, old);
    rebuild(&mut options, layer, old, ceilings);
    let before = layer.peak(old);
    if options.lowest_peak() <= before {
        options.keep_below(before);
    } else if is_gathered {
        return improved(layer, old, ceilings);
    }
    options
}

/// Adds descents from the greedy replica counts, then from the best homes of groups, then from a
/// fresh plan. The costlier starts are tried only while the last ceiling is out of reach.
fn rebuild<'a>(options: &mut Options<'a>, layer: &'a Layer, old: &'a [u32], ceilings: &[f64]) {
    let is_short =
        |options: &Options| ceilings.last().is_some_and(|&it| options.lowest_peak() > it);
    let recounted = |pools: &[Pool]| {
        let counts = replica_counts(layer, pools, layer.pool_size());
        Descent::counted(layer, fill(layer, pools, &counts, vacate(layer, pools, &counts, old)))
    };
    let present = groups::present_pools(layer, old);
    options.explore(recounted(&present), ceilings);
    for pools in groups::fresh_pools(layer) {
        let pools = groups::nearest_pools(layer, &pools, old);
        if is_short(options) && pools != present {
            options.explore(recounted(&pools), ceilings);
        }
        if is_short(options) {
            let fresh = keep_ranks(layer, old, &fresh_in(layer, &pools));
            options.explore(Descent::counted(layer, fresh), ceilings);
        }
    }
}

/// Whether a rank holds an expert twice, and lacks another of its pool.
fn has_duplicates(layer: &Layer, row: &[u32]) -> bool {
    row.chunks(layer.width()).any(|rank| {
        let mut distinct = rank.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        distinct.len() < rank.len().min(layer.pools[0].experts.len())
    })
}
