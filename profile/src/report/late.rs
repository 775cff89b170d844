//! Ranks that take longer than their load explains.
//!
//! Ranks are compared in each step and layer, and a rank must be late in most steps, so that neither
//! a cold first step nor a pause of the machine makes a finding.

use std::collections::{BTreeMap, BTreeSet};

use moeity_core::PassKind;

use super::digest::{Digest, ExpertWork, StepWork};
use super::summary::{Run, mean};
use super::text::{brief, duration};
use super::{Cause, Finding, lockstep};
use crate::Activity;
use crate::window::phase_name;

/// The share by which a rank must be late in half of the steps. In three quarters, half as much.
const LATE: f64 = 0.2;
/// Less than this in a step is within a launch's jitter.
const LEAST_EXCESS_US: f64 = 10.0;
const LEAST_STEPS: usize = 3;
/// A rank is held to this many ranks on each side of it, in the order of their rows.
const NEIGHBOURS: usize = 2;

/// A rank's time in one step beyond what was expected of it, and what that is measured against.
#[derive(Clone, Copy)]
struct Excess {
    us: f64,
    of_us: f64,
}

/// By step and rank. A rank has none in a step in which it lacks the work.
type Table = Vec<Vec<Option<Excess>>>;

/// Steps that are judged together, each with every rank's work, and the phase that they are of.
type Group = (Option<&'static str>, Vec<Vec<StepWork>>);

pub(super) fn findings(run: &Run<'_>, hot: &[Finding], notes: &mut Vec<String>) -> Vec<Finding> {
    if run.ranks.len() < 2 {
        return Vec::new();
    }
    let groups = match run.ranks.values().all(|digest| !digest.steps.is_empty()) {
        true => own_steps(run, notes),
        false => annotated_steps(run, notes),
    };
    let judge = |(phase, steps): &Group| among(run, steps, *phase, hot);
    let findings: Vec<_> = groups.iter().flat_map(judge).collect();
    let mut headers = run.ranks.values().filter_map(|digest| digest.header.as_ref());
    if !findings.is_empty() && headers.any(|header| header.backend == "cpu") {
        notes.push("On the CPU, ranks that share a core look like slow devices.".to_owned());
    }
    findings
}

fn own_steps(run: &Run<'_>, notes: &mut Vec<String>) -> Vec<Group> {
    let steps = shared_steps(run);
    if steps.len() < LEAST_STEPS {
        notes.push(format!("It takes {LEAST_STEPS} steps to tell a slow device from noise."));
        return Vec::new();
    }
    vec![(None, steps)]
}

/// Another engine's steps with prefill and decode apart, or else one mean step.
fn annotated_steps(run: &Run<'_>, notes: &mut Vec<String>) -> Vec<Group> {
    let (mut all, mut groups, mut too_few) = (lockstep::steps(run), Vec::new(), Vec::new());
    for (work, &rank) in all.iter_mut().flat_map(|(_, step)| step.iter_mut().zip(run.ranks.keys()))
    {
        work.layers.values_mut().for_each(|experts| experts.rows = run.total_rows(rank));
    }
    for kind in [PassKind::Prefill, PassKind::Decode, PassKind::Untagged] {
        let steps = Vec::from_iter(all.extract_if(.., |step| step.0 == kind).map(|step| step.1));
        match steps.len() {
            0 => {}
            LEAST_STEPS.. => groups.push((phase_name(kind), steps)),
            _ => too_few.extend(phase_name(kind)),
        }
    }
    if groups.is_empty() {
        if run.ranks.values().any(|digest| !digest.annotated_steps.is_empty()) {
            notes.push(format!(
                "The ranks share fewer than {LEAST_STEPS} steps of a kind, so they are judged by \
                 their totals."
            ));
        }
        return vec![(None, vec![averages(run)])];
    }
    let note =
        |phase| format!("It takes {LEAST_STEPS} {phase} steps to judge the ranks in {phase}.");
    notes.extend(too_few.into_iter().map(note));
    groups
}

fn among(
    run: &Run<'_>,
    steps: &[Vec<StepWork>],
    phase: Option<&'static str>,
    hot: &[Finding],
) -> Vec<Finding> {
    let unit = phase.map_or(run.unit().to_owned(), |phase| format!(" a {phase} step"));
    let layers: BTreeSet<_> = steps.iter().flatten().flat_map(|work| work.layers.keys()).collect();
    let in_layer = |layer| steps.iter().map(|step| expert_excess(step, layer)).collect();
    let experts: Vec<Table> = layers.into_iter().map(in_layer).collect();
    let others: [Table; 1] = [steps.iter().map(|step| other_excess(step)).collect()];

    let finding = |(index, (&rank, &digest)): (usize, (&usize, &&Digest))| {
        if let Some((us, share)) = persistent(&experts, index) {
            return Some(Finding { phase, ..in_experts(run, rank, us, 1.0 + share, &unit) });
        }
        let (us, _) = persistent(&others, index)?;
        let has_experts = digest.operations.total_us(|it| it == Activity::Experts) > 0.0;
        // The experts may be among the kernels whose names we do not know.
        if !has_experts && hot.iter().any(|finding| finding.rank == rank) {
            return None;
        }
        let (cause, outside) = match has_experts {
            true => (Cause::OtherWork, " outside its experts"),
            false => (Cause::Unknown, ""),
        };
        let (name, extra) = (brief(worst_operation(run, digest)?, 80), duration(us));
        let message = format!("Rank {rank} is late{outside}, by {extra}{unit}: most in {name}.");
        Some(Finding { rank, cause, phase, excess_us: Some(us), experts: Vec::new(), message })
    };
    run.ranks.iter().enumerate().filter_map(finding).collect()
}

fn in_experts(run: &Run<'_>, rank: usize, us: f64, slower: f64, unit: &str) -> Finding {
    let (cause, verdict, measure, advice) = match run.total_rows(rank) {
        Some(_) => (
            Cause::SlowDevice,
            "has a slow device",
            "their load explains",
            "Look at its clocks, and at what else runs on it",
        ),
        None => {
            (Cause::Unknown, "is late", "the others'", "A recording of expert load would tell why")
        }
    };
    let extra = duration(us);
    let message = format!(
        "Rank {rank} {verdict}: its experts take {slower:.2}× as long as {measure}, \
         {extra} more{unit}. {advice}."
    );
    Finding { rank, cause, phase: None, excess_us: Some(us), experts: Vec::new(), message }
}

/// Each step that all ranks have, with each rank's work.
fn shared_steps(run: &Run<'_>) -> Vec<Vec<StepWork>> {
    let numbers: BTreeSet<_> = run.ranks.values().flat_map(|digest| digest.steps.keys()).collect();
    let of_rank = |number, rank: usize, digest: &Digest| {
        let mut step = digest.steps.get(number)?.clone();
        for (layer, work) in step.layers.iter_mut().filter(|(_, work)| work.rows.is_none()) {
            let recorded = run.rows.get(layer).and_then(|by_rank| by_rank.get(&rank).copied());
            work.rows = recorded.or_else(|| run.total_rows(rank));
        }
        Some(step)
    };
    let step =
        |number| run.ranks.iter().map(|(&rank, digest)| of_rank(number, rank, digest)).collect();
    numbers.into_iter().filter_map(step).collect()
}

/// One mean step, for traces whose kernels do not say which step they are of.
fn averages(run: &Run<'_>) -> Vec<StepWork> {
    let average = |(&rank, digest): (&usize, &&Digest)| {
        let time_of =
            |activity| digest.operations.total_us(|it| it == activity) / run.divisor(digest);
        let work =
            ExpertWork { us: time_of(Activity::Experts), rows: run.total_rows(rank), used: None };
        let layers = BTreeMap::from([(None, work)]);
        StepWork { other_us: time_of(Activity::Work), layers, ..StepWork::default() }
    };
    run.ranks.iter().map(average).collect()
}

/// Each rank's experts against those of the ranks whose load is most like its own.
fn expert_excess(step: &[StepWork], layer: &Option<usize>) -> Vec<Option<Excess>> {
    let work_of = |(index, work): (usize, &StepWork)| Some((index, *work.layers.get(layer)?));
    let mut ranks: Vec<_> = step.iter().enumerate().filter_map(work_of).collect();
    ranks.sort_by(|(_, a), (_, b)| a.rows.unwrap_or(0.0).total_cmp(&b.rows.unwrap_or(0.0)));
    let mut excess = vec![None; step.len()];
    for (place, &(index, own)) in ranks.iter().enumerate() {
        let near = ranks.iter().take(place + NEIGHBOURS + 1).skip(place.saturating_sub(NEIGHBOURS));
        let peers = near.filter(|(peer, _)| *peer != index);
        let bounds = peers.filter_map(|(_, peer)| longest_explained(own, *peer));
        let expected = quantile(bounds, 0.5).unwrap_or(own.us);
        excess[index] = Some(Excess { us: own.us - expected, of_us: expected });
    }
    excess
}

/// The longest that `own` could take on the device of `peer`. Time is some mix of a fixed part, one
/// for each row and one for each expert's weights, so it grows no faster than the fastest of them.
fn longest_explained(own: ExpertWork, peer: ExpertWork) -> Option<f64> {
    let growth = [own.rows.zip(peer.rows), own.used.zip(peer.used)].into_iter().flatten();
    let growth = growth.map(|(own, peer)| own / peer).fold(1.0, f64::max);
    Some(peer.us * growth).filter(|us| us.is_finite() && *us > 0.0)
}

/// Each rank's other work against the middle rank's, as a share of all that rank's work.
fn other_excess(step: &[StepWork]) -> Vec<Option<Excess>> {
    let middle = |time: fn(&StepWork) -> f64| quantile(step.iter().map(time), 0.5).unwrap_or(0.0);
    let usual = middle(|work| work.other_us);
    let of_us = usual + middle(|work| work.layers.values().map(|layer| layer.us).sum());
    step.iter().map(|work| Some(Excess { us: work.other_us - usual, of_us })).collect()
}

/// A rank's median excess over all `parts` and its share, if the rank is late in most steps.
fn persistent(parts: &[Table], index: usize) -> Option<(f64, f64)> {
    let (mut usual, mut low, mut whole) = (0.0, 0.0, 0.0);
    for table in parts {
        let steps = table.iter().filter_map(|step| step[index]).filter(|it| it.of_us > 0.0);
        let shares = steps.clone().map(|step| step.us / step.of_us);
        let of_us = quantile(steps.map(|step| step.of_us), 0.5).unwrap_or(0.0);
        usual += of_us * quantile(shares.clone(), 0.5).unwrap_or(0.0);
        low += of_us * quantile(shares, 0.25).unwrap_or(0.0);
        whole += of_us;
    }
    let is_late = usual >= LEAST_EXCESS_US.max(LATE * whole) && low >= LATE / 2.0 * whole;
    is_late.then_some((usual, usual / whole))
}

/// The value that has `share` of them below it. The median of two is the lower, so that of two
/// ranks the faster is the measure.
fn quantile(values: impl Iterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let middle = values.len().checked_sub(1)? / 2;
    Some(values[((values.len() as f64 * share) as usize).min(middle)])
}

/// The work in which a rank is furthest above the mean rank.
fn worst_operation<'a>(run: &Run<'_>, digest: &'a Digest) -> Option<&'a str> {
    let time_of = |digest: &Digest, name: &str| {
        digest.operations.0.get(name).map_or(0.0, |it| it.us.of(Activity::Work))
            / run.divisor(digest)
    };
    let work = digest.operations.0.iter().filter(|(_, it)| it.us.of(Activity::Work) > 0.0);
    let lead =
        |name: &str| time_of(digest, name) - mean(run.ranks.values().map(|it| time_of(it, name)));
    let leads = work.map(|(name, _)| (lead(name), name.as_str()));
    leads.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
