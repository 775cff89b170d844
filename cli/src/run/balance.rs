//! Placing, recording and rebalancing the experts of a run.

use std::path::PathBuf;

use moeity::balance::Planner;
use moeity::{
    Counts, Forward, Pass, Placement, Recorder, RecorderSpec, Recording, Replicas, Stream, Topology,
};
use moeity_formats::StoredExpert;
use serde::{Deserialize, Serialize};

use super::slots::{self, Slot};
use super::workload::Workload;
use crate::failure::{Failure, Result};
use crate::ranks::Rank;
use crate::text::counted;

/// The steps that a recording holds one by one.
const RECORDED_PASSES: u64 = 1000;

#[derive(Clone, Default, clap::Args)]
pub struct BalanceArgs {
    /// A placement file from `moeity plan`, which says which experts each rank holds; its entry for
    /// --layer is used
    #[arg(long, value_name = "FILE")]
    pub placement: Option<PathBuf>,
    /// Write the expert load of all steps and ranks, for `load`, `plan` and `report`
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Every M steps, plan a new placement from the recorded load and move the experts' weights to
    /// match
    #[arg(long, value_name = "M", value_parser = clap::value_parser!(u64).range(1..))]
    pub rebalance_every: Option<u64>,
    /// The number of expert slots on all ranks together; rebalancing fills spare ones with replicas
    /// [default: one spare slot on each rank]
    #[arg(long, value_name = "N", requires = "rebalance_every", conflicts_with = "placement")]
    slots: Option<usize>,
    /// Whether the default is the fewest slots, which starts from the plain split.
    #[arg(skip)]
    pub has_no_spare: bool,
}

impl BalanceArgs {
    /// The first placement of the run's one layer, unless experts are simply split.
    pub fn placement(&self, workload: &Workload, ranks: usize) -> Result<Option<Placement>> {
        let experts = workload.spec.computed_experts();
        if let Some(path) = &self.placement {
            let all = moeity_formats::read_placement(path, ranks, workload.config.as_ref())?;
            let refuse = |reason: String| Failure::usage(format!("{}: {reason}", path.display()));
            let (layer, layers) = (workload.layer, counted(all.layers(), "layer"));
            let row = all
                .layer(layer)
                .ok_or_else(|| refuse(format!("has no layer {layer}, only {layers}")))?;
            let placement = Placement::new(all.topology(), experts, row.to_vec());
            return placement.map(Some).map_err(|error| refuse(error.to_string()));
        } else if self.rebalance_every.is_none() {
            return Ok(None);
        }
        let slots = self
            .slots
            .unwrap_or((experts.div_ceil(ranks) + usize::from(!self.has_no_spare)) * ranks);
        Ok(Some(Placement::trivial(Topology::new(ranks, slots)?, 1, experts)?))
    }
}

/// What was made of the load since the last replanning.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rebalance {
    pub after_steps: u64,
    pub recorded_imbalance: f64,
    pub planned_imbalance: f64,
    pub moves: usize,
}

/// One rank's recorder and placement.
pub struct Balancer {
    recorder: Recorder,
    replicas: Option<Replicas>,
    pub rebalances: Vec<Rebalance>,
}

impl Balancer {
    pub fn new(
        stream: &Stream,
        spec: RecorderSpec,
        steps: u64,
        placed: Option<(Placement, usize)>,
    ) -> moeity::Result<Self> {
        let mut recorder =
            Recorder::new(stream, &spec.passes(steps.min(RECORDED_PASSES) as usize))?;
        recorder.start()?;
        let replicas =
            placed.map(|(placement, rank)| Replicas::new(stream, &placement, rank)).transpose()?;
        Ok(Self { recorder, replicas, rebalances: Vec::new() })
    }

    pub fn name<'a, 'w>(&'a self, forward: Forward<'a, 'w>) -> Forward<'a, 'w> {
        self.replicas
            .iter()
            .fold(forward.record(self.recorder.layer(0)), |it, all| it.replicas(all, 0))
    }

