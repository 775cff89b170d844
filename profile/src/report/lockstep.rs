//! Finds the steps that ranks took together. Another engine's annotations do not number them.

use moeity_core::PassKind;

use super::digest::{Digest, StepWork};
use super::summary::Run;

/// Each step that all ranks have: its kind, and each rank's work.
pub(super) fn steps(run: &Run<'_>) -> Vec<(PassKind, Vec<StepWork>)> {
    let is_covered = |it: &&Digest| 2.0 * it.annotated_us >= it.operations.total_us(|_| true);
    let ranks = Vec::from_iter(run.ranks.values().map(|digest| &digest.annotated_steps[..]));
    let fewest = ranks.iter().min_by_key(|steps| steps.len());
    let Some(&fewest) = fewest.filter(|_| run.ranks.values().all(is_covered)) else {
        return Vec::new();
    };
    let kinds = |steps: &[StepWork]| Vec::from_iter(steps.iter().map(|step| step.kind));
    let in_order = |at: usize| ranks.iter().map(|steps| steps[at].clone()).collect();
    let at_one_time = |step: &StepWork| {
        let middle = step.time.start.midpoint(step.time.end);
        ranks.iter().map(|steps| running_at(steps, middle).cloned()).collect()
    };
    // Order needs no common clock, but holds only if the captures began and ended together.
    let together: Vec<Vec<StepWork>> = match ranks.iter().all(|it| kinds(it) == kinds(fewest)) {
        true => (0..fewest.len()).map(in_order).collect(),
        false => fewest.iter().filter_map(at_one_time).collect(),
    };
    // With data-parallel attention, one rank's prompt is work for every rank's experts.
    let kind = |step: &[StepWork]| {
        let is_present = |kind: &PassKind| step.iter().any(|work| work.kind == *kind);
        [PassKind::Prefill, PassKind::Decode].into_iter().find(is_present).unwrap_or_default()
    };
    together.into_iter().map(|step| (kind(&step), step)).collect()
}

fn running_at(steps: &[StepWork], time: f64) -> Option<&StepWork> {
    let begun = &steps[..steps.partition_point(|step| step.time.start <= time)];
    begun.last().filter(|step| time <= step.time.end)
}
