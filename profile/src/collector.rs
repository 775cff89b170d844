//! From marks to a trace. It runs on whichever thread collects.

use std::sync::{Arc, Mutex};

use moeity_core::timeline::{Mark, Ring};
use moeity_core::{DType, Result};

use crate::clock::{Calibrator, Conversion, unix_ns};
use crate::options::ExpertSize;
use crate::payload::{Action, Label};
use crate::tags::Tags;
use crate::{Activity, Span, StepTrace, Trace, lock};

#[derive(Debug)]
pub(crate) struct Collector {
    pub ring: Arc<Ring>,
    /// `None` if marks have the host's clock.
    pub calibrator: Option<Calibrator>,
    pub expert: Option<ExpertSize>,
    /// What every trace starts from.
    pub blank: Trace,
    pub known_tags: Vec<Arc<str>>,
}

impl Collector {
    /// Takes the steps that the device has finished.
    pub fn take(&mut self, tags: &Mutex<Tags>) -> Result<Trace> {
        let (marks, lost) = self.ring.take();
        let mut trace = Trace { lost, ..self.blank.clone() };
        if marks.is_empty() {
            return Ok(trace);
        }
        let clock = self.calibrator.as_mut().map_or(Ok(Conversion::HOST), Calibrator::advance)?;
        (trace.clock_error_ns, trace.resolution_ns) = (clock.error_ns, clock.resolution_ns);
        lock(tags).update(&mut self.known_tags);

        let (mut step, mut open) = (StepTrace::default(), Vec::<usize>::new());
        let mut now = 0;
        for mark in &marks {
            // A device's clock may step back a little, and spans must still nest.
            now = clock.unix_ns(mark.ticks).max(now);
            let (action, queued) = Action::decode(mark.payload);
            let queued = if self.calibrator.is_some() { queued.map(unix_ns) } else { Some(now) };
            if let Some(ended) = open.pop_if(|_| matches!(action, Action::Next(_) | Action::End)) {
                end(&mut step.spans[ended], now, queued);
            }
            match action {
                Action::OpenStep(number, kind) => {
                    let queued = queued.unwrap_or(now);
                    let (time, queued, spans) = (now..now, queued..queued, Vec::new());
                    step = StepTrace { number, kind, time, queued, spans };
                    open.clear();
                }
                Action::Begin(label) | Action::Next(label) => {
                    let around = open.last().map(|&index| &step.spans[index]);
                    let span = Span {
                        time: now..now,
                        queued: queued.map(|queued| queued..queued),
                        ..self.describe(label, mark, around)
                    };
                    open.push(step.spans.len());
                    step.spans.push(span);
                }
                Action::End => {}
                Action::CloseStep => {
                    (step.time.end, step.queued.end) = (now, queued.unwrap_or(now));
                    // Their ends found no room.
                    trace.lost += open.len() as u64;
                    while let Some(index) = open.pop() {
                        step.spans.remove(index);
                        step.spans[index..].iter_mut().for_each(|inner| inner.depth -= 1);
                    }
                    trace.steps.push(std::mem::take(&mut step));
                }
            }
        }
        Ok(trace)
    }

    fn describe(&self, label: Label, mark: &Mark, around: Option<&Span>) -> Span {
        let mut span = Span {
            tag: self.known_tags.get(label.tag as usize).cloned().unwrap_or_default(),
            layer: label.layer.map(usize::from).or(around.and_then(|around| around.layer)),
            activity: match (label.activity, around) {
                (Activity::Work, Some(around)) => around.activity,
                (own, _) => own,
            },
            depth: around.map_or(0, |around| around.depth + 1),
            shape: label.shape,
            bytes: label.bytes as u64,
            flops: label.flops as u64,
            ..Span::default()
        };
        if label.has_counts {
            let (rows, experts) = (u64::from(mark.rows), u64::from(mark.experts));
            (span.rows, span.experts_used) = (Some(rows), Some(experts));
            span.shape = label.shape.map(|(dtype, _, cols)| (dtype, rows as usize, cols));
            if let Some(size) = self.expert.filter(|_| span.bytes == 0) {
                let activations = label.shape.map_or(DType::BF16, |shape| shape.0);
                (span.bytes, span.flops) = size.cost(rows, experts, activations);
            }
        }
        span
    }
}

fn end(span: &mut Span, now: u64, queued: Option<u64>) {
    span.time.end = now;
    span.queued = span.queued.take().zip(queued).map(|(began, ended)| began.start..ended);
}