    /// All ranks do this between the same two steps, and each comes to the same plan.
    pub fn rebalance(
        &mut self,
        rank: &mut Rank<'_>,
        stream: &Stream,
        after_steps: u64,
        experts: &[StoredExpert],
        slots: &mut [Slot],
    ) -> Result<()> {
        let Some(replicas) = &mut self.replicas else { return Ok(()) };
        let done = moeity::rebalance(
            stream,
            &Planner::new(replicas.placement().topology()),
            &mut self.recorder,
            replicas,
            slots::writable(stream, slots)?,
            |ours| rank.all_to_all(stream, ours),
        )?;
        let ours = done.plan.placement.rows().flatten().skip(rank.index * slots.len());
        slots.iter_mut().zip(ours).for_each(|(slot, &id)| slot.describe_as(&experts[id as usize]));
        self.rebalances.push(Rebalance {
            after_steps,
            recorded_imbalance: done.recorded_imbalance,
            planned_imbalance: done.plan.imbalance,
            moves: done.plan.moves,
        });
        Ok(())
    }

    pub fn recorded(&mut self) -> Result<Recorded> {
        let recording = self.recorder.snapshot()?;
        Ok(Recorded {
            totals: tables(recording.totals),
            traffic: recording.traffic,
            overwritten_passes: recording.overwritten_passes,
            passes: recording.passes.into_iter().map(|pass| tables(pass.counts)).collect(),
        })
    }
}

/// The busiest rank's rows over the mean.
pub fn imbalance(rows: &[u64]) -> f64 {
    let (most, all) = (rows.iter().copied().max().unwrap_or(0), rows.iter().sum::<u64>());
    if all == 0 { 1.0 } else { most as f64 * rows.len() as f64 / all as f64 }
}

/// One rank's recording of the one layer, on its way to the report.
#[derive(Serialize, Deserialize)]
pub struct Recorded {
    totals: [Vec<u64>; 3],
    traffic: Vec<u64>,
    overwritten_passes: u64,
    passes: Vec<[Vec<u32>; 3]>,
}

fn tables<T>(counts: Counts<T>) -> [Vec<T>; 3] {
    [counts.logical, counts.physical, counts.by_rank]
}

/// One row of each table, as `layer` of `layers`.
fn counts<T: Copy + Default>(rows: [&[T]; 3], layer: usize, layers: usize) -> Counts<T> {
    let mut counts = Counts::default();
    [counts.logical, counts.physical, counts.by_rank] = rows.map(|row| {
        let mut table = vec![T::default(); layers * row.len()];
        table[layer * row.len()..][..row.len()].copy_from_slice(row);
        table
    });
    counts
}

/// All ranks' load, as a recording of one layer.
pub fn merged<'a>(ranks: impl Iterator<Item = &'a Recorded>) -> Result<Recording> {
    let mut all: Option<Recording> = None;
    for rank in ranks {
        let [experts, slots, ranks] = rank.totals.each_ref().map(Vec::len);
        let mut ours = Recording::new(1, experts, slots, ranks)?;
        ours.totals = counts(rank.totals.each_ref().map(Vec::as_slice), 0, 1);
        (ours.traffic, ours.overwritten_passes) = (rank.traffic.clone(), rank.overwritten_passes);
        for (number, rows) in (rank.overwritten_passes..).zip(&rank.passes) {
            let mut pass = Pass::default();
            (pass.number, pass.counts) = (number, counts(rows.each_ref().map(Vec::as_slice), 0, 1));
            ours.passes.push(pass);
        }
        match &mut all {
            Some(all) => all.merge(&ours)?,
            None => all = Some(ours),
        }
    }
    all.ok_or_else(|| Failure::other("no rank ran"))
}

/// Gives a recording of one layer the numbering of the workload's model.
pub fn numbered(mut recording: Recording, workload: &Workload) -> Result<Recording> {
    fn widen<T: Copy + Default>(one: &mut Counts<T>, workload: &Workload) {
        *one = counts([&one.logical, &one.physical, &one.by_rank], workload.layer, workload.layers);
    }
    // Checks the number of layers before anything is as large.
    recording.layers =
        Recording::new(workload.layers, recording.experts, recording.slots, recording.ranks)?
            .layers;
    widen(&mut recording.totals, workload);
    recording.passes.iter_mut().for_each(|pass| widen(&mut pass.counts, workload));
    Ok(recording)
}
