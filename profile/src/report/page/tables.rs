//! The breakdown and the comparison with a baseline, as tables with bars in them.

use super::caption;
use super::svg::escape;
use crate::Report;
use crate::report::baseline::{Baseline, Change};
use crate::report::breakdown::Unplaced;
use crate::report::part::Part;
use crate::report::text::{brief, duration};

/// Work is in colour, and communication in grey.
pub(super) fn colour(part: Part) -> &'static str {
    match part {
        Part::Router => "#e39b2d",
        Part::Sort => "#3a9b78",
        Part::AllToAll => "#6f7887",
        Part::Experts => super::USUAL,
        Part::Combine => "#9467bd",
        Part::Collectives => "#b4bcc8",
        Part::Rest | Part::Unplaced => "#c9b39c",
    }
}

fn cells(tag: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("<{tag}>{}</{tag}>", escape(text))).collect()
}

fn bar(percent: f64, colour: &str) -> String {
    format!("<i style=\"width:{percent:.1}%;background:{colour}\"></i>")
}

/// The first text, then `bars`, then the other texts.
fn row(tag: &str, texts: &[String], bars: &str) -> String {
    let (first, rest) = (cells(tag, &texts[..1]), cells(tag, &texts[1..]));
    format!("<tr>{first}<{tag} class=\"bar\">{bars}</{tag}>{rest}</tr>\n")
}

pub(super) fn breakdown(report: &Report) -> Option<String> {
    let breakdown = report.breakdown.as_ref()?;
    let rows = breakdown.rows();
    let mut html = String::from("<table class=\"parts\">\n") + &row("th", &rows[0], "");
    for (at, texts) in rows[1..].iter().enumerate() {
        let share = breakdown.whole.parts.get(at);
        html +=
            &row("td", texts, &share.map_or(String::new(), |it| bar(it.percent, colour(it.part))));
    }
    html += "</table>\n";
    html.extend(breakdown.overlaps().map(|text| format!("<p>{}</p>\n", escape(&text))));
    Some(html + &caption("Shares and totals are of all ranks and steps."))
}

pub(super) fn unplaced(report: &Report) -> Option<String> {
    let breakdown = report.breakdown.as_ref()?;
    let line = |it: &Unplaced| {
        let (whole, name) = (escape(&it.name), escape(&brief(&it.name, 110)));
        let figures = cells("td", &[format!("{:.1}%", it.percent), duration(it.us)]);
        format!("<tr><td title=\"{whole}\">{name}</td>{figures}</tr>\n")
    };
    let lines: String = breakdown.unplaced.iter().map(line).collect();
    let head = "<table>\n<tr><th>Kernel</th><th>Share</th><th>Total</th></tr>\n";
    Some(format!("{head}{lines}</table>\n{}", caption(&breakdown.gap()?)))
}

pub(super) fn baseline(baseline: &Baseline) -> String {
    let mut html = String::from("<table class=\"parts pairs\">\n");
    for group in baseline.changes.chunk_by(|a, b| a.over == b.over) {
        html += &row("th", &group[0].heading(), "");
        let longest = group.iter().map(|it| it.baseline.max(it.value)).fold(0.0, f64::max);
        for change @ Change { baseline, value, .. } in group {
            let bars = [(baseline, "#b4bcc8"), (value, super::USUAL)];
            let bars = bars.map(|(length, colour)| bar(100.0 * length / longest, colour));
            html += &row("td", &change.cells(), &bars.concat());
        }
    }
    html += "</table>\n";
    html.extend(baseline.summary().map(|text| format!("<p>{}</p>\n", escape(&text))));
    html + &caption("The baseline is grey, and this run is blue.")
}
