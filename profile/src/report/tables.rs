//! The breakdown and the baseline in words and rows, for the terminal and the page alike.

use std::fmt;

use super::baseline::{Baseline, Change};
use super::breakdown::{Breakdown, Division, percent};
use super::text::{brief, duration};
use crate::trace::printable;

const UNPLACED_IN_TERMINAL: usize = 5;

impl Breakdown {
    /// A heading, a row for each part, and their sum.
    pub fn rows(&self) -> Vec<Vec<String>> {
        let phases = self.phases.iter().map(|it| format!("a {} step", it.phase));
        let heading = ["part", "share", "total"].map(str::to_owned).into_iter().chain(phases);
        let row = |title: &str, time: &dyn Fn(&Division) -> f64| {
            let share = format!("{:.1}%", percent(time(&self.whole), self.whole.total_us));
            let divisions = [&self.whole].into_iter().chain(self.phases.iter().map(|it| &it.step));
            let times = divisions.map(|division| duration(time(division)));
            [title.to_owned(), share].into_iter().chain(times).collect()
        };
        let parts = self.whole.parts.iter().enumerate();
        let parts = parts.map(|(at, share)| row(share.part.title(), &|it| it.parts[at].us));
        [heading.collect()]
            .into_iter()
            .chain(parts)
            .chain([row("all", &|it| it.total_us)])
            .collect()
    }

    /// How much of the all-to-all was hidden, in all and in each phase.
    pub fn overlaps(&self) -> impl Iterator<Item = String> {
        let phases = self.phases.iter().map(|it| (format!("a {} step", it.phase), &it.step));
        [("all".to_owned(), &self.whole)].into_iter().chain(phases).filter_map(
            |(over, division)| {
                let overlap = division.all_to_all?;
                let share = percent(overlap.hidden_us, overlap.hidden_us + overlap.exposed_us);
                let [hidden, exposed] = [overlap.hidden_us, overlap.exposed_us].map(duration);
                Some(format!(
                    "In {over}, {hidden} of all-to-all ({share:.0}%) is hidden behind computation, \
                 and {exposed} is exposed."
                ))
            },
        )
    }

    pub fn gap(&self) -> Option<String> {
        let share = percent(self.unplaced_us, self.whole.total_us);
        (!self.unplaced.is_empty()).then(|| {
            format!("No rule placed {share:.1}% of the time, which is in the rest; see --rules.")
        })
    }
}

impl Change {
    pub fn heading(&self) -> [String; 4] {
        [&self.over, "baseline", "this run", "change"].map(str::to_owned)
    }
}

impl Baseline {
    /// What the baseline is, and what was found in it.
    pub fn summary(&self) -> impl Iterator<Item = String> {
        let report = &self.report;
        let findings = report.findings.iter().map(|finding| finding.message.clone());
        let clear = report.findings.is_empty().then(|| report.all_clear().to_owned());
        let lines = [report.subject() + "."].into_iter().chain(findings).chain(clear);
        let lines = lines.chain(report.notes.iter().map(|note| printable(note)));
        lines.map(|line| format!("Baseline: {line}"))
    }
}

fn write_row(f: &mut fmt::Formatter<'_>, cells: &[String], widths: &[usize]) -> fmt::Result {
    write!(f, "{:<21}", cells[0])?;
    cells[1..].iter().zip(widths).try_for_each(|(cell, width)| write!(f, " {cell:>width$}"))?;
    writeln!(f)
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rows().iter().try_for_each(|row| write_row(f, row, &[7, 10, 15, 15]))?;
        self.overlaps().try_for_each(|line| writeln!(f, "{line}"))?;
        let Some(gap) = self.gap() else { return Ok(()) };
        writeln!(f, "\n{gap} The largest:")?;
        self.unplaced.iter().take(UNPLACED_IN_TERMINAL).try_for_each(|it| {
            writeln!(f, "{:>5.1}% {:>10}  {}", it.percent, duration(it.us), brief(&it.name, 100))
        })
    }
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in self.changes.chunk_by(|a, b| a.over == b.over) {
            let mut rows = [group[0].heading()].into_iter().chain(group.iter().map(Change::cells));
            rows.try_for_each(|row| write_row(f, &row, &[10, 10, 9]))?;
            writeln!(f)?;
        }
        self.summary().try_for_each(|line| writeln!(f, "{line}"))
    }
}
