//! What the analysis keeps of one rank's events. Its size is bounded, whatever the trace's.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use moeity_core::PassKind;
use serde::Serialize;

use super::part::{Part, Times};
use crate::Activity;
use crate::files::{Details, Header};

/// Operations with further names are added up under [`OTHERS`].
pub(super) const MAX_NAMES: usize = 16_384;
/// A longer name is cut.
const MAX_NAME_BYTES: usize = 1024;
/// Later steps count in the totals, but are not compared one by one.
pub(super) const MAX_STEPS: usize = 4096;
const MAX_POINTS: usize = 4096;
pub(super) const OTHERS: &str = "(others)";
const OUTSIDE: &str = "(outside spans)";

#[derive(Clone, Debug, Default)]
pub(super) struct Operation {
    pub calls: u64,
    /// By part, since one tag may be work here and waiting there. Without the operations inside.
    pub us: Times,
    longest_us: f64,
    /// Of the longest call.
    pub part: Part,
    /// Of the longest call that has one.
    pub shape: Option<String>,
    pub bytes: f64,
}

/// The routed experts of one layer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ExpertWork {
    pub us: f64,
    pub rows: Option<f64>,
    pub used: Option<f64>,
}

/// The time in which an all-to-all was running, with and without computation beside it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Overlap {
    pub hidden_us: f64,
    pub exposed_us: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct StepWork {
    pub kind: PassKind,
    pub parts: Times,
    /// Only in another profiler's trace: from its first kernel to its last, on the host's clock.
    pub time: Range<f64>,
    pub overlap: Option<Overlap>,
    /// The rank's own time, but for its experts.
    pub other_us: f64,
    pub layers: BTreeMap<Option<usize>, ExpertWork>,
}

/// Calls of about the same operations a byte.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Effort {
    pub calls: f64,
    pub us: f64,
    pub bytes: f64,
    pub flops: f64,
    pub used: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Digest {
    /// `None` for another profiler's trace.
    pub header: Option<Header>,
    /// Whether the operations are the host's, since the trace has no kernel.
    pub is_host_only: bool,
    pub step_count: u64,
    pub operations: Operations,
    /// Our own steps, by number.
    pub steps: BTreeMap<u64, StepWork>,
    /// Another engine's steps, in order.
    pub annotated_steps: Vec<StepWork>,
    /// The time of the kernels that are in any of those.
    pub annotated_us: f64,
    pub overlap: Option<Overlap>,
    /// How many ranks another engine says that it has.
    pub job_ranks: Option<usize>,
    /// Its place in expert parallelism, if its file's name says.
    pub expert_rank: Option<usize>,
    /// Over all steps.
    pub layers: BTreeMap<Option<usize>, ExpertWork>,
    /// By tag, layer and the power of two of the operations a byte.
    pub efforts: BTreeMap<(String, Option<usize>, i32), Effort>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Operations(pub BTreeMap<String, Operation>);

pub(super) fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}

impl Operations {
    pub fn entry(&mut self, name: &str) -> &mut Operation {
        let mut name = shortened(name);
        if !self.0.contains_key(name) {
            name = if self.0.len() >= MAX_NAMES { OTHERS } else { name };
            self.0.entry(name.to_owned()).or_default();
        }
        self.0.get_mut(name).expect("it was found or inserted")
    }

    pub fn times(&self) -> Times {
        self.0.values().map(|operation| operation.us).sum()
    }

    pub fn total_us(&self, wanted: impl Fn(Activity) -> bool) -> f64 {
        let times = self.times();
        Activity::ALL.into_iter().filter(|&it| wanted(it)).fold(0.0, |sum, it| sum + times.of(it))
    }

    pub fn absorb(&mut self, other: &Self) {
        other.0.iter().for_each(|(name, theirs)| self.entry(name).absorb(theirs));
    }
}

impl Operation {
    pub fn add(&mut self, part: Part, us: f64, shape: impl FnOnce() -> Option<String>) {
        self.note_call(part, us, shape);
        self.calls += 1;
        self.us[part] += us;
    }

    pub fn absorb(&mut self, other: &Self) {
        self.note_call(other.part, other.longest_us, || other.shape.clone());
        self.calls += other.calls;
        self.us += other.us;
        self.bytes += other.bytes;
    }

    /// Takes out the time of an operation inside one of its calls.
    pub fn subtract(&mut self, part: Part, us: f64) {
        self.us[part] = (self.us[part] - us).max(0.0);
    }

