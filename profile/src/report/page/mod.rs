//! The report as one HTML page: inline SVG and styles, and no script.

mod bars;
mod heat;
mod roofline;
mod svg;
mod tables;

use std::fmt::Write;

use self::svg::escape;
use super::text::{brief, duration, quantity};
use super::{Cause, Report};

/// A device's limits, a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Peaks {
    pub bandwidth: Option<f64>,
    pub flops: Option<f64>,
}

const USUAL: &str = "#2f6db5";
/// For ranks that a finding names.
const FLAGGED: &str = "#d1492e";

const HEAD: &str = concat!(
    "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n",
    "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n",
    "<meta http-equiv=\"Content-Security-Policy\" ",
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
    "<title>moeity report</title>\n<style>\n",
    include_str!("style.css"),
    "</style>\n</head>\n<body>\n"
);

impl Report {
    /// One page that needs no other file and no network.
    pub fn html(&self) -> String {
        let traffic = self.recording.as_ref().and_then(heat::traffic);
        let baseline = self.baseline.as_ref().map(tables::baseline);
        let [breakdown, baseline, unplaced] = [
            ("Where the time goes", tables::breakdown(self)),
            ("Against the baseline", baseline),
            ("The largest kernels that no rule placed", tables::unplaced(self)),
        ]
        .map(|(title, content)| {
            content.map_or(String::new(), |it| section(title, "", Some(it), ""))
        });
        let sections = [
            section("Time by stage, load and wait by rank", "", bars::chart(self), "a trace"),
            section("Load by layer and expert", "", heat::load(self), "a recording of expert load"),
            section(
                "Roofline",
                "half",
                roofline::chart(self),
                "moeity's JSON trace, with shapes and the experts' size",
            ),
            section(
                "Traffic between ranks",
                "half",
                traffic,
                "moeity's recording of several ranks",
            ),
            unplaced,
            section("Top operations", "", self.table(), "a trace"),
        ];
        let (subject, findings, sections) =
            (escape(&self.subject()), self.verdict(), sections.concat());
        format!(
            "{HEAD}<header><h1>moeity report</h1><p>{subject}</p></header>\n\
             <main>\n{breakdown}{baseline}{findings}{sections}</main>\n</body>\n</html>\n"
        )
    }

    fn verdict(&self) -> String {
        let mut html = String::from("<section class=\"verdict\">\n");
        html.extend(self.headline().map(|headline| format!("<h2>{}</h2>\n", escape(&headline))));
        let mut line = |class: &str, label: &str, text: &str| {
            let text = escape(text);
            let _ = writeln!(html, "<p class=\"{class}\"><b>{label}</b><span>{text}</span></p>");
        };
        for finding in &self.findings {
            let label = match finding.cause {
                Cause::HotExperts => "hot experts",
                Cause::SlowDevice => "slow device",
                Cause::OtherWork => "other work",
                Cause::Unknown => "late",
            };
            line("bad", label, &finding.message);
        }
        if self.findings.is_empty() {
            line("good", "clear", self.all_clear());
        }
        self.savings.iter().for_each(|saving| line("good", "placement", &self.describe(saving)));
        self.notes.iter().for_each(|note| line("note", "note", note));
        html + "</section>\n"
    }

    fn table(&self) -> Option<String> {
        let mut html = String::from(
            "<table>\n<tr><th>Operation</th><th>Part</th><th>Share</th><th>Total</th><th>Calls</th><th>Mean</th>\
             <th>Bandwidth</th><th>Longest call's input</th></tr>\n",
        );
        for it in &self.operations {
            let cells = [
                it.part.title().to_owned(),
                format!("{:.1}%", it.percent),
                duration(it.total_us),
                it.calls.to_string(),
                duration(it.mean_us),
                it.bytes_per_second.map(|rate| quantity(rate, "B/s")).unwrap_or_default(),
                brief(it.shape.as_deref().unwrap_or_default(), 48),
            ];
            let cells = cells.map(|cell| format!("<td>{}</td>", escape(&cell))).concat();
            let (whole, name) = (escape(&it.name), escape(&brief(&it.name, 120)));
            let _ = writeln!(html, "<tr><td title=\"{whole}\">{name}</td>{cells}</tr>");
        }
        let caption =
            caption("Of all ranks and steps. An operation's time excludes those inside it.");
        (!self.operations.is_empty()).then(|| html + "</table>\n" + &caption)
    }
}

fn section(title: &str, class: &str, content: Option<String>, needs: &str) -> String {
    let content = content.unwrap_or_else(|| caption(&format!("This needs {needs}.")));
    format!("<section class=\"{class}\">\n<h3>{title}</h3>\n{content}</section>\n")
}

fn caption(text: &str) -> String {
    format!("<p class=\"caption\">{}</p>\n", escape(text))
}

/// Each entry's colour and name.
fn legend<'a>(entries: impl Iterator<Item = (&'a str, String)>) -> String {
    let entry = |(colour, name): (&str, String)| {
        format!("<span><i style=\"background:{colour}\"></i>{}</span>", escape(&name))
    };
    format!("<p class=\"legend\">{}</p>\n", entries.map(entry).collect::<String>())
}
