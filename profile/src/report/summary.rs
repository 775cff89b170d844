//! All ranks side by side: the tables of a report, and what the findings are drawn from.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use moeity_core::Recording;
use serde::Serialize;

use super::digest::{Digest, OTHERS, Operation};
use super::part::{Part, Times};
use super::text::{counted, duration};
use crate::Activity;

const TOP_OPERATIONS: usize = 30;
/// The operations that the chart of stages tells apart.
pub(super) const STAGES: usize = 7;

/// Times are for a step, or totals: see [`Run::steps`].
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct RankSummary {
    pub rank: usize,
    /// Outside communication and waiting.
    pub own_us: Option<f64>,
    pub experts_us: Option<f64>,
    pub communication_us: Option<f64>,
    /// Its rows over the mean rank's.
    pub load: Option<f64>,
    /// Of the first [`STAGES`] operations, and then of all others.
    #[serde(skip)]
    pub stages_us: Vec<f64>,
    /// Only for another profiler's trace, whose kernels' names would make a poor legend.
    #[serde(skip)]
    pub parts_us: Vec<(Part, f64)>,
}

/// Times are of all ranks and steps.
#[derive(Clone, Debug, Serialize)]
pub(super) struct OperationSummary {
    pub name: String,
    pub calls: u64,
    pub total_us: f64,
    pub mean_us: f64,
    pub percent: f64,
    /// Of its longest call.
    pub part: Part,
    pub is_communication: bool,
    pub shape: Option<String>,
    pub bytes_per_second: Option<f64>,
}

/// The mean of one rank's like calls in one layer.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Point {
    pub name: String,
    pub rank: usize,
    pub layer: Option<usize>,
    pub us: f64,
    pub bytes: f64,
    pub flops: f64,
    pub experts_used: f64,
}

pub(super) struct Run<'a> {
    pub ranks: BTreeMap<usize, &'a Digest>,
    /// Only one that has the traces' ranks.
    pub recording: Option<&'a Recording>,
    /// The most steps of a rank, if every rank has some.
    pub steps: Option<u64>,
    /// By layer and rank, from the recording or else from the traces. No layer is without load.
    pub rows: BTreeMap<Option<usize>, BTreeMap<usize, f64>>,
    /// Of all ranks, the longest first.
    pub top: Vec<OperationSummary>,
}

pub(super) fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) = values.into_iter().fold((0.0, 0), |(sum, n), value| (sum + value, n + 1));
    sum / f64::from(count.max(1))
}

pub(super) fn imbalance(rows: impl Iterator<Item = f64> + Clone) -> Option<f64> {
    Some(rows.clone().fold(0.0, f64::max) / mean(rows)).filter(|ratio| ratio.is_finite())
}

impl<'a> Run<'a> {
    pub fn new(
        mut ranks: BTreeMap<usize, &'a Digest>,
        mut recording: Option<&'a Recording>,
        notes: &mut Vec<String>,
    ) -> Self {
        note_limits(&ranks, notes);
        ranks.retain(|_, digest| !digest.operations.0.is_empty());
        let stated = ranks.values().filter_map(|digest| Some(digest.header.as_ref()?.ranks)).max();
        let seen = ranks.last_key_value().map_or(0, |(rank, _)| rank + 1);
        if let Some(theirs) = recording.map(|it| it.ranks)
            && (seen > theirs || stated.is_some_and(|stated| stated != theirs))
        {
            let ours = stated.unwrap_or(0).max(seen);
            let theirs = counted(theirs as u64, "rank");
            notes.push(format!(
                "The recording has {theirs} and the traces {ours}, so they are not joined."
            ));
            recording = None;
        }

        let mut rows = BTreeMap::<_, BTreeMap<_, _>>::new();
        if let Some(recording) = recording {
            for (layer, counts) in recording.totals.by_rank.chunks(recording.ranks).enumerate() {
                rows.insert(Some(layer), counts.iter().map(|&it| it as f64).enumerate().collect());
            }
        } else {
            let most = ranks.values().map(|digest| digest.step_count).max().unwrap_or(0);
            for (&rank, digest) in &ranks {
                let scale = most.max(1) as f64 / digest.step_count.max(1) as f64;
                for (&layer, work) in &digest.layers {
                    rows.entry(layer)
                        .or_default()
                        .extend(work.rows.map(|rows| (rank, rows * scale)));
                }
            }
        }
        rows.retain(|_, by_rank| by_rank.values().any(|&rows| rows > 0.0));
        let counts = ranks.values().map(|digest| digest.step_count);
        let steps = counts.clone().max().filter(|_| counts.min() > Some(0));
        Self { top: top_operations(&ranks), ranks, recording, steps, rows }
    }