    pub fn total_us(&self) -> f64 {
        self.us.total()
    }

    fn note_call(&mut self, part: Part, us: f64, shape: impl FnOnce() -> Option<String>) {
        if us >= self.longest_us {
            (self.longest_us, self.part) = (us, part);
            self.shape = shape().or(self.shape.take());
        }
    }
}

impl AddAssign for Overlap {
    fn add_assign(&mut self, other: Self) {
        self.hidden_us += other.hidden_us;
        self.exposed_us += other.exposed_us;
    }
}

impl std::iter::Sum for Overlap {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|overlap| sum += overlap);
        sum
    }
}

impl ExpertWork {
    fn add(&mut self, other: Self) {
        let sum = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
        (self.rows, self.used) = (sum(self.rows, other.rows), sum(self.used, other.used));
        self.us += other.us;
    }
}

impl Effort {
    fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.us += other.us;
        self.bytes += other.bytes;
        self.flops += other.flops;
        self.used += other.used;
    }
}

impl Digest {
    /// One of our own steps or spans, which took `us` with all that is inside it.
    pub fn add_span(&mut self, name: &str, part: Part, us: f64, details: &Details) {
        let (activity, is_step) = (details.activity(), details.phase.is_some());
        let name = if is_step { OUTSIDE } else { details.tag(name) };
        let own_us = (us - details.inner_ns as f64 / 1e3).max(0.0);
        self.step_count += u64::from(is_step);
        let operation = self.operations.entry(name);
        let shape = |(dtype, rows, cols): &(String, _, _)| format!("{dtype:.16} [{rows}, {cols}]");
        operation.add(part, own_us, || details.shape.as_ref().map(shape));
        // With spans inside, its time here is not that of all its bytes.
        operation.bytes += if details.inner_ns == 0 { details.bytes as f64 } else { 0.0 };

        let [rows, used] = [details.rows, details.experts_used].map(|it| it.map(|it| it as f64));
        let work = ExpertWork { us: own_us, rows, used };
        let has_room = self.steps.len() < MAX_STEPS || self.steps.contains_key(&details.step);
        let mut step = has_room.then(|| self.steps.entry(details.step).or_default());
        if let Some(step) = &mut step {
            step.kind = details.kind().unwrap_or(step.kind);
            step.parts[part] += own_us;
        }
        if activity == Activity::Experts {
            let tables = step.iter_mut().map(|step| &mut step.layers).chain([&mut self.layers]);
            tables.for_each(|layers| layers.entry(details.layer).or_default().add(work));
        } else if let Some(step) = step.filter(|_| activity == Activity::Work) {
            step.other_us += own_us;
        }

        let (bytes, flops) = (details.bytes as f64, details.flops as f64);
        if bytes > 0.0 && flops > 0.0 && us >= 1e-3 {
            let key =
                (shortened(name).to_owned(), details.layer, (flops / bytes).log2().floor() as i32);
            if self.efforts.len() < MAX_POINTS || self.efforts.contains_key(&key) {
                let effort = Effort { calls: 1.0, us, bytes, flops, used: used.unwrap_or(0.0) };
                self.efforts.entry(key).or_default().add(effort);
            }
        }
    }

    /// A step that both have.
    pub fn shared_step(&self, other: &Self) -> Option<u64> {
        other.steps.keys().copied().find(|number| self.steps.contains_key(number))
    }

    /// Adds another window of the same rank.
    pub fn absorb(&mut self, other: Self) {
        match (self.is_host_only, other.is_host_only) {
            (false, true) => return,
            (true, false) => return *self = other,
            _ => {}
        }
        if let Some((ours, theirs)) = self.header.as_mut().zip(other.header) {
            ours.lost = ours.lost.saturating_add(theirs.lost);
        }
        self.step_count += other.step_count;
        self.operations.absorb(&other.operations);
        self.steps.extend(other.steps);
        self.annotated_steps.extend(other.annotated_steps);
        self.annotated_steps.sort_by(|a, b| a.time.start.total_cmp(&b.time.start));
        self.annotated_steps.truncate(MAX_STEPS);
        self.annotated_us += other.annotated_us;
        self.overlap = [self.overlap, other.overlap].into_iter().sum();
        other.layers.into_iter().for_each(|(key, it)| self.layers.entry(key).or_default().add(it));
        other
            .efforts
            .into_iter()
            .for_each(|(key, it)| self.efforts.entry(key).or_default().add(it));
    }
}
