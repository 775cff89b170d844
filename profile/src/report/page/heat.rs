//! Heat maps: load by layer and expert, and traffic between ranks.

use moeity_core::Recording;

use super::caption;
use super::svg::{Anchor, Svg, label_stride};
use crate::Report;
use crate::report::summary::mean;
use crate::report::text::{multiple, quantity};

const LEFT: f64 = 58.0;
const TOP: f64 = 26.0;
/// A larger table shows the highest value of each block.
const MAX_CELLS: [usize; 2] = [128, 512];
/// Up to this many cells, each says its value under the pointer.
const MAX_TIPS: usize = 4096;
const SHADES: usize = 24;

/// Four colours from light to dark.
type Ramp = [[u8; 3]; 4];

const WARM: Ramp = [[252, 248, 240], [250, 200, 120], [222, 90, 48], [110, 16, 40]];
const COOL: Ramp = [[244, 248, 252], [165, 202, 230], [62, 126, 190], [16, 46, 100]];

struct Map<'a> {
    /// Each row's number and values.
    rows: Vec<(usize, Vec<f64>)>,
    /// What a row and a column are.
    names: [&'a str; 2],
    /// The value of the darkest shade.
    darkest: f64,
    format: fn(f64) -> String,
    colours: Ramp,
    size: [f64; 2],
    /// Rows' numbers and columns to draw a ring around.
    rings: Vec<(usize, usize)>,
}

pub(super) fn load(report: &Report) -> Option<String> {
    let recording = report.recording.as_ref()?;
    let relative = |(layer, counts): (usize, &[u64])| {
        let fair = mean(counts.iter().map(|&count| count as f64));
        (fair > 0.0).then(|| (layer, counts.iter().map(|&count| count as f64 / fair).collect()))
    };
    let layers = recording.totals.logical.chunks(recording.experts);
    let rows: Vec<_> = layers.enumerate().filter_map(relative).collect();
    let named = report.findings.iter().flat_map(|finding| &finding.experts);
    let map = Map {
        names: ["layer", "expert"],
        // Beyond eight times the mean, one expert would leave all others pale.
        darkest: highest(&rows)?.ceil().clamp(3.0, 8.0),
        format: multiple,
        colours: WARM,
        size: [1080.0, (rows.len() as f64 * 28.0).min(290.0)],
        rings: named.map(|it| (it.layer, it.expert)).collect(),
        rows,
    };
    let rings = if map.rings.is_empty() { "" } else { " Rings mark those in the findings." };
    let hottest = report.hottest().map(|text| format!(" {text}")).unwrap_or_default();
    Some(
        map.draw()
            + &caption(&format!("Each expert's rows over its layer's mean.{rings}{hottest}")),
    )
}

pub(super) fn traffic(recording: &Recording) -> Option<String> {
    let floats = |row: &[u64]| row.iter().map(|&it| it as f64).collect::<Vec<_>>();
    let rows: Vec<_> = recording.traffic.chunks(recording.ranks).map(floats).enumerate().collect();
    let darkest = highest(&rows).filter(|_| recording.ranks > 1)?;
    let all: f64 = rows.iter().flat_map(|(_, row)| row).sum();
    let crossing = 100.0 * (1.0 - rows.iter().map(|(rank, row)| row[*rank]).sum::<f64>() / all);
    let map = Map {
        rows,
        names: ["from", "to rank"],
        darkest,
        format: |rows| quantity(rows, "") + " rows",
        colours: COOL,
        size: [520.0, 290.0],
        rings: Vec::new(),
    };
    let help = format!("Rows sent in all layers and passes; {crossing:.0}% leave their rank.");
    Some(map.draw() + &caption(&help))
}

fn highest(rows: &[(usize, Vec<f64>)]) -> Option<f64> {
    rows.iter().flat_map(|(_, row)| row).copied().reduce(f64::max).filter(|&most| most > 0.0)
}

