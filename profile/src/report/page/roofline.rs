//! Operations a second over operations a byte, under the device's limits.

use std::collections::HashSet;

use super::svg::{Anchor, Svg};
use super::{FLAGGED, USUAL, caption, legend};
use crate::Report;
use crate::report::summary::Point;
use crate::report::text::{brief, duration, quantity};

const SIZE: [f64; 2] = [520.0, 326.0];
/// The plot's left, top, right and bottom.
const FRAME: [f64; 4] = [86.0, 8.0, 506.0, 292.0];

/// Whole powers of two around some values, and where they are drawn.
struct Axis {
    powers: [i32; 2],
    places: [f64; 2],
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, places: [f64; 2]) -> Self {
        let powers = values.map(f64::log2);
        let (low, high) =
            (powers.clone().fold(f64::MAX, f64::min), powers.fold(f64::MIN, f64::max));
        Self { powers: [(low - 2.0).floor() as i32, (high + 0.5).ceil() as i32], places }
    }

    fn ends(&self) -> [f64; 2] {
        self.powers.map(|power| 2_f64.powi(power))
    }

    fn place(&self, value: f64) -> f64 {
        let ([low, high], [from, to]) = (self.powers.map(f64::from), self.places);
        from + (to - from) * (value.log2() - low) / (high - low)
    }

    /// Round values: 1, 2 and 5 of each decade, or only some decades if there are many.
    fn ticks(&self) -> Vec<f64> {
        let [low, high] = self.ends();
        let (first, last) = (low.log10().floor() as i32, high.log10().ceil() as i32);
        let factors: &[f64] = if high / low <= 1100.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
        let decades = (first..=last).step_by((last - first) as usize / 8 + 1);
        let all = decades.flat_map(|decade| factors.iter().map(move |it| it * 10_f64.powi(decade)));
        all.filter(|tick| (low..=high).contains(tick)).collect()
    }
}

pub(super) fn chart(report: &Report) -> Option<String> {
    let points = &report.roofline;
    let (intensity, speed) =
        (|it: &Point| it.flops / it.bytes, |it: &Point| it.flops / it.us * 1e6);
    let best_bandwidth = points.iter().map(|it| it.bytes / it.us * 1e6).reduce(f64::max)?;
    let bandwidth = report.peaks.bandwidth.unwrap_or(best_bandwidth);
    let flops = report.peaks.flops.or(points.iter().map(speed).reduce(f64::max))?;
    let (ridge, [left, top, right, bottom]) = (flops / bandwidth, FRAME);
    let x = Axis::around(points.iter().map(intensity).chain([ridge]), [left, right]);
    let y = Axis::around(points.iter().map(speed).chain([flops]), [bottom, top]);

    let mut svg = Svg::new(SIZE[0], SIZE[1], "A roofline");
    for tick in x.ticks() {
        svg.line((x.place(tick), top), (x.place(tick), bottom), "grid");
        svg.text((x.place(tick), bottom + 10.0), Anchor::Middle, "", &quantity(tick, ""));
    }
    for tick in y.ticks() {
        svg.line((left, y.place(tick)), (right, y.place(tick)), "grid");
        svg.text((left - 8.0, y.place(tick)), Anchor::End, "", &quantity(tick, "FLOP/s"));
    }
    svg.text((left.midpoint(right), bottom + 26.0), Anchor::Middle, "", "operations a byte");
    let (foot, corner) =
        (x.ends()[0].max(y.ends()[0] / bandwidth), (x.place(ridge), y.place(flops)));
    let class = |given: Option<f64>| if given.is_some() { "roof" } else { "rule" };
    svg.line((x.place(foot), y.place(foot * bandwidth)), corner, class(report.peaks.bandwidth));
    svg.line(corner, (right, corner.1), class(report.peaks.flops));

    // The first finding's points go on top. Of those that would cover each other, one is drawn.
    let flagged = report.findings.first().map(|finding| finding.rank);
    let (radius, mut drawn) = (if points.len() > 100 { 2.0 } else { 4.5 }, HashSet::new());
    for is_flagged in [false, true] {
        for point in points.iter().filter(|point| (Some(point.rank) == flagged) == is_flagged) {
            let place = (x.place(intensity(point)), y.place(speed(point)));
            if drawn.insert((is_flagged, (place.0 / 2.0) as i32, (place.1 / 2.0) as i32)) {
                svg.dot(place, radius, if is_flagged { FLAGGED } else { USUAL }, &tip(point));
            }
        }
    }
    let source =
        |given: Option<f64>| if given.is_some() { "as given" } else { "the best seen here" };
    let help = format!(
        "A point is one rank's calls in one layer. Bytes are those of the rows, and of the experts \
         that got any. The roofs are {} ({}) and {} ({}).",
        quantity(bandwidth, "B/s"),
        source(report.peaks.bandwidth),
        quantity(flops, "FLOP/s"),
        source(report.peaks.flops),
    );
    let names = match flagged {
        Some(rank) => vec![(FLAGGED, format!("rank {rank}")), (USUAL, "other ranks".to_owned())],
        None => vec![(USUAL, "all ranks".to_owned())],
    };
    Some(legend(names.into_iter()) + &svg.finish() + &caption(&help))
}

fn tip(point: &Point) -> String {
    let Point { rank, experts_used, .. } = point;
    let layer = point.layer.map(|layer| format!(", layer {layer}")).unwrap_or_default();
    let (name, time, bytes) =
        (brief(&point.name, 60), duration(point.us), quantity(point.bytes, "B"));
    format!("rank {rank}{layer}, {name}: {bytes} in {time}, {experts_used:.1} experts used")
}
