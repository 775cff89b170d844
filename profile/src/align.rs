//! Bringing ranks' clocks together, by what their exchanges prove.
//!
//! No rank leaves a layer's first dispatch before every rank has entered it. So each dispatch that
//! two ranks share bounds the difference of their clocks from both sides.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Activity, Trace};

/// Moves each trace onto the first one's clock, and sets [`Trace::alignment_error_ns`].
///
/// A clock that agrees with every dispatch is left alone. One that drifts is set at both ends of
/// the trace. A trace that shares no dispatch with the first stays as it is, with no stated error.
pub fn align(traces: &mut [Trace]) {
    let Some((first, others)) = traces.split_first_mut() else { return };
    first.alignment_error_ns = Some(0);
    let anchors = dispatches(first);
    for trace in others {
        let bounds = |(key, own): (_, Range<i128>)| {
            let anchor = anchors.get(&key)?;
            Some(Bounds {
                at: own.start,
                least: anchor.start - own.end,
                most: anchor.end - own.start,
            })
        };
        let mut all: Vec<_> = dispatches(trace).into_iter().filter_map(bounds).collect();
        all.sort_by_key(|bounds| bounds.at);
        let Some(whole) = Bounds::common(&all) else { continue };
        let third = all.len().div_ceil(3);
        let ends = Bounds::common(&all[..third]).zip(Bounds::common(&all[all.len() - third..]));
        let (early, late) = ends.filter(|_| whole.least > whole.most).unwrap_or((whole, whole));

        let (from, to) = (early.shift(), late.shift());
        let slope = (to - from) as f64 / (late.at - early.at).max(1) as f64;
        let shift = |at: i128| from + ((at - early.at) as f64 * slope.max(-0.5)) as i128;
        // Whatever a dispatch in between contradicts counts as error too.
        let misses = all.iter().map(|it| (it.least - shift(it.at)).max(shift(it.at) - it.most));
        let error = misses.chain([early.error(), late.error()]).max().unwrap_or(0);
        trace.alignment_error_ns = Some(error.clamp(0, u64::MAX.into()) as u64);
        for step in &mut trace.steps {
            let spans = step.spans.iter_mut();
            let spans = spans.flat_map(|span| span.queued.iter_mut().chain([&mut span.time]));
            for Range { start, end } in spans.chain([&mut step.time, &mut step.queued]) {
                for time in [start, end] {
                    let at = i128::from(*time);
                    *time = (at + shift(at)).clamp(0, u64::MAX.into()) as u64;
                }
            }
        }
    }
}

/// Each layer's first dispatch, by step and layer.
fn dispatches(trace: &Trace) -> BTreeMap<(u64, Option<usize>), Range<i128>> {
    let mut found = BTreeMap::new();
    for step in &trace.steps {
        for span in step.spans.iter().filter(|span| span.activity == Activity::Dispatch) {
            let time = span.time.start.into()..span.time.end.into();
            found.entry((step.number, span.layer)).or_insert(time);
        }
    }
    found
}

/// What must be added to a clock, around the time `at`.
#[derive(Clone, Copy)]
struct Bounds {
    at: i128,
    least: i128,
    most: i128,
}

impl Bounds {
    fn common(all: &[Self]) -> Option<Self> {
        Some(Self {
            at: all.get(all.len() / 2)?.at,
            least: all.iter().map(|bounds| bounds.least).max()?,
            most: all.iter().map(|bounds| bounds.most).min()?,
        })
    }

    fn shift(self) -> i128 {
        if (self.least..=self.most).contains(&0) { 0 } else { self.least.midpoint(self.most) }
    }

    fn error(self) -> i128 {
        (self.shift() - self.least).abs().max((self.most - self.shift()).abs())
    }
}
