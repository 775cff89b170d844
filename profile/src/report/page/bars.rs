//! A row for each rank: its time by stage, its load and its waiting, side by side.

use super::svg::{Anchor, Svg, label_stride, ticks};
use super::{FLAGGED, USUAL, caption, legend, tables};
use crate::Report;
use crate::report::part;
use crate::report::summary::{RankSummary, STAGES};
use crate::report::text::{brief, duration, multiple, unit};

const WIDTH: f64 = 1080.0;
const LEFT: f64 = 58.0;
const TOP: f64 = 22.0;
const GAP: f64 = 44.0;
/// Work is in colour, and communication in grey.
const WORK: [&str; STAGES] =
    [USUAL, "#e39b2d", "#3a9b78", "#9467bd", "#62b6d9", "#c9739c", "#9aa83a"];
const WAITING: [&str; 3] = ["#9aa3b1", "#c8ced8", "#6f7887"];
const REST: &str = "#8c6d55";

/// A bar's part: its length, its colour and its name.
type Part<'a> = (f64, &'a str, &'a str);

struct Panel<'a> {
    title: String,
    share: f64,
    format: fn(f64) -> String,
    /// Where a dashed line goes.
    rule: Option<f64>,
    bars: Vec<Vec<Part<'a>>>,
}

pub(super) fn chart(report: &Report) -> Option<String> {
    let ranks = Some(&report.ranks).filter(|ranks| !ranks.is_empty())?;
    let (stages, pitch) = (stages(report), (448.0 / ranks.len() as f64).clamp(1.0, 28.0));
    let mut svg =
        Svg::new(WIDTH, TOP + pitch * ranks.len() as f64 + 20.0, "Time, load and wait by rank");

    let flagged: Vec<_> = (0..ranks.len()).filter(|&row| is_flagged(report, &ranks[row])).collect();
    let mut labelled = Vec::<usize>::new();
    for row in flagged.iter().copied().chain((0..ranks.len()).step_by(label_stride(pitch, 16.0))) {
        if labelled.iter().all(|other| other.abs_diff(row) as f64 * pitch >= 11.0) {
            let place = (LEFT - 8.0, TOP + (row as f64 + 0.5) * pitch);
            let class = if flagged.contains(&row) { "flag" } else { "" };
            svg.text(place, Anchor::End, class, &format!("rank {}", ranks[row].rank));
            labelled.push(row);
        }
    }
    let panels = panels(report, &stages);
    let shares: f64 = panels.iter().map(|panel| panel.share).sum();
    let (mut left, room) = (LEFT, WIDTH - LEFT + 20.0 - GAP * panels.len() as f64);
    for panel in &panels {
        panel.draw(&mut svg, ranks, [left, room * panel.share / shares, pitch]);
        left += room * panel.share / shares + GAP;
    }
    let names = legend(stages.iter().map(|&(_, colour, name)| (colour, brief(name, 40))));
    let has_waits = ranks.iter().any(|rank| rank.communication_us > Some(0.0));
    let help = "Grey is communication and waiting: the rank that the others wait for has the least. \
                Red marks the ranks in the findings.";
    Some(names + &svg.finish() + &if has_waits { caption(help) } else { String::new() })
}

fn is_flagged(report: &Report, rank: &RankSummary) -> bool {
    report.findings.iter().any(|finding| finding.rank == rank.rank)
}

/// The first rank's parts, if every traced rank is shown by part and not by operation.
fn by_part(report: &Report) -> Option<&[(part::Part, f64)]> {
    let mut traced = report.ranks.iter().filter(|rank| rank.own_us.is_some());
    let first = traced.clone().next()?;
    traced.all(|rank| !rank.parts_us.is_empty()).then_some(&first.parts_us)
}

