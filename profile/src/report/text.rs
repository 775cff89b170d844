//! A report in words, for the terminal and the page alike.

use std::fmt;

use super::{HotExpert, Report, Saving};
use crate::trace::printable;

const TOP_IN_TERMINAL: usize = 10;

/// Three digits and a unit.
pub(super) fn duration(us: f64) -> String {
    match us {
        ..999.5 => format!("{} µs", three_digits(us)),
        ..999_500.0 => format!("{} ms", three_digits(us / 1e3)),
        _ => format!("{} s", three_digits(us / 1e6)),
    }
}

/// Three digits and the prefix of `unit`.
pub(super) fn quantity(value: f64, unit: &str) -> String {
    let prefixes = ["", "k", "M", "G", "T", "P", "E"];
    let power = ((value * 1.0005).log10().max(0.0) as usize / 3).min(prefixes.len() - 1);
    let digits = three_digits(value / 1e3_f64.powi(power as i32));
    format!("{digits} {}{unit}", prefixes[power]).trim_end().to_owned()
}

pub(super) fn multiple(value: f64) -> String {
    three_digits(value) + "×"
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    let text = format!("{value:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
}

/// The words after a time.
pub(super) fn unit(steps: Option<u64>) -> &'static str {
    if steps.is_some() { " a step" } else { " in all" }
}

/// A name of at most `most` characters, with no control characters.
pub(super) fn brief(name: &str, most: usize) -> String {
    let name = printable(name);
    match name.char_indices().nth(most) {
        Some(_) => name.chars().take(most - 1).chain(['…']).collect(),
        None => name,
    }
}

pub(super) fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl Report {
    /// What was analysed.
    pub(super) fn subject(&self) -> String {
        let load = |it: &moeity_core::Recording| {
            let busy =
                it.totals.logical.chunks(it.experts).filter(|row| row.iter().any(|&it| it > 0));
            let experts = counted(it.experts as u64, "expert");
            format!("{} of {experts}", counted(busy.count() as u64, "layer"))
        };
        let phases = self.breakdown.iter().flat_map(|breakdown| &breakdown.phases);
        let phases = list(phases.map(|it| format!("{} {}", it.steps, it.phase)));
        let phases = if phases.is_empty() { phases } else { format!(" ({phases})") };
        let parts = [
            Some(counted(self.ranks.len() as u64, "rank")),
            self.steps.map(|steps| counted(steps, "step") + &phases),
            self.recording.as_ref().map(load),
            self.device.as_ref().map(|device| format!("on {}", brief(device, 100))),
        ];
        list(parts.into_iter().flatten())
    }

    /// The slowest rank, or without traces the busiest.
    pub(super) fn headline(&self) -> Option<String> {
        let Some(slowest) = self.ranks.iter().find(|it| Some(it.rank) == self.slowest_rank) else {
            let loads = self.ranks.iter().rev().filter_map(|it| Some((it.load?, it.rank)));
            let (load, rank) =
                loads.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| self.ranks.len() > 1)?;
            return Some(format!(
                "The busiest is rank {rank}, with {load:.2}× the mean rank's rows."
            ));
        };
        let others =
            self.ranks.iter().filter(|it| it.rank != slowest.rank).filter_map(|it| it.own_us);
        let others: Vec<_> = others.collect();
        let (rank, own, unit) = (slowest.rank, duration(slowest.own_us?), unit(self.steps));
        Some(match &others[..] {
            [] => format!("Rank {rank} spends {own}{unit} outside communication and waiting."),
            _ => format!(
                "The slowest is rank {rank}, with {own}{unit} outside communication and waiting; \
                 the others have {}.",
                duration(super::summary::mean(others))
            ),
        })
    }

    pub(super) fn all_clear(&self) -> &'static str {
        match self.ranks.len() {
            0 | 1 => "No finding: there are no ranks to compare.",
            _ => "No finding: no rank stands out.",
        }
    }

    pub(super) fn describe(&self, saving: &Saving) -> String {
        let Saving { slots, imbalance_now, imbalance, saved_us } = *saving;
        let ranks = self.recording.as_ref().map_or(1, |recording| recording.ranks);
        let saved = |us: f64| match us > 0.0 {
            true => format!(", and save about {}{}", duration(us), unit(self.steps)),
            false => ", but save no time: busier ranks' experts take no longer".into(),
        };
        format!(
            "A placement by moeity plan --ranks {ranks} --slots {slots} would lower the imbalance from \
             {imbalance_now:.2} to {imbalance:.2}{}.",
            saved_us.map(saved).unwrap_or_default()
        )
    }

    pub(super) fn hottest(&self) -> Option<String> {
        let name =
            |it: &HotExpert| format!("{} of layer {} ({:.1}×)", it.expert, it.layer, it.load);
        let names = list(self.hottest_experts.iter().take(4).map(name));
        (!names.is_empty()).then(|| format!("The experts with the most rows: {names}."))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.subject())?;
        self.breakdown.iter().try_for_each(|breakdown| writeln!(f, "{breakdown}"))?;
        self.baseline.iter().try_for_each(|baseline| writeln!(f, "{baseline}"))?;
        if !self.operations.is_empty() {
            writeln!(f, " share      total     calls       mean  operation")?;
            for it in self.operations.iter().take(TOP_IN_TERMINAL) {
                let (total, mean, name) =
                    (duration(it.total_us), duration(it.mean_us), brief(&it.name, 80));
                writeln!(f, "{:>5.1}% {total:>10} {:>9} {mean:>10}  {name}", it.percent, it.calls)?;
            }
            writeln!(f)?;
        }
        let names_experts = self.findings.iter().any(|finding| !finding.experts.is_empty());
        let mut lines = (self.headline().into_iter())
            .chain(self.findings.iter().map(|finding| format!("- {}", finding.message)))
            .chain(self.findings.is_empty().then(|| self.all_clear().to_owned()))
            .chain(self.hottest().filter(|_| !names_experts))
            .chain(self.savings.iter().map(|saving| self.describe(saving)))
            .chain(self.notes.iter().map(|note| format!("Note: {}", printable(note))));
        lines.try_for_each(|line| writeln!(f, "{line}"))
    }
}
