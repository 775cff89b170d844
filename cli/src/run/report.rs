//! What `moeity run` prints.

use std::fmt;

use moeity::Recording;
use serde::Serialize;

use super::agreement::Agreement;
use super::balance::{Rebalance, imbalance};
use super::outcome::Figures;
use super::stopwatch::STAGES;
use super::workload::Workload;
use crate::backend::Device;
use crate::text::counted;

#[derive(Serialize)]
pub struct Report {
    layer: String,
    device: Device,
    tokens: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
    /// Of the routed experts' gate, up and down matrices.
    formats: Vec<String>,
    precision: String,
    steps: u64,
    rounds: usize,
    capacity: Option<usize>,
    high_water: Option<usize>,
    stages: Vec<StageTime>,
    ranks: Vec<RankLoad>,
    /// Of the last step.
    imbalance: f64,
    slots: usize,
    rebalances: Vec<Rebalanced>,
    output_hash: String,
    agreement: Agreement,
}

#[derive(Serialize)]
struct Rebalanced {
    #[serde(flatten)]
    plan: Rebalance,
    /// Of the step before it.
    output_hash: String,
}

#[derive(Serialize)]
struct StageTime {
    name: &'static str,
    /// A step's mean, on the rank where it is longest.
    mean_us: f64,
}

#[derive(Serialize)]
struct RankLoad {
    tokens: usize,
    experts: usize,
    /// In the last step.
    rows: u64,
    /// For each peer, in a step.
    waited_us: Vec<f64>,
}

impl Report {
    pub fn new(
        workload: &Workload,
        recording: &Recording,
        ranks: Vec<Figures>,
        steps: u64,
        agreement: Agreement,
    ) -> Option<Self> {
        let longest =
            |stage: usize| ranks.iter().filter_map(|rank| rank.stage_us[stage]).reduce(f64::max);
        let stages = STAGES
            .iter()
            .enumerate()
            .filter_map(|(stage, &(_, name))| Some(StageTime { name, mean_us: longest(stage)? }));
        let rows: Vec<u64> =
            recording.passes.last()?.counts.by_rank.iter().map(|&rows| rows.into()).collect();
        let load = |(rank, &rows): (&Figures, _)| RankLoad {
            tokens: rank.tokens,
            experts: rank.experts,
            rows,
            waited_us: rank.waited_us.clone(),
        };
        let hash = |index: usize| {
            let parts = ranks.iter().filter_map(|rank| rank.hashes.get(index).copied());
            format!("{:016x}", parts.fold(0, u64::wrapping_add))
        };
        let first = ranks.first()?;
        let rebalances = first.rebalances.iter().cloned().enumerate();
        Some(Self {
            layer: workload.name.clone(),
            device: first.device.clone(),
            tokens: workload.tokens(),
            hidden: workload.hidden.cols(),
            experts: workload.spec.experts,
            top_k: workload.spec.top_k,
            formats: workload.formats().iter().map(ToString::to_string).collect(),
            precision: workload.precision.to_string(),
            steps,
            rounds: first.rounds,
            capacity: first.capacity,
            high_water: first.high_water,
            stages: stages.collect(),
            ranks: ranks.iter().zip(&rows).map(load).collect(),
            imbalance: imbalance(&rows),
            slots: recording.slots,
            rebalances: rebalances
                .map(|(index, plan)| Rebalanced { plan, output_hash: hash(index) })
                .collect(),
            output_hash: hash(first.rebalances.len()),
            agreement,
        })
    }

    pub fn kept_its_bits(&self) -> bool {
        self.rebalances.iter().all(|before| before.output_hash == self.output_hash)
    }

    fn write_rebalances(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { slots, imbalance, output_hash, .. } = self;
        let shown = |(index, it): &(usize, &Rebalanced)| *index == 0 || it.plan.moves > 0;
        for (_, Rebalanced { plan, output_hash }) in
            self.rebalances.iter().enumerate().filter(shown)
        {
            let Rebalance { after_steps, recorded_imbalance, planned_imbalance, moves } = plan;
            writeln!(
                f,
                "step {after_steps}: imbalance {recorded_imbalance:.3} recorded, output hash {output_hash}"
            )?;
            let slots = counted(slots, "slot");
            writeln!(
                f,
                "replanned to {planned_imbalance:.3} by moving the weights of {moves} of {slots}"
            )?;
        }
        let verdict = match self.rebalances.len() {
            0 => "",
            _ if self.kept_its_bits() => ", the same",
            _ => ", changed by pre-reducing",
        };
        writeln!(
            f,
            "step {}: imbalance {imbalance:.3} recorded, output hash {output_hash}{verdict}",
            self.steps
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, device, tokens, hidden, experts, top_k, rounds, .. } = self;
        let (tokens, experts) = (counted(tokens, "token"), counted(experts, "expert"));
        writeln!(f, "{layer}\n{tokens} of {hidden} to {top_k} of {experts}, on {device}")?;
        let mut formats = self.formats.clone();
        if formats.iter().all(|format| *format == formats[0]) {
            formats.truncate(1);
        }
        writeln!(f, "weights in {}, precision {}\n", formats.join(", "), self.precision)?;
        writeln!(f, "stage     time (us){}", device.caveat())?;
        for StageTime { name, mean_us } in &self.stages {
            writeln!(f, "{name:<9} {mean_us:>9.1}")?;
        }
        writeln!(f, "\nrank  tokens  experts     rows  longest wait (us)")?;
        for (rank, RankLoad { tokens, experts, rows, waited_us }) in self.ranks.iter().enumerate() {
            let waited = waited_us.iter().copied().fold(0.0, f64::max);
            writeln!(f, "{rank:>4} {tokens:>7} {experts:>8} {rows:>8} {waited:>18.1}")?;
        }
        writeln!(f)?;
        self.write_rebalances(f)?;
        if let Some((capacity, high_water)) = self.capacity.zip(self.high_water) {
            let capacity = counted(capacity, "row");
            writeln!(
                f,
                "rounds: {rounds}, at a capacity of {capacity}; the high-water mark is {high_water}"
            )?;
        }
        writeln!(f, "reference: {}", self.agreement)
    }
}
