//! What was recorded, as plain data. Times are nanoseconds since 1970.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use moeity_core::{PassKind, Shape};

use crate::{Activity, Capability};

/// One rank's steps.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Trace {
    /// The rank that recorded it.
    pub rank: usize,
    /// How many ranks there are.
    pub ranks: usize,
    /// The backend's name, such as `cuda`.
    pub backend: String,
    /// The device's name.
    pub device: String,
    /// Oldest first.
    pub steps: Vec<StepTrace>,
    /// Spans that found no room.
    pub lost: u64,
    /// What was asked for, and is not here.
    pub missing: Vec<Capability>,
    /// The smallest step that the clock was seen to take.
    pub resolution_ns: u64,
    /// How far the times may be from this host's clock.
    pub clock_error_ns: u64,
    /// How far the times may be from the first rank's, once [`align`](crate::align) has bounded it.
    pub alignment_error_ns: Option<u64>,
}

/// One step. It displays as one line, with each tag's total time.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepTrace {
    /// How many steps the profiler had seen before, recorded or not.
    pub number: u64,
    /// What the engine was doing.
    pub kind: PassKind,
    /// When the device ran it.
    pub time: Range<u64>,
    /// When the host queued it.
    pub queued: Range<u64>,
    /// In the order in which they began.
    pub spans: Vec<Span>,
}

/// A tagged stretch of a stream's work.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// Its tag.
    pub tag: Arc<str>,
    /// The model's layer.
    pub layer: Option<usize>,
    /// What it does.
    pub activity: Activity,
    /// How many spans are around it.
    pub depth: usize,
    /// When the device ran it.
    pub time: Range<u64>,
    /// When the host queued it; `None` in a replayed graph.
    pub queued: Option<Range<u64>>,
    /// Its input. For experts, the rows are those that the device counted.
    pub shape: Option<Shape>,
    /// The rows that its experts got.
    pub rows: Option<u64>,
    /// The experts that got any.
    pub experts_used: Option<u64>,
    /// The bytes that it moves, or 0 if that is unknown.
    pub bytes: u64,
    /// Its floating-point operations, likewise.
    pub flops: u64,
}

/// The durations of one tag's spans in one layer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SpanStatistics {
    /// The tag.
    pub tag: Arc<str>,
    /// The layer.
    pub layer: Option<usize>,
    /// How many spans there were.
    pub count: usize,
    /// Their mean.
    pub mean: Duration,
    /// The least that half of them do not exceed.
    pub median: Duration,
    /// The least that 99% of them do not exceed.
    pub p99: Duration,
    /// The longest.
    pub max: Duration,
}

pub(crate) fn length(time: &Range<u64>) -> u64 {
    time.end.saturating_sub(time.start)
}

impl Span {
    /// Its time on the device.
    pub fn duration(&self) -> Duration {
        Duration::from_nanos(length(&self.time))
    }
}

impl Trace {
    /// Figures for each tag and layer, in that order.
    pub fn statistics(&self) -> Vec<SpanStatistics> {
        let mut groups = BTreeMap::<_, Vec<Duration>>::new();
        for span in self.steps.iter().flat_map(|step| &step.spans) {
            groups.entry((&span.tag, span.layer)).or_default().push(span.duration());
        }
        let figures = |((tag, layer), mut times): ((&Arc<str>, _), Vec<Duration>)| {
            times.sort_unstable();
            let count = times.len();
            let [median, p99, max] = [50, 99, 100].map(|p| times[(count * p).div_ceil(100) - 1]);
            let total: u128 = times.iter().map(Duration::as_nanos).sum();
            let mean = Duration::from_nanos((total / count as u128) as u64);
            SpanStatistics { tag: tag.clone(), layer, count, mean, median, p99, max }
        };
        groups.into_iter().map(figures).collect()
    }
}

impl StepTrace {
    /// Each tag's total time over all layers, in the order in which the tags first came.
    pub fn durations(&self) -> Vec<(&str, Duration)> {
        let (mut totals, mut places) = (Vec::new(), HashMap::new());
        for span in &self.spans {
            let place = *places.entry(&*span.tag).or_insert(totals.len());
            if place == totals.len() {
                totals.push((&*span.tag, Duration::ZERO));
            }
            totals[place].1 += span.duration();
        }
        totals
    }
}

impl fmt::Display for StepTrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Profile execute duration [{}]:", kind_name(self.kind))?;
        self.durations().into_iter().try_for_each(|(tag, time)| {
            write!(f, " [{}]:{:.2}ms", printable(tag), time.as_secs_f64() * 1e3)
        })
    }
}

pub(crate) fn kind_name(kind: PassKind) -> &'static str {
    match kind {
        PassKind::Prefill => "Prefill",
        PassKind::Decode => "Decode",
        _ => "Step",
    }
}

/// `text` with its control characters spelled out, so that it cannot steer a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { shown.extend(letter.escape_default()) } else { shown.push(letter) }
    }
    shown
}