    /// What a rank's totals are divided by.
    pub fn divisor(&self, digest: &Digest) -> f64 {
        self.steps.map_or(1.0, |_| digest.step_count as f64)
    }

    /// The words after a time.
    pub fn unit(&self) -> &'static str {
        super::text::unit(self.steps)
    }

    pub fn total_rows(&self, rank: usize) -> Option<f64> {
        self.rows.values().filter_map(|by_rank| by_rank.get(&rank).copied()).reduce(|a, b| a + b)
    }

    /// The busiest rank's rows over the mean rank's, averaged over layers.
    pub fn imbalance(&self) -> Option<f64> {
        let shared = self.rows.values().filter(|by_rank| by_rank.len() > 1);
        let layers = Vec::from_iter(shared.filter_map(|it| imbalance(it.values().copied())));
        (!layers.is_empty()).then(|| mean(layers))
    }

    pub fn device(&self) -> Option<String> {
        let header = self.ranks.values().find_map(|digest| digest.header.as_ref())?;
        Some(format!("{} ({})", header.backend, header.device))
    }

    pub fn rank_summaries(&self) -> Vec<RankSummary> {
        let loaded: BTreeSet<_> = self.rows.values().flat_map(BTreeMap::keys).copied().collect();
        let mean_rows = mean(loaded.iter().filter_map(|&rank| self.total_rows(rank)));
        let summary = |rank: usize| {
            let load = self.total_rows(rank).map(|rows| rows / mean_rows);
            let Some(digest) = self.ranks.get(&rank) else {
                return RankSummary { rank, load, ..RankSummary::default() };
            };
            let (operations, steps) = (&digest.operations, self.divisor(digest));
            let time_of =
                |it: &OperationSummary| operations.0.get(&it.name).map(Operation::total_us);
            let stages = self.top.iter().take(STAGES).map(|it| time_of(it).unwrap_or(0.0) / steps);
            let mut stages_us: Vec<_> = stages.collect();
            let all = operations.total_us(|_| true) / steps;
            stages_us.push((all - stages_us.iter().sum::<f64>()).max(0.0));
            let times = operations.times();
            let parts = Part::shown().filter(|_| digest.header.is_none());
            RankSummary {
                rank,
                parts_us: parts.map(|part| (part, times.shown(part) / steps)).collect(),
                own_us: Some(operations.total_us(|it| !it.is_communication()) / steps),
                experts_us: Some(operations.total_us(|it| it == Activity::Experts) / steps),
                communication_us: Some(operations.total_us(Activity::is_communication) / steps),
                load,
                stages_us,
            }
        };
        let all: BTreeSet<_> = loaded.iter().chain(self.ranks.keys()).copied().collect();
        all.into_iter().map(summary).collect()
    }

    pub fn roofline(&self) -> Vec<Point> {
        let mut points = Vec::new();
        for (&rank, digest) in &self.ranks {
            points.extend(digest.efforts.iter().map(|((name, layer, _), sum)| Point {
                name: name.clone(),
                rank,
                layer: *layer,
                us: sum.us / sum.calls,
                bytes: sum.bytes / sum.calls,
                flops: sum.flops / sum.calls,
                experts_used: sum.used / sum.calls,
            }));
        }
        points
    }
}

