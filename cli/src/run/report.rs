//! What `moeity run` prints.

use std::fmt;

use serde::Serialize;

use super::Answer;
use super::agreement::Agreement;
use super::rank::{Figures, STAGES};
use super::workload::Workload;
use crate::backend::Device;

#[derive(Serialize)]
pub struct Report {
    layer: String,
    device: Device,
    tokens: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
    steps: u64,
    rounds: usize,
    capacity: Option<usize>,
    high_water: Option<usize>,
    stages: Vec<StageTime>,
    ranks: Vec<RankLoad>,
    agreement: Agreement,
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
    rows: usize,
    /// For each peer, in a step.
    waited_us: Vec<f64>,
}

impl Report {
    pub fn new(
        workload: &Workload,
        answer: &Answer,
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
        let mut counts = vec![0; workload.spec.experts];
        for id in answer.ids.integers()? {
            counts.get_mut(id as usize).into_iter().for_each(|count| *count += 1);
        }
        let load = |rank: &Figures| RankLoad {
            tokens: rank.tokens,
            experts: rank.experts.len(),
            rows: counts[rank.experts.clone()].iter().sum(),
            waited_us: rank.waited_us.clone(),
        };
        let first = ranks.first()?;
        Some(Self {
            layer: workload.name.clone(),
            device: first.device.clone(),
            tokens: workload.tokens(),
            hidden: workload.hidden.cols(),
            experts: workload.spec.experts,
            top_k: workload.spec.top_k,
            steps,
            rounds: first.rounds,
            capacity: first.capacity,
            high_water: first.high_water,
            stages: stages.collect(),
            ranks: ranks.iter().map(load).collect(),
            agreement,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layer, device, tokens, hidden, experts, top_k, rounds, .. } = self;
        writeln!(
            f,
            "{layer}\n{tokens} tokens of {hidden} to {top_k} of {experts} experts, on {device}\n"
        )?;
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
        if let Some((capacity, high_water)) = self.capacity.zip(self.high_water) {
            writeln!(
                f,
                "rounds: {rounds}, at a capacity of {capacity} rows; the high-water mark is {high_water}"
            )?;
        }
        writeln!(f, "reference: {}", self.agreement)
    }
}
