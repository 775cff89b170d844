//! Two runs side by side.

use serde::Serialize;

use super::breakdown::{Breakdown, Division};
use super::summary::mean;
use super::{Report, text};

#[derive(Clone, Debug, Serialize)]
pub(super) struct Baseline {
    pub changes: Vec<Change>,
    pub report: Box<Report>,
}

/// One measure in both runs.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Change {
    /// What it is measured over, such as a decode step.
    pub over: String,
    pub measure: &'static str,
    #[serde(skip)]
    pub title: &'static str,
    /// Microseconds, or else a multiple of the mean.
    pub is_time: bool,
    pub baseline: f64,
    pub value: f64,
    /// `None` if the baseline is zero.
    pub percent: Option<f64>,
}

impl Change {
    fn new(over: &str, [measure, title]: [&'static str; 2], [baseline, value]: [f64; 2]) -> Self {
        let percent = Some(100.0 * (value / baseline - 1.0)).filter(|it| it.is_finite());
        Self { over: over.to_owned(), measure, title, is_time: true, baseline, value, percent }
    }

    /// Its title, both values and the change, as text.
    pub fn cells(&self) -> [String; 4] {
        let format = if self.is_time { text::duration } else { text::multiple };
        let change = self.percent.map_or("new".to_owned(), |it| format!("{it:+.1}%"));
        [self.title.to_owned(), format(self.baseline), format(self.value), change]
    }
}

impl Baseline {
    pub fn new(baseline: Report, report: &Report, notes: &mut Vec<String>) -> Self {
        let mut changes = Vec::new();
        if let Some((before, after)) = baseline.breakdown.as_ref().zip(report.breakdown.as_ref()) {
            for (over, runs) in comparable(before, after, notes) {
                changes.extend(of_parts(&over, runs));
            }
        }
        let ratios = [
            (["slowest_rank", "slowest rank's work"], slowest(&baseline).zip(slowest(report))),
            (["imbalance", "busiest rank's rows"], baseline.imbalance.zip(report.imbalance)),
        ];
        for (names, both) in ratios {
            let change = |both: (_, _)| Change::new("against the mean rank", names, both.into());
            changes.extend(both.map(|both| Change { is_time: false, ..change(both) }));
        }
        if changes.is_empty() {
            notes.push("The baseline and this run have no measure in common.".to_owned());
        }
        Self { changes, report: Box::new(baseline) }
    }
}

/// The finest unit that both runs have, since they may differ in length and in their mix of phases.
fn comparable<'a>(
    before: &'a Breakdown,
    after: &'a Breakdown,
    notes: &mut Vec<String>,
) -> Vec<(String, [&'a Division; 2])> {
    let shared = after.phases.iter().filter_map(|ours| {
        let theirs = before.phases.iter().find(|it| it.phase == ours.phase)?;
        Some((format!("a {} step", ours.phase), [&theirs.step, &ours.step]))
    });
    let shared = Vec::from_iter(shared);
    if !shared.is_empty() {
        return shared;
    } else if !before.phases.is_empty() && !after.phases.is_empty() {
        notes.push("One run is of prefill and the other of decode.".to_owned());
    }
    if let Some(steps) = before.step.as_ref().zip(after.step.as_ref()) {
        return vec![("a step".to_owned(), steps.into())];
    }
    notes.push("Without steps in both runs, the comparison depends on their lengths.".to_owned());
    vec![("a rank's whole trace".to_owned(), [&before.mean_rank, &after.mean_rank])]
}

fn of_parts(over: &str, runs: [&Division; 2]) -> impl Iterator<Item = Change> {
    let parts = runs[0].parts.iter().zip(&runs[1].parts);
    let parts = parts.map(|(a, b)| Change::new(over, [a.part.key(), a.part.title()], [a.us, b.us]));
    let total = Change::new(over, ["total", "all"], runs.map(|it| it.total_us));
    let exposed = runs[0].all_to_all.zip(runs[1].all_to_all).map(|(a, b)| {
        Change::new(over, ["exposed", "exposed all-to-all"], [a.exposed_us, b.exposed_us])
    });
    parts.chain([total]).chain(exposed).filter(|it| it.baseline > 0.0 || it.value > 0.0)
}

/// The slowest rank's time outside communication, over the mean rank's.
fn slowest(report: &Report) -> Option<f64> {
    let own = Vec::from_iter(report.ranks.iter().filter_map(|rank| rank.own_us));
    let ratio = own.iter().copied().fold(0.0, f64::max) / mean(own.iter().copied());
    Some(ratio).filter(|ratio| ratio.is_finite() && own.len() > 1)
}
