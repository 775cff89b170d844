//! Rebalancing a running engine. `docs/rebalancing.md` is the manual.

mod moves;
mod peers;
mod weights;

use moeity_balance::{Load, Plan, Planner};
use moeity_core::{Counts, Error, Placement, Recorder, Replicas, Result, Stream};
use peers::Peers;
pub use weights::SlotWeights;

/// What a [`rebalance`] has found and done. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rebalanced {
    /// How uneven the load was since the last rebalance: the busiest rank's rows divided by the
    /// mean of all ranks, averaged over the layers that have load. It is 1 if none has.
    pub recorded_imbalance: f64,
    /// The placement now in force, its imbalance for that load, and the moves that led to it.
    pub plan: Plan,
}

/// Gathers the load since the last rebalance, replans within the `planner`'s budget, moves the
/// experts' `weights` between the ranks, and updates `replicas`. All ranks call it between the
/// same two steps. It waits and allocates.
///
/// `all_to_all` is how the ranks talk. It gets a message for each rank, this one included, and
/// returns the message from each rank, as [`Communicator::all_to_all`](crate::Communicator::all_to_all) does.
///
/// An argument that is wrong on one rank, or differs between ranks, is an error on all of them
/// before any weight is written. If `all_to_all` fails, each layer has either its old weights and
/// table or its new ones.
pub fn rebalance<E: From<Error>>(
    stream: &Stream,
    planner: &Planner,
    recorder: &mut Recorder,
    replicas: &mut Replicas,
    mut weights: SlotWeights<'_>,
    mut all_to_all: impl FnMut(Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>, E>,
) -> Result<Rebalanced, E> {
    let (present, rank) = (replicas.placement().clone(), replicas.rank());
    let (layers, experts, ranks) =
        (present.layers(), present.experts(), present.topology().ranks());
    let mut peers = Peers { rank, ranks, all_to_all: &mut all_to_all };

    let ours = weights.check(stream, present.topology(), layers);
    let ours = ours.and_then(|()| totals(stream, recorder, &present));
    let totals = peers.agree("placement hash", ours, |_| hash(&present))?;
    peers.agree("hash of the weights' shapes", Ok(()), |()| {
        peers::hash(weights.outline(present.topology()))
    })?;
    let recent = peers.sum(&since(&totals, recorder.used_totals()))?;
    let (logical, by_rank) = recent.split_at(layers * experts);

    let plan = Load::from_counts(layers, experts, logical)
        .and_then(|load| planner.replan(&load, &present))
        .and_then(|plan| check_plan(&present, &plan.placement, &weights).map(|()| plan));
    let plan = peers.agree("plan hash", plan, |plan| hash(&plan.placement))?;
    moves::perform(stream, &plan.placement, replicas, &mut weights, &mut peers)?;
    *recorder.used_totals() = totals;
    Ok(Rebalanced { recorded_imbalance: imbalance(by_rank, ranks), plan })
}

/// Waits for the steps so far, and returns what this rank has counted.
fn totals(stream: &Stream, recorder: &mut Recorder, placement: &Placement) -> Result<Counts<u64>> {
    if stream.is_capturing()? {
        return Err(Error::invalid("stream", "is capturing a graph, but a rebalance waits"));
    }
    stream.synchronize()?;
    let (recording, topology) = (recorder.snapshot_latest(0)?, placement.topology());
    let found = [recording.layers, recording.experts, recording.slots, recording.ranks];
    let expected = [placement.layers(), placement.experts(), topology.slots(), topology.ranks()];
    if found != expected {
        let reason = format!(
            "has [layers, experts, slots, ranks] = {found:?}, but the replicas have {expected:?}"
        );
        return Err(Error::invalid("recorder", reason));
    }
    Ok(recording.totals)
}

/// The rows by expert, and then by rank, that `now` has more than `before`, which may be empty.
fn since(now: &Counts<u64>, before: &Counts<u64>) -> Vec<u64> {
    let before = before.logical.iter().chain(&before.by_rank).chain(std::iter::repeat(&0));
    let now = now.logical.iter().chain(&now.by_rank);
    now.zip(before).map(|(now, &before)| now.saturating_sub(before)).collect()
}

fn check_plan(old: &Placement, new: &Placement, weights: &SlotWeights<'_>) -> Result<()> {
    let [planned, present] = [new, old].map(|it| it.topology().nodes());
    if planned != present {
        let reason = format!("has {planned} nodes, but the replicas have {present}");
        return Err(Error::invalid("planner", reason));
    }
    let is_missing = |&layer: &usize| old.layer(layer) != new.layer(layer) && !weights.has(layer);
    match (0..old.layers()).find(is_missing) {
        Some(layer) => {
            Err(Error::invalid("weights", format!("has none for layer {layer}, which has load")))
        }
        None => Ok(()),
    }
}

fn hash(placement: &Placement) -> u64 {
    let sizes = [placement.layers(), placement.experts(), placement.topology().nodes()];
    peers::hash(sizes.into_iter().chain(placement.rows().flatten().map(|&id| id as usize)))
}

fn imbalance(by_rank: &[u64], ranks: usize) -> f64 {
    let of_layer = |rows: &[u64]| {
        let (most, all) = (*rows.iter().max()?, rows.iter().map(|&it| it as f64).sum::<f64>());
        (most > 0).then(|| most as f64 * ranks as f64 / all)
    };
    let layers: Vec<_> = by_rank.chunks(ranks).filter_map(of_layer).collect();
    if layers.is_empty() { 1.0 } else { layers.iter().sum::<f64>() / layers.len() as f64 }
}
