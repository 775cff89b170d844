//! Ranks that get too many rows, and the experts that draw them.

use std::collections::BTreeMap;

use moeity_core::Recording;
use moeity_core::ops::Split;

use super::digest::Digest;
use super::summary::{Run, mean};
use super::text::{duration, list};
use super::{Cause, Finding, HotExpert};
use crate::Activity;

/// A layer's busiest rank is hot from this many times the mean rank's rows.
const HOT_RANK: f64 = 1.15;
/// It must also be this many standard deviations above what chance would give it.
const BEYOND_CHANCE: f64 = 4.5;
/// An expert is hot from this many times the mean expert's rows.
const HOT_EXPERT: f64 = 1.5;
const NAMED_EXPERTS: usize = 4;
const NAMED_RANKS: usize = 4;
/// A rank is not named with less than this share of the worst rank's extra rows.
const MINOR: f64 = 0.1;

/// The layers in which one rank is the busiest.
#[derive(Default)]
struct Burden {
    layers: Vec<Option<usize>>,
    rows: f64,
    fair_rows: f64,
}

impl Burden {
    fn extra_rows(&self) -> f64 {
        self.rows - self.fair_rows
    }
}

pub(super) fn findings(run: &Run<'_>, notes: &mut Vec<String>) -> Vec<Finding> {
    let mut burdens = BTreeMap::<usize, Burden>::new();
    for (&layer, by_rank) in &run.rows {
        let fair = mean(by_rank.values().copied());
        let busiest = by_rank.iter().rev().max_by(|a, b| a.1.total_cmp(b.1));
        let deviation = (fair * (1.0 - 1.0 / by_rank.len() as f64)).sqrt();
        let least = (HOT_RANK * fair).max(fair + BEYOND_CHANCE * deviation);
        if let Some((&rank, &rows)) = busiest.filter(|&(_, &rows)| rows >= least) {
            let burden = burdens.entry(rank).or_default();
            burden.layers.push(layer);
            burden.rows += rows;
            burden.fair_rows += fair;
        }
    }
    let mut burdens: Vec<_> = burdens.into_iter().collect();
    burdens.sort_by(|(_, a), (_, b)| b.extra_rows().total_cmp(&a.extra_rows()));
    let (all, worst) = (burdens.len(), burdens.first().map_or(0.0, |(_, it)| it.extra_rows()));
    burdens.retain(|(_, burden)| burden.extra_rows() >= MINOR * worst);
    burdens.truncate(NAMED_RANKS);
    if burdens.len() < all {
        notes.push(format!("Of {all} ranks with hot experts in some layer, the worst are named."));
    }
    burdens.iter().map(|(rank, burden)| finding(run, *rank, burden)).collect()
}

fn finding(run: &Run<'_>, rank: usize, burden: &Burden) -> Finding {
    let in_layer = |&layer: &usize| Some(on_rank(run.recording?, layer, rank));
    let experts = burden.layers.iter().flatten().filter_map(in_layer).flatten().collect();
    let experts = hottest_first(experts, NAMED_EXPERTS);
    let excess_us = excess_us(run, rank, burden);

    let place = match burden.layers[..] {
        [None] => String::new(),
        [Some(layer)] => format!(" in layer {layer}"),
        _ => format!(" in {} layers", burden.layers.len()),
    };
    let cost = |us: f64| match us > 0.0 {
        true => format!(", which takes {} more{}", duration(us), run.unit()),
        false => ", which takes no more time".into(),
    };
    let name = |it: &HotExpert| match burden.layers.len() {
        1 => format!("expert {} ({:.1}×)", it.expert, it.load),
        _ => format!("expert {} of layer {} ({:.1}×)", it.expert, it.layer, it.load),
    };
    let culprits = match (&experts[..], run.recording) {
        ([], None) => "A recording would name them".to_owned(),
        ([], _) => "No one expert stands out".to_owned(),
        _ => format!("Most above the mean expert: {}", list(experts.iter().map(name))),
    };
    let (share, cost) = (burden.rows / burden.fair_rows, excess_us.map(cost).unwrap_or_default());
    let message = format!(
        "Rank {rank} has hot experts: it gets {share:.2}× the mean rank's rows{place}{cost}. \
         {culprits}."
    );
    Finding { rank, cause: Cause::HotExperts, phase: None, excess_us, experts, message }
}

/// How much longer than the mean rank's the experts of `rank` take in the burden's layers.
fn excess_us(run: &Run<'_>, rank: usize, burden: &Burden) -> Option<f64> {
    let (layers, digest) = (&burden.layers, run.ranks.get(&rank).filter(|_| run.ranks.len() > 1)?);
    // A trace without layers has only a total, in which other ranks' hot layers hide this one's.
    if digest.layers.is_empty() && layers.len() < run.rows.len() {
        let us = digest.operations.total_us(|it| it == Activity::Experts) / run.divisor(digest);
        return Some(us * burden.extra_rows() / run.total_rows(rank)?).filter(|&us| us > 0.0);
    }
    let time_of = |digest: &Digest| {
        let known = layers.iter().filter_map(|layer| digest.layers.get(layer)).map(|work| work.us);
        let all = || digest.operations.total_us(|it| it == Activity::Experts);
        known.reduce(|a, b| a + b).unwrap_or_else(all) / run.divisor(digest)
    };
    let own = time_of(digest);
    (own > 0.0).then(|| (own - mean(run.ranks.values().map(|it| time_of(it)))).max(0.0))
}

fn loads(recording: &Recording, layer: usize) -> impl Iterator<Item = HotExpert> {
    let counts = &recording.totals.logical[layer * recording.experts..][..recording.experts];
    let fair = mean(counts.iter().map(|&count| count as f64)).max(f64::MIN_POSITIVE);
    let load = move |(expert, &count)| HotExpert { layer, expert, load: count as f64 / fair };
    counts.iter().enumerate().map(load)
}

/// The hot experts that `rank` computes, or else its warm ones.
///
/// A recording has no placement. But an expert with one slot has that slot's count, so it is on a
/// rank with such a slot. One that no slot matches has replicas, and may be anywhere.
fn on_rank(recording: &Recording, layer: usize, rank: usize) -> Vec<HotExpert> {
    let Recording { experts, slots, ranks, ref totals, .. } = *recording;
    let logical = &totals.logical[layer * experts..][..experts];
    let physical = &totals.physical[layer * slots..][..slots];
    let (own, is_unplaced) = (Split::new(slots, ranks).of(rank), logical == physical);
    let is_here = |it: &HotExpert| match logical[it.expert] {
        _ if is_unplaced => own.contains(&it.expert),
        count => physical[own.clone()].contains(&count) || !physical.contains(&count),
    };
    let warm: Vec<_> =
        loads(recording, layer).filter(|it| it.load >= HOT_RANK).filter(is_here).collect();
    let has_hot = warm.iter().any(|it| it.load >= HOT_EXPERT);
    warm.into_iter().filter(|it| !has_hot || it.load >= HOT_EXPERT).collect()
}

/// The hottest experts of all layers, wherever they are.
pub(super) fn hottest(recording: &Recording) -> Vec<HotExpert> {
    let all = (0..recording.layers).flat_map(|layer| loads(recording, layer));
    hottest_first(all.filter(|it| it.load >= HOT_EXPERT).collect(), 2 * NAMED_EXPERTS)
}

fn hottest_first(mut experts: Vec<HotExpert>, most: usize) -> Vec<HotExpert> {
    experts.sort_by(|a, b| b.load.total_cmp(&a.load));
    experts.truncate(most);
    experts
}
