//! Sets of moments, for the time in which two kinds of kernel run together.

use std::ops::Range;

use crate::report::digest::Overlap;

/// In order, and apart.
pub(super) struct Intervals(Vec<Range<f64>>);

impl Intervals {
    pub fn union(mut all: Vec<Range<f64>>) -> Self {
        all.sort_unstable_by(|a, b| a.start.total_cmp(&b.start));
        all.dedup_by(|later, earlier| {
            let is_joined = later.start <= earlier.end;
            if is_joined {
                earlier.end = earlier.end.max(later.end);
            }
            is_joined
        });
        Self(all)
    }

    /// Those that share time with `time`.
    pub fn meeting(&self, time: &Range<f64>) -> &[Range<f64>] {
        let later = &self.0[self.0.partition_point(|it| it.end <= time.start)..];
        &later[..later.partition_point(|it| it.start < time.end)]
    }

    /// How much of this time `cover` hides.
    pub fn behind(&self, cover: &Self) -> Overlap {
        let mut overlap = Overlap::default();
        for time in &self.0 {
            let shared = |it: &Range<f64>| it.end.min(time.end) - it.start.max(time.start);
            let hidden_us: f64 = cover.meeting(time).iter().map(shared).sum();
            overlap += Overlap { hidden_us, exposed_us: time.end - time.start - hidden_us };
        }
        overlap
    }
}