/// Each stage's place among a rank's times, its colour and its name.
fn stages(report: &Report) -> Vec<(usize, &str, &str)> {
    if let Some(parts) = by_part(report) {
        let stage = |(index, &(part, _)): (_, &(part::Part, _))| {
            (index, tables::colour(part), part.title())
        };
        return parts.iter().enumerate().map(stage).collect();
    }
    let top = report.operations.iter().take(STAGES).enumerate();
    let (waiting, work): (Vec<_>, Vec<_>) = top.partition(|(_, it)| it.is_communication);
    let work = work.into_iter().zip(WORK).map(|((index, it), colour)| (index, colour, &*it.name));
    let waiting = waiting.into_iter().zip(WAITING.into_iter().cycle());
    let rest = (report.operations.len() > STAGES).then_some((STAGES, REST, "all others"));
    work.chain(rest)
        .chain(waiting.map(|((index, it), colour)| (index, colour, &*it.name)))
        .collect()
}

/// Those that have anything to show.
fn panels<'a>(report: &Report, stages: &[(usize, &'a str, &'a str)]) -> Vec<Panel<'a>> {
    let is_by_part = by_part(report).is_some();
    let by_stage = |rank: &RankSummary| {
        let time = |index: usize| match is_by_part {
            true => rank.parts_us.get(index).map(|part| part.1),
            false => rank.stages_us.get(index).copied(),
        };
        let part = |&(index, colour, name)| Some((time(index)?, colour, name));
        stages.iter().filter_map(part).collect()
    };
    let single = |value: fn(&RankSummary) -> Option<f64>, colour, name| {
        let colour = |rank| if is_flagged(report, rank) { FLAGGED } else { colour };
        let bar = |rank| Vec::from_iter(value(rank).map(|it| (it, colour(rank), name)));
        report.ranks.iter().map(bar).collect()
    };
    let panels = [
        Panel {
            title: format!("Time{}", unit(report.steps)),
            share: 2.6,
            format: duration,
            rule: None,
            bars: report.ranks.iter().map(by_stage).collect(),
        },
        Panel {
            title: "Rows, against the mean rank".into(),
            share: 1.0,
            format: multiple,
            rule: Some(1.0),
            bars: single(|rank| rank.load, USUAL, "rows"),
        },
        Panel {
            title: "Communication and waiting".into(),
            share: 1.0,
            format: duration,
            rule: None,
            bars: single(|rank| rank.communication_us, WAITING[0], "communication and waiting"),
        },
    ];
    panels
        .into_iter()
        .filter(|panel| panel.bars.iter().flatten().any(|part| part.0 > 0.0))
        .collect()
}

impl Panel<'_> {
    fn draw(&self, svg: &mut Svg, ranks: &[RankSummary], [left, width, pitch]: [f64; 3]) {
        let totals = self.bars.iter().map(|bar| bar.iter().map(|part| part.0).sum());
        let ticks = ticks(totals.fold(0.0, f64::max), (width / 52.0).round());
        let (scale, bottom) = (width / ticks[ticks.len() - 1], TOP + pitch * ranks.len() as f64);
        svg.text((left, 8.0), Anchor::Start, "title", &self.title);
        for tick in ticks {
            let (x, label) =
                (left + tick * scale, if tick == 0.0 { "0".into() } else { (self.format)(tick) });
            svg.line((x, TOP), (x, bottom), "grid");
            svg.text((x, bottom + 11.0), Anchor::Middle, "", &label);
        }
        let margin = if pitch >= 4.0 { pitch * 0.11 } else { 0.0 };
        for (row, (bar, rank)) in self.bars.iter().zip(ranks).enumerate() {
            let (mut x, y) = (left, TOP + row as f64 * pitch + margin);
            for &(value, colour, name) in bar {
                let tip =
                    format!("rank {}, {}: {}", rank.rank, brief(name, 80), (self.format)(value));
                svg.rect([x, y, value * scale, pitch - 2.0 * margin], colour, &tip);
                x += value * scale;
            }
        }
        if let Some(x) = self.rule.map(|value| left + value * scale) {
            svg.line((x, TOP - 2.0), (x, bottom + 2.0), "rule");
        }
    }
}
