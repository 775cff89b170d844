//! The rows that one layer could end with, each with its moves and its peak.

use super::descent::Descent;
use super::layer::{Layer, Row};
use super::moves::keep_slots;

/// Pairs of slots that one descent may examine.
const DESCENT_PAIRS: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(super) struct Point {
    pub moves: usize,
    pub peak: f64,
    path: usize,
    changes: usize,
}

/// A row and changes to it, which take less room than the row after each.
struct Path {
    start: Row,
    changes: Vec<(usize, u32)>,
}

pub(crate) struct Options<'a> {
    layer: &'a Layer,
    old: &'a [u32],
    paths: Vec<Path>,
    pub(super) points: Vec<Point>,
}

impl<'a> Options<'a> {
    pub fn new(layer: &'a Layer, old: &'a [u32]) -> Self {
        Self { layer, old, paths: Vec::new(), points: Vec::new() }
    }

    /// Adds each row on the way down to each of `ceilings` in turn.
    pub fn explore(&mut self, descent: Descent<'a>, ceilings: &[f64]) {
        let mut descent = descent.counting_from(self.old);
        let start = descent.row().to_vec();
        let mut row = start.clone();
        let moves = keep_slots(self.layer, self.old, &mut row.clone());
        let peak = |descent: &Descent| descent.peak().max(self.layer.floor());
        let mut point = Point { moves, peak: peak(&descent), path: self.paths.len(), changes: 0 };
        self.points.push(point);
        let mut steps = 0..descent.steps_within(DESCENT_PAIRS).min(2 * start.len());
        for &ceiling in ceilings.iter().filter(|_| self.layer.has_load) {
            while steps.next().is_some() && descent.step(ceiling) {
                for &(slot, expert) in &descent.changes()[point.changes..] {
                    let rank = self.layer.topology.rank_of(slot);
                    let slots = self.layer.slots_of(rank..rank + 1);
                    let is_new = |row: &[u32], expert: u32| {
                        !self.old[slots.clone()].contains(&expert)
                            && !row[slots.clone()].contains(&expert)
                    };
                    point.moves += usize::from(is_new(&row, expert));
                    let gone = std::mem::replace(&mut row[slot], expert);
                    point.moves -= usize::from(is_new(&row, gone));
                }
                (point.peak, point.changes) = (peak(&descent), descent.changes().len());
                self.points.push(point);
            }
        }
        self.paths.push(Path { start, changes: descent.changes().to_vec() });
    }

    pub fn lowest_peak(&self) -> f64 {
        self.points.iter().map(|point| point.peak).fold(f64::INFINITY, f64::min)
    }

    /// Drops the rows whose peak is above `peak`.
    pub fn keep_below(&mut self, peak: f64) {
        self.points.retain(|point| point.peak <= peak);
    }

    /// Orders the points by moves, and keeps those that are better than every cheaper one.
    pub(super) fn keep_efficient(&mut self) {
        self.points.sort_by(|a, b| a.moves.cmp(&b.moves).then(a.peak.total_cmp(&b.peak)));
        self.points.dedup_by(|later, kept| later.peak > kept.peak - 1e-9);
    }

    pub(super) fn row(&self, point: Point) -> Row {
        let Path { start, changes } = &self.paths[point.path];
        let mut row = start.clone();
        changes[..point.changes].iter().for_each(|&(slot, expert)| row[slot] = expert);
        row
    }

    pub(super) fn has_load(&self) -> bool {
        self.layer.has_load
    }
}