impl Map<'_> {
    fn colour(&self, shade: usize) -> String {
        let place = shade as f64 / (SHADES - 1) as f64 * 3.0;
        let stop = (place as usize).min(2);
        let [from, to] = [stop, stop + 1].map(|stop| self.colours[stop].map(f64::from));
        let [r, g, b] =
            [0, 1, 2].map(|it| (from[it] + (to[it] - from[it]) * (place - stop as f64)) as u8);
        format!("#{r:02x}{g:02x}{b:02x}")
    }

    fn draw(&self) -> String {
        let ([row_name, column_name], [width, height]) = (self.names, self.size);
        let (rows, columns) = (self.rows.len(), self.rows[0].1.len());
        let (across, down) = ((width - LEFT - 12.0) / columns as f64, height / rows as f64);
        let mut svg = Svg::new(width, TOP + height + 34.0, "A heat map");
        self.draw_cells(&mut svg, across, down);

        let x = |column: usize| LEFT + (column as f64 + 0.5) * across;
        let y = |row: usize| TOP + (row as f64 + 0.5) * down;
        for row in (0..rows).step_by(label_stride(down, 16.0)) {
            let label = format!("{row_name} {}", self.rows[row].0);
            svg.text((LEFT - 8.0, y(row)), Anchor::End, "", &label);
        }
        for column in (0..columns).step_by(label_stride(across, 28.0)) {
            svg.text((x(column), TOP + height + 10.0), Anchor::Middle, "", &column.to_string());
        }
        svg.text(
            (LEFT.midpoint(width - 12.0), TOP + height + 26.0),
            Anchor::Middle,
            "",
            column_name,
        );
        for &(number, column) in &self.rings {
            let row = self.rows.iter().position(|row| row.0 == number);
            row.into_iter().for_each(|row| svg.ring((x(column), y(row))));
        }

        svg.text((LEFT - 8.0, 9.0), Anchor::End, "", "0");
        for shade in 0..SHADES {
            svg.cells(&[(LEFT + 6.0 * shade as f64, 4.0)], (6.0, 10.0), &self.colour(shade));
        }
        let more = if highest(&self.rows) > Some(self.darkest) { " or more" } else { "" };
        let label = (self.format)(self.darkest) + more;
        svg.text((LEFT + 6.0 * SHADES as f64 + 8.0, 9.0), Anchor::Start, "", &label);
        svg.finish()
    }

    fn draw_cells(&self, svg: &mut Svg, across: f64, down: f64) {
        let (rows, columns) = (self.rows.len(), self.rows[0].1.len());
        let (tall, wide) = (rows.div_ceil(MAX_CELLS[0]), columns.div_ceil(MAX_CELLS[1]));
        let size = (across * wide as f64, down * tall as f64);
        let mut by_shade = vec![Vec::new(); SHADES];
        for row in (0..rows).step_by(tall) {
            for column in (0..columns).step_by(wide) {
                let block = self.rows[row..].iter().take(tall);
                let block = block.flat_map(|(_, values)| values[column..].iter().take(wide));
                let value = block.copied().fold(0.0, f64::max);
                let shade =
                    ((value / self.darkest).min(1.0) * (SHADES - 1) as f64).round() as usize;
                let (x, y) = (LEFT + column as f64 * across, TOP + row as f64 * down);
                if rows * columns > MAX_TIPS {
                    by_shade[shade].push((x, y));
                    continue;
                }
                let ([row_name, column_name], value) = (self.names, (self.format)(value));
                let tip =
                    format!("{row_name} {}, {column_name} {column}: {value}", self.rows[row].0);
                svg.rect([x, y, size.0, size.1], &self.colour(shade), &tip);
                if size.0 >= 70.0 && size.1 >= 20.0 && self.rings.is_empty() {
                    let ink = if shade > SHADES / 2 { "light" } else { "" };
                    svg.text((x + size.0 / 2.0, y + size.1 / 2.0), Anchor::Middle, ink, &value);
                }
            }
        }
        for (shade, corners) in by_shade.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
            svg.cells(corners, size, &self.colour(shade));
        }
    }
}
