//! From traces and expert load to findings.

mod digest;
mod foreign;
mod hot;
mod intake;
mod late;
mod page;
mod savings;
mod summary;
mod text;

use std::collections::BTreeMap;
use std::path::Path;

use moeity_core::limits::MAX_RANKS;
use moeity_core::sizes::at_most;
use moeity_core::{Error, Recording};
use serde::Serialize;

use self::digest::Digest;
use self::intake::Owner;
use crate::{FileError, Trace};

/// Gathers traces and recordings for a [`Report`]. It keeps totals, not events.
#[derive(Clone, Debug, Default)]
pub struct Analysis {
    ranks: BTreeMap<usize, Digest>,
    /// Of files that name no rank, each with the rank that it would like.
    unplaced: Vec<(usize, Digest)>,
    recording: Option<Recording>,
    peaks: page::Peaks,
}

/// What an [`Analysis`] found. It displays as text for a terminal, and serialises as
/// `moeity report --json`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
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

impl Analysis {
    /// An analysis of nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a rank's steps, which must be other steps than it has of that rank.
    pub fn add_trace(&mut self, trace: &Trace) -> moeity_core::Result<()> {
        at_most("the rank", trace.rank, MAX_RANKS - 1)?;
        let found = vec![(Owner::Rank(trace.rank), intake::of_trace(trace))];
        self.add(found).map_err(|reason| Error::invalid("trace", reason))
    }

    /// Adds our own or PyTorch's Chrome JSON, gzipped or not, or an RPD file. It streams the file.
    pub fn add_file(&mut self, path: impl AsRef<Path>) -> Result<(), FileError> {
        let path = path.as_ref();
        self.add(intake::of_file(path)?).map_err(|reason| FileError::input(path, reason))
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
        self.placed().last_key_value().map_or(0, |(rank, _)| rank + 1)
    }

    /// Analyses all that has been added.
    pub fn report(&self) -> Report {
        let mut notes = Vec::new();
        let run = summary::Run::new(self.placed(), self.recording.as_ref(), &mut notes);
        let mut findings = hot::findings(&run, &mut notes);
        findings.extend(late::findings(&run, &findings, &mut notes));
        findings.sort_by(|a, b| b.excess_us.unwrap_or(0.0).total_cmp(&a.excess_us.unwrap_or(0.0)));
        let ranks = run.rank_summaries();
        let own_times = ranks.iter().rev().filter_map(|it| Some((it.own_us?, it.rank)));
        Report {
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

    fn add(&mut self, found: Vec<(Owner, Digest)>) -> Result<(), String> {
        let size = |digest: &Digest| Some(digest.header.as_ref()?.ranks);
        for (owner, digest) in &found {
            if let Some((ours, theirs)) = self.ranks.values().find_map(size).zip(size(digest))
                && ours != theirs
            {
                return Err(format!("is of {theirs} ranks, but an earlier trace is of {ours}"));
            }
            if let Owner::Rank(rank) = owner
                && let Some(step) = self.ranks.get(rank).and_then(|it| it.shared_step(digest))
            {
                return Err(format!("has step {step} of rank {rank}, as an earlier trace has"));
            }
        }
        for (owner, digest) in found {
            match owner {
                Owner::Guess(rank) => self.unplaced.push((rank, digest)),
                Owner::Rank(rank) => match self.ranks.get_mut(&rank) {
                    Some(known) => known.absorb(digest),
                    None => drop(self.ranks.insert(rank, digest)),
                },
            }
        }
        Ok(())
    }

    /// Where some traces have kernels, one without is a front end's, and no rank.
    fn placed(&self) -> BTreeMap<usize, &Digest> {
        let mut all = self.ranks.values().chain(self.unplaced.iter().map(|(_, digest)| digest));
        let has_kernels = all.any(|digest| !digest.is_host_only);
        let counts = |digest: &Digest| digest.is_host_only != has_kernels;
        let mut placed: BTreeMap<_, _> =
            self.ranks.iter().filter(|(_, it)| counts(it)).map(|(&rank, it)| (rank, it)).collect();
        for (wish, digest) in self.unplaced.iter().filter(|(_, digest)| counts(digest)) {
            let free = (*wish..).find(|rank| !placed.contains_key(rank));
            placed.extend(free.map(|rank| (rank, digest)));
        }
        placed
    }
}
