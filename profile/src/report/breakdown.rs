//! Where the time goes: by part of the MoE layer, in all and in a step of each phase.

use moeity_core::PassKind;
use serde::Serialize;

use super::digest::{Digest, Overlap, StepWork};
use super::part::{Part, Times};
use super::summary::{Run, largest};
use crate::window::phase_name;

const LISTED_UNPLACED: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub(super) struct Breakdown {
    /// Of all ranks and steps.
    #[serde(flatten)]
    pub whole: Division,
    pub phases: Vec<Phase>,
    /// What no rule placed, which is within the rest.
    pub unplaced_us: f64,
    pub unplaced: Vec<Unplaced>,
    /// The mean rank's mean step, if every rank has steps.
    #[serde(skip)]
    pub step: Option<Division>,
    #[serde(skip)]
    pub mean_rank: Division,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Division {
    pub total_us: f64,
    pub parts: Vec<Share>,
    /// `None` for our own spans, which are on one stream.
    pub all_to_all: Option<Overlap>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct Share {
    pub part: Part,
    pub us: f64,
    pub percent: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Phase {
    pub phase: &'static str,
    /// The most that a rank has.
    pub steps: usize,
    /// The mean step.
    #[serde(flatten)]
    pub step: Division,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Unplaced {
    pub name: String,
    pub us: f64,
    pub percent: f64,
}

pub(super) fn percent(us: f64, total_us: f64) -> f64 {
    100.0 * us / total_us.max(f64::MIN_POSITIVE)
}

impl Division {
    fn mean(all: impl Iterator<Item = (Times, Option<Overlap>)> + Clone, count: f64) -> Self {
        let times: Times = all.clone().map(|(times, _)| times).sum();
        let share = |part| {
            let us = times.shown(part);
            Share { part, us: us / count, percent: percent(us, times.total()) }
        };
        let overlap = all.map(|(_, overlap)| overlap).sum::<Option<Overlap>>();
        let all_to_all = overlap.filter(|_| times[Part::AllToAll] > 0.0).map(|sum| Overlap {
            hidden_us: sum.hidden_us / count,
            exposed_us: sum.exposed_us / count,
        });
        let parts = Part::shown().map(share).collect();
        Self { total_us: times.total() / count, parts, all_to_all }
    }
}

impl Breakdown {
    /// `None` without a trace.
    pub fn of(run: &Run<'_>) -> Option<Self> {
        let ranks = Some(run.ranks.values().copied()).filter(|ranks| ranks.len() > 0)?;
        let totals = Vec::from_iter(ranks.clone().map(|it| (it.operations.times(), it.overlap)));
        let mean = |count: f64| Division::mean(totals.iter().copied(), count);
        let whole = mean(1.0);
        let unplaced = largest(&run.ranks, LISTED_UNPLACED, |it| it.us[Part::Unplaced]);
        let unplaced = unplaced.into_iter().filter(|&(_, us)| us > 0.0).map(|(name, us)| {
            Unplaced { name: name.to_owned(), us, percent: percent(us, whole.total_us) }
        });
        let phases = [PassKind::Prefill, PassKind::Decode].map(|kind| phase(ranks.clone(), kind));
        Some(Self {
            phases: phases.into_iter().flatten().collect(),
            unplaced_us: totals.iter().map(|(times, _)| times[Part::Unplaced]).sum(),
            unplaced: unplaced.collect(),
            step: run.steps.map(|_| mean(ranks.clone().map(|it| it.step_count as f64).sum())),
            mean_rank: mean(ranks.len() as f64),
            whole,
        })
    }
}

fn phase<'a>(ranks: impl Iterator<Item = &'a Digest>, kind: PassKind) -> Option<Phase> {
    let of_rank = |digest: &'a Digest| {
        let all = digest.steps.values().chain(&digest.annotated_steps);
        all.filter(|step| step.kind == kind).collect()
    };
    let by_rank: Vec<Vec<&StepWork>> = ranks.map(of_rank).collect();
    let steps = by_rank.iter().map(Vec::len).max().filter(|&steps| steps > 0)?;
    let all = by_rank.iter().flatten().map(|step| (step.parts, step.overlap));
    let step = Division::mean(all.clone(), all.count() as f64);
    Some(Phase { phase: phase_name(kind)?, steps, step })
}
