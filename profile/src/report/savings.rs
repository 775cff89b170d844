//! What a planned placement would save.
//!
//! A layer ends when its busiest rank does. So the saving is the rows that this rank would lose,
//! times what a row was measured to cost.

use moeity_balance::{Load, Planner};
use moeity_core::{Recording, Topology};

use super::digest::Digest;
use super::summary::{Run, imbalance, mean};
use super::{Cause, Finding, Saving};
use crate::Activity;

/// A plan must lower the imbalance by this much to be worth a line.
const LEAST_GAIN: f64 = 0.05;

/// One layer's busiest rank over the mean, now and with a plan.
struct Change {
    layer: usize,
    rows: f64,
    before: f64,
    after: f64,
}

/// With the slots that there are, and with one more on each rank.
pub(super) fn estimate(run: &Run<'_>, findings: &[Finding]) -> Vec<Saving> {
    let Some(recording) = run.recording.filter(|it| it.ranks > 1) else { return Vec::new() };
    let slots = recording.slots.max(recording.experts).next_multiple_of(recording.ranks);
    let mut savings = Vec::<Saving>::new();
    for slots in [slots, slots + recording.ranks] {
        let Some(changes) = changes(run, recording, slots) else { continue };
        let imbalance_now = mean(changes.iter().map(|change| change.before));
        let imbalance = mean(changes.iter().map(|change| change.after));
        if imbalance + LEAST_GAIN <= savings.last().map_or(imbalance_now, |last| last.imbalance) {
            let saved_us = saved_us(run, &changes, findings);
            savings.push(Saving { slots, imbalance_now, imbalance, saved_us });
        }
    }
    savings
}

/// `None` if there can be no such placement.
fn changes(run: &Run<'_>, recording: &Recording, slots: usize) -> Option<Vec<Change>> {
    let (topology, load) = (Topology::new(recording.ranks, slots).ok()?, Load::of(recording).ok()?);
    let plan = Planner::new(topology).plan(&load).ok()?;
    let change = |(layer, (row, load)): (usize, (&[u32], &[f64]))| {
        let now = run.rows.get(&Some(layer))?;
        let mut replicas = vec![0.0; load.len()];
        row.iter().for_each(|&expert| replicas[expert as usize] += 1.0);
        let share = |&expert: &u32| load[expert as usize] / replicas[expert as usize];
        let planned =
            row.chunks(topology.slots_per_rank()).map(|rank| rank.iter().map(share).sum());
        let (before, after) = (imbalance(now.values().copied())?, imbalance(planned)?);
        Some(Change { layer, rows: now.values().sum(), before, after })
    };
    Some(plan.placement.rows().zip(load.rows()).enumerate().filter_map(change).collect())
}

fn saved_us(run: &Run<'_>, changes: &[Change], findings: &[Finding]) -> Option<f64> {
    let is_slow = |rank| findings.iter().any(|it| it.rank == rank && it.cause == Cause::SlowDevice);
    // The experts' time for a mean rank's worth of rows.
    let cost = |time: &dyn Fn(&Digest) -> Option<f64>, rows: &dyn Fn(usize) -> Option<f64>| {
        let fair = mean((0..run.recording?.ranks).filter_map(rows));
        let point = |(&rank, digest): (&usize, &&Digest)| {
            Some((rows(rank)? / fair, time(digest)? / run.divisor(digest)))
        };
        let healthy = run.ranks.iter().filter(|&(&rank, _)| !is_slow(rank));
        slope(&healthy.filter_map(point).collect::<Vec<_>>())
    };
    let in_layer = |change: &Change| {
        let (layer, gain) = (Some(change.layer), change.before - change.after);
        let time = |digest: &Digest| Some(digest.layers.get(&layer)?.us);
        Some(cost(&time, &|rank| run.rows[&layer].get(&rank).copied())? * gain)
    };
    let by_layer = changes.iter().filter_map(in_layer).reduce(|a, b| a + b);
    // Without layers in the traces, each layer has the time of its share of the rows.
    let pooled = || {
        let time = |digest: &Digest| Some(digest.operations.total_us(|it| it == Activity::Experts));
        let gain: f64 = changes.iter().map(|it| it.rows * (it.before - it.after)).sum();
        let rows: f64 = changes.iter().map(|change| change.rows).sum();
        Some(cost(&time, &|rank| run.total_rows(rank))? * gain / rows)
    };
    by_layer.or_else(pooled).map(|us| us.max(0.0))
}

/// Of time over load, by least squares: between nothing and all of the time. Loads that hardly
/// differ show no slope, and time is then taken to be all load.
fn slope(points: &[(f64, f64)]) -> Option<f64> {
    const LEAST_VARIANCE: f64 = 0.05 * 0.05;
    let (x, y) = (mean(points.iter().map(|it| it.0)), mean(points.iter().map(|it| it.1)));
    let proportional = Some(y / x).filter(|slope| slope.is_finite() && *slope > 0.0)?;
    let variance = mean(points.iter().map(|it| (it.0 - x).powi(2)));
    let fitted = mean(points.iter().map(|it| (it.0 - x) * (it.1 - y))) / variance;
    Some(if variance < LEAST_VARIANCE { proportional } else { fitted.clamp(0.0, proportional) })
}
