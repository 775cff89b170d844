//! From traces and expert load to findings.

mod baseline;
mod breakdown;
mod digest;
mod foreign;
mod hot;
mod intake;
mod late;
mod lockstep;
mod memo;
mod page;
mod part;
mod roster;
mod rules;
mod savings;
mod summary;
mod tables;
mod text;

use std::path::Path;

use moeity_core::limits::MAX_RANKS;
use moeity_core::sizes::at_most;
use moeity_core::{Error, Recording};
use serde::Serialize;

use crate::{FileError, Trace};

/// Gathers traces and recordings for a [`Report`]. It keeps totals, not events.
#[derive(Clone, Debug, Default)]
pub struct Analysis {
    roster: roster::Roster,
    rules: rules::Rules,
    recording: Option<Recording>,
    peaks: page::Peaks,
}

/// What an [`Analysis`] found. It displays as text for a terminal, and serialises as
/// `moeity report --json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    breakdown: Option<breakdown::Breakdown>,
    baseline: Option<baseline::Baseline>,
    /// The rank with the most time outside communication and waiting, if there is a trace.
    pub slowest_rank: Option<usize>,
    /// What holds the ranks up, the costliest first. A balanced run has none.
    pub findings: Vec<Finding>,
    /// What better placements would give, if there is a recording of several ranks.
    pub savings: Vec<Saving>,
    /// What limits the report.
    pub notes: Vec<String>,
    /// Times are for one of this many steps. With none, they are totals.
    steps: Option<u64>,
    device: Option<String>,
    ranks: Vec<summary::RankSummary>,
    operations: Vec<summary::OperationSummary>,
    roofline: Vec<summary::Point>,
    hottest_experts: Vec<HotExpert>,
    #[serde(skip)]
    imbalance: Option<f64>,
    #[serde(skip)]
    recording: Option<Recording>,
    #[serde(skip)]
    peaks: page::Peaks,
}

/// A rank that the others wait for.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// The rank.
    pub rank: usize,
    /// Why it is late.
    pub cause: Cause,
    /// `prefill` or `decode`, if it was judged in those steps alone.
    phase: Option<&'static str>,
    /// Its extra time in a step, if there are traces. It is the total if they have no steps.
    pub excess_us: Option<f64>,
    /// The hottest of its experts, if that is the cause and a recording names them.
    pub experts: Vec<HotExpert>,
    /// All that in words.
    pub message: String,
}

/// Why a rank is late.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// Its experts get more rows than the others'.
    HotExperts,
    /// Its experts take longer than their load explains.
    SlowDevice,
    /// Its work outside the routed experts takes longer.
    OtherWork,
    /// There are no expert counts to tell hot experts from a slow device.
    Unknown,
}

/// An expert with more than its share of a layer's rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HotExpert {
    /// The layer.
    pub layer: usize,
    /// The id that the router chose.
    pub expert: usize,
    /// Its rows over those of the layer's mean expert.
    pub load: f64,
}

/// What a planned placement would change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Saving {
    /// Its slots on all ranks together.
    pub slots: usize,
    /// The busiest rank's rows over the mean now, averaged over layers.
    pub imbalance_now: f64,
    /// The same with the placement.
    pub imbalance: f64,
    /// The estimated time saved, in the unit of [`Finding::excess_us`].
    pub saved_us: Option<f64>,
}

impl Report {
    /// Shows `baseline`, the report of another run, beside this one.
    pub fn set_baseline(&mut self, baseline: Self) {
        let mut notes = Vec::new();
        self.baseline = Some(baseline::Baseline::new(baseline, self, &mut notes));
        self.notes.append(&mut notes);
    }
}

impl Analysis {
    /// An analysis of nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file of rules that place kernels in the breakdown. They come before the rules so far,
    /// and hold for the traces that are added after them.
    pub fn add_rules(&mut self, path: impl AsRef<Path>) -> Result<(), FileError> {
        self.rules.add_file(path.as_ref())
    }

    /// Adds a rank's steps, which must be other steps than it has of that rank.
    pub fn add_trace(&mut self, trace: &Trace) -> moeity_core::Result<()> {
        at_most("the rank", trace.rank, MAX_RANKS - 1)?;
        let found = vec![intake::of_trace(trace, &self.rules)];
        self.roster.add(found).map_err(|reason| Error::invalid("trace", reason))
    }

    /// Adds our own or PyTorch's Chrome JSON, an RPD file or rocprofv3's output, gzipped or not.
    pub fn add_file(&mut self, path: impl AsRef<Path>) -> Result<(), FileError> {
        let path = path.as_ref();
        let found = intake::of_file(path, &self.rules)?;
        self.roster.add(found).map_err(|reason| FileError::leftover(path, &reason))
    }

    /// Adds expert load. Several recordings are [merged](Recording::merge).
    pub fn add_recording(&mut self, recording: &Recording) -> moeity_core::Result<()> {
        recording.validate()?;
        let Recording { layers, experts, slots, ranks, .. } = *recording;
        let mut totals = Recording::new(layers, experts, slots, ranks)?;
        (totals.totals, totals.traffic) = (recording.totals.clone(), recording.traffic.clone());
        match &mut self.recording {
            Some(ours) => ours.merge(&totals)?,
            None => self.recording = Some(totals),
        }
        Ok(())
    }

    /// The device's memory bandwidth, for the roofline. Without it, the roof is the best seen.
    pub fn set_peak_bandwidth(&mut self, bytes_per_second: f64) {
        self.peaks.bandwidth = Some(bytes_per_second).filter(|it| (1.0..=1e30).contains(it));
    }

    /// The device's floating-point operations a second, likewise.
    pub fn set_peak_flops(&mut self, flops: f64) {
        self.peaks.flops = Some(flops).filter(|it| (1.0..=1e30).contains(it));
    }

    /// One more than the highest rank of the traces so far.
    pub fn ranks(&self) -> usize {
        self.roster.ranks(&mut Vec::new()).last_key_value().map_or(0, |(rank, _)| rank + 1)
    }

    /// For the command: how many ranks share each layer's experts, as far as the traces tell.
    #[doc(hidden)]
    pub fn expert_ranks(&self) -> usize {
        self.roster.expert_ranks()
    }

    /// Analyses all that has been added.
    pub fn report(&self) -> Report {
        let mut notes = Vec::new();
        let digests = self.roster.ranks(&mut notes);
        let run = summary::Run::new(digests, self.recording.as_ref(), &mut notes);
        let mut findings = hot::findings(&run, &mut notes);
        findings.extend(late::findings(&run, &findings, &mut notes));
        findings.sort_by(|a, b| b.excess_us.unwrap_or(0.0).total_cmp(&a.excess_us.unwrap_or(0.0)));
        let ranks = run.rank_summaries();
        let own_times = ranks.iter().rev().filter_map(|it| Some((it.own_us?, it.rank)));
        Report {
            breakdown: breakdown::Breakdown::of(&run),
            baseline: None,
            imbalance: run.imbalance(),
            slowest_rank: own_times.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, rank)| rank),
            savings: savings::estimate(&run, &findings),
            findings,
            notes,
            steps: run.steps,
            device: run.device(),
            ranks,
            roofline: run.roofline(),
            operations: run.top,
            hottest_experts: self.recording.as_ref().map(hot::hottest).unwrap_or_default(),
            recording: self.recording.clone(),
            peaks: self.peaks,
        }
    }
}
