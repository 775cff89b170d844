//! Adds up one device's kernels, in all and by step.

use std::collections::BTreeMap;
use std::ops::Range;

use super::context::{Context, StepId};
use super::intervals::Intervals;
use super::spool::Record;
use crate::Activity;
use crate::report::digest::{Digest, ExpertWork, MAX_STEPS, StepWork};
use crate::report::part::Part;
use crate::report::roster::Fingerprint;

/// One device's kernels so far.
#[derive(Default)]
pub(super) struct Tally {
    pub digest: Digest,
    fingerprint: Fingerprint,
    /// The process whose steps it follows.
    process: Option<u64>,
    steps: BTreeMap<StepId, (StepWork, Vec<Range<f64>>)>,
    pub all_to_all: Vec<Range<f64>>,
}

impl Tally {
    pub fn add(
        &mut self,
        kernel: &Record,
        part: Part,
        step: Option<StepId>,
        context: &Context<'_>,
    ) {
        let time = kernel.time();
        let all_to_all = (part == Part::AllToAll).then(|| time.clone());
        self.fingerprint.add(kernel.start, kernel.us);
        self.all_to_all.extend(all_to_all.clone());
        let own_process = context.process_of(kernel);
        self.process = step.map(|step| step.0).or(self.process).or(Some(own_process));
        let Some((process, index)) = step else { return };
        let (work, exchanges) = self.steps.entry((process, index)).or_insert_with(|| {
            let kind = context.steps[&process].all[index].kind;
            (StepWork { kind, time: time.clone(), ..StepWork::default() }, Vec::new())
        });
        work.parts[part] += kernel.us;
        work.time = work.time.start.min(time.start)..work.time.end.max(time.end);
        exchanges.extend(all_to_all);
    }

    pub fn finish(
        mut self,
        cover: &Intervals,
        context: &Context<'_>,
        base_us: f64,
    ) -> (Digest, Fingerprint) {
        let steps = self.process.and_then(|process| context.steps.get(&process));
        self.digest.step_count = steps.map_or(0, |steps| steps.count(self.steps.len()));
        for (mut work, exchanges) in self.steps.into_values() {
            self.digest.annotated_us += work.parts.total();
            if self.digest.annotated_steps.len() < MAX_STEPS {
                let experts = ExpertWork { us: work.parts[Part::Experts], rows: None, used: None };
                work.layers.insert(None, experts);
                work.other_us = work.parts.of(Activity::Work);
                work.overlap = Some(Intervals::union(exchanges).behind(cover));
                work.time = work.time.start + base_us..work.time.end + base_us;
                self.digest.annotated_steps.push(work);
            }
        }
        (self.digest, self.fingerprint)
    }
}
