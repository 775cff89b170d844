//! Shapes and labels. All text goes through [`escape`].

use std::fmt::Write;

use crate::trace::printable;

/// Text that stays text, in an element or in an attribute.
pub(super) fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.into_iter().fold(printable(text), |text, (sign, entity)| text.replace(sign, entity))
}

/// Which part of a label is at its place.
#[derive(Clone, Copy)]
pub(super) enum Anchor {
    Start,
    Middle,
    End,
}

pub(super) struct Svg(String);

impl Svg {
    pub fn new(width: f64, height: f64, description: &str) -> Self {
        let (frame, label) = (format!("0 0 {width:.0} {height:.0}"), escape(description));
        Self(format!("<svg viewBox=\"{frame}\" role=\"img\" aria-label=\"{label}\">\n"))
    }

    /// `tip` shows under the pointer.
    pub fn rect(&mut self, [x, y, width, height]: [f64; 4], colour: &str, tip: &str) {
        let _ = writeln!(
            self.0,
            "<rect x=\"{x:.2}\" y=\"{y:.2}\" width=\"{width:.2}\" height=\"{height:.2}\" \
             fill=\"{colour}\"><title>{}</title></rect>",
            escape(tip)
        );
    }

    /// Many rectangles of one size and colour, in few bytes.
    pub fn cells(&mut self, corners: &[(f64, f64)], (width, height): (f64, f64), colour: &str) {
        // A little more, so that rounding leaves no seams.
        let sides = format!("h{0:.2}v{1:.2}h-{0:.2}z", width + 0.05, height + 0.05);
        let outline: String =
            corners.iter().map(|(x, y)| format!("M{x:.2} {y:.2}{sides}")).collect();
        let _ = writeln!(self.0, "<path fill=\"{colour}\" d=\"{outline}\"/>");
    }

    pub fn dot(&mut self, (x, y): (f64, f64), radius: f64, colour: &str, tip: &str) {
        let _ = writeln!(
            self.0,
            "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"{radius}\" fill=\"{colour}\" \
             fill-opacity=\".75\"><title>{}</title></circle>",
            escape(tip)
        );
    }

    pub fn ring(&mut self, (x, y): (f64, f64)) {
        let _ = writeln!(self.0, "<circle class=\"ring\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"6.5\"/>");
    }

    pub fn line(&mut self, (x1, y1): (f64, f64), (x2, y2): (f64, f64), class: &str) {
        let _ = writeln!(
            self.0,
            "<line class=\"{class}\" x1=\"{x1:.1}\" y1=\"{y1:.1}\" x2=\"{x2:.1}\" y2=\"{y2:.1}\"/>"
        );
    }

    pub fn text(&mut self, (x, y): (f64, f64), anchor: Anchor, class: &str, text: &str) {
        let anchor = ["start", "middle", "end"][anchor as usize];
        let _ = writeln!(
            self.0,
            "<text class=\"{class}\" x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>",
            escape(text)
        );
    }

    pub fn finish(self) -> String {
        self.0 + "</svg>\n"
    }
}

/// Round values from 0 to at least `most`, in about `count` steps.
pub(super) fn ticks(most: f64, count: f64) -> Vec<f64> {
    let rough = most.max(1e-3) / count;
    let power = 10_f64.powf(rough.log10().floor());
    let steps = [1.0, 2.0, 2.5, 5.0, 10.0].map(|factor| factor * power);
    let step = steps.into_iter().find(|&step| step >= rough).unwrap_or(rough);
    (0..=((most / step).ceil() as usize).max(1)).map(|tick| tick as f64 * step).collect()
}

/// Every how many of the items that lie `pitch` apart get a label, which needs `room`.
pub(super) fn label_stride(pitch: f64, room: f64) -> usize {
    ((room / pitch).ceil() as usize).next_power_of_two()
}
