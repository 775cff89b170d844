//! Which rules' operators and annotations are open on a thread at each moment.

use std::ops::Range;

use crate::report::rules::RuleSet;

/// A track's operators and annotations, each with the rules that name it.
pub(super) type Ranges = Vec<(Range<f64>, RuleSet)>;

/// Each moment at which the open ranges change, in order, and the rules that they then meet.
pub(super) struct OpenRanges(Vec<(f64, RuleSet)>);

impl OpenRanges {
    pub fn new(ranges: Ranges) -> Self {
        let both = |(time, set): (Range<f64>, _)| [(time.start, set, 1), (time.end, set, -1)];
        let mut edges = Vec::from_iter(ranges.into_iter().flat_map(both));
        edges.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut depths = [0_i32; RuleSet::BITS as usize];
        let open_after = |(time, set, change): (f64, RuleSet, i32)| {
            let mut open = 0;
            for (bit, depth) in depths.iter_mut().enumerate() {
                *depth += change * (set >> bit & 1) as i32;
                open |= RuleSet::from(*depth > 0) << bit;
            }
            (time, open)
        };
        Self(edges.into_iter().map(open_after).collect())
    }

    pub fn at(&self, time: f64) -> RuleSet {
        self.0[..self.0.partition_point(|edge| edge.0 <= time)].last().map_or(0, |edge| edge.1)
    }
}
