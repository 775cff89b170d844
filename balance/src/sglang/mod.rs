//! Planning for SGLang's static choice of replicas.
//!
//! Where the replicas are decides every shuffle, and experts with one slot take no part in them.
//! So the replicas are placed first, their exact loads worked out, and the rest moved around them.

mod choice;
mod random;
mod start;

use moeity_core::sizes::at_most;
use moeity_core::{Result, Topology};

use crate::Load;
use crate::search::{
    self, Descent, Goal, Layer, Options, Row, TOLERANCE, choose, greedy_peak, keep_slots, largest,
    mean,
};
use choice::{Dealer, likely_peak};

/// Random numbers that SGLang's ranks may draw together: a few seconds to replay once.
const MAX_DRAWS: usize = 1 << 30;
/// Pairs of slots examined to polish one start.
const POLISH_PAIRS: usize = 1 << 19;

pub(crate) fn check_size(topology: Topology, load: &Load) -> Result<()> {
    let replicated = load.experts().min(topology.slots() - load.experts());
    let value = (topology.ranks().pow(2) * load.layers()).saturating_mul(replicated);
    at_most("for SGLang's static choice, ranks² × layers × experts with replicas", value, MAX_DRAWS)
}

pub(crate) fn imbalance(layers: &[Layer], rows: &[Row]) -> f64 {
    let mut dealer = Dealer::new(layers);
    let peak = |(layer, row): (&Layer, &Row)| largest(&layer.rank_loads(&dealer.deal(layer, row)));
    mean(layers, layers.iter().zip(rows).map(peak))
}

pub(crate) fn plan(layers: &[Layer]) -> Vec<Row> {
    let mut dealer = Dealer::new(layers);
    let plan_layer = |layer: &Layer| {
        let tried = start::starts(layer).into_iter().map(|row| {
            let mut dealer = dealer.clone();
            let loads = dealer.deal(layer, &row);
            let mut descent = Descent::pinned(layer, row, loads);
            let _ = (0..descent.steps_within(POLISH_PAIRS)).all(|_| descent.step(layer.floor()));
            // Both count, so that the plan also holds up if SGLang's shuffle changes.
            let score = descent.peak() + likely_peak(layer, descent.row());
            (score, descent.row().to_vec(), dealer)
        });
        let best = tried.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is always a start");
        dealer = best.2;
        best.1
    };
    layers.iter().map(plan_layer).collect()
}

/// Tries the old replicas, and those that replanning for even shares gives, each with the other
/// experts moved around them. With no budget, a fresh plan is the last resort.
pub(crate) fn replan(layers: &[Layer], old: &[Row], max_moves: Option<usize>) -> Vec<Row> {
    let scored = |mut rows: Vec<Row>| {
        // Before scoring, since every later layer's shuffle depends on these rows too.
        let idle = layers.iter().zip(old).zip(&mut rows).filter(|((layer, _), _)| !layer.has_load);
        idle.for_each(|((_, old), row)| row.clone_from(old));
        (imbalance(layers, &rows), moves(layers, old, &rows), rows)
    };
    let Some(budget) = max_moves else {
        let fresh = scored(plan(layers));
        let target = TOLERANCE * fresh.0.max(mean(layers, layers.iter().map(greedy_peak)));
        let even = search::replan(layers, old, None);
        let starts = [Some(old).filter(|old| search::keeps_groups(layers, old)), Some(&even)];
        let repair = |start| scored(around_replicas(layers, old, start, Goal::Imbalance(target)));
        let tried = starts.into_iter().flatten().map(repair).chain([fresh]);
        // A start that is the old placement never ends worse, and meets the target if that does.
        let best =
            tried.min_by(|a, b| a.0.max(target).total_cmp(&b.0.max(target)).then(a.1.cmp(&b.1)));
        return best.expect("there is a fresh plan").2;
    };
    let tried = [0, budget / 4, budget / 2, budget].into_iter().map(|first| {
        let start =
            if first == 0 { old.to_vec() } else { search::replan(layers, old, Some(first)) };
        scored(around_replicas(layers, old, &start, Goal::Moves(budget)))
    });
    let tried = tried.chain([scored(plan(layers))]).filter(|plan| plan.1 <= budget);
    let best = tried.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
    best.expect("the old replicas cost no move").2
}

fn around_replicas(layers: &[Layer], old: &[Row], start: &[Row], goal: Goal) -> Vec<Row> {
    let mut dealer = Dealer::new(layers);
    let options = layers.iter().zip(old).zip(start).map(|((layer, old), row)| {
        let mut options = Options::new(layer, old);
        let descent = Descent::pinned(layer, row.clone(), dealer.deal(layer, row));
        options.explore(descent, &[greedy_peak(layer) * TOLERANCE, layer.floor()]);
        options
    });
    choose(options.collect(), goal)
}

fn moves(layers: &[Layer], old: &[Row], new: &[Row]) -> usize {
    let rows = layers.iter().zip(old).zip(new);
    rows.map(|((layer, old), new)| keep_slots(layer, old, &mut new.clone())).sum()
}