/// The `count` names with the most `time` on all ranks together, and that time.
pub(super) fn largest<'a>(
    ranks: &BTreeMap<usize, &'a Digest>,
    count: usize,
    time: impl Fn(&Operation) -> f64,
) -> Vec<(&'a str, f64)> {
    let mut sums = HashMap::<&str, f64>::new();
    for (name, operation) in ranks.values().flat_map(|digest| &digest.operations.0) {
        *sums.entry(name).or_default() += time(operation);
    }
    let mut sorted = Vec::from_iter(sums);
    sorted.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(b.0)));
    sorted.truncate(count);
    sorted
}

fn top_operations(ranks: &BTreeMap<usize, &Digest>) -> Vec<OperationSummary> {
    let all: Times = ranks.values().map(|digest| digest.operations.times()).sum();
    let total_us = all.total().max(f64::MIN_POSITIVE);
    let sum = |(name, _): (&str, f64)| {
        let mut sum = Operation::default();
        ranks.values().filter_map(|it| it.operations.0.get(name)).for_each(|it| sum.absorb(it));
        (name.to_owned(), sum)
    };
    let summary = |(name, it): (String, Operation)| OperationSummary {
        name,
        calls: it.calls,
        total_us: it.total_us(),
        mean_us: it.total_us() / it.calls.max(1) as f64,
        percent: 100.0 * it.total_us() / total_us,
        part: it.part,
        is_communication: it.part.activity().is_communication(),
        bytes_per_second: Some(it.bytes / it.total_us() * 1e6).filter(|rate| rate.is_normal()),
        shape: it.shape,
    };
    largest(ranks, TOP_OPERATIONS, Operation::total_us).into_iter().map(sum).map(summary).collect()
}

fn note_limits(ranks: &BTreeMap<usize, &Digest>, notes: &mut Vec<String>) {
    let headers = || ranks.values().filter_map(|digest| digest.header.as_ref());
    let mut note = |applies: bool, text: &str| notes.extend(applies.then(|| text.to_owned()));
    note(
        headers().any(|header| header.backend.starts_with("sim")),
        "These are the simulator's times, which say nothing about a GPU.",
    );
    let stated = headers().map(|header| header.ranks).max().unwrap_or(0);
    let traced = ranks.values().filter(|digest| !digest.operations.0.is_empty()).count();
    let (all, have) = (counted(stated as u64, "rank"), if traced == 1 { "has" } else { "have" });
    note(traced < stated, &format!("Only {traced} of {all} {have} recorded steps."));
    let lost = headers().fold(0_u64, |lost, header| lost.saturating_add(header.lost));
    note(
        lost > 0,
        &format!("{} found no room; raise the profiler's capacity.", counted(lost, "span")),
    );
    let missing: BTreeSet<_> = headers().flat_map(|header| &header.missing).cloned().collect();
    note(
        !missing.is_empty(),
        &format!("Asked for but missing: {}.", Vec::from_iter(missing).join(", ")),
    );
    let tick = headers().map(|header| header.resolution_ns).max().unwrap_or(0) as f64 / 1e3;
    note(tick > 0.1, &format!("The device's clock moves in steps of {}.", duration(tick)));
    note(
        ranks.values().any(|digest| digest.is_host_only),
        "The traces have no kernels, so the times are those of the host's operators.",
    );
    let job = ranks.values().filter_map(|digest| digest.job_ranks).max().unwrap_or(0);
    note(
        traced < job,
        &format!("The traces are of {traced} of the job's {}.", counted(job as u64, "rank")),
    );
    let stepped = || ranks.values().filter(|it| it.step_count > 0 && it.overlap.is_some());
    let all: f64 = stepped().map(|digest| digest.operations.total_us(|_| true)).sum();
    let outside = 100.0 * (1.0 - stepped().map(|digest| digest.annotated_us).sum::<f64>() / all);
    note(outside >= 5.0, &format!("{outside:.0}% of the kernels' time is in no annotated step."));
    note(
        ranks.values().any(|digest| digest.operations.0.contains_key(OTHERS)),
        &format!("There are too many different operations; the later ones are {OTHERS}."),
    );
}
