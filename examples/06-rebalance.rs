//! Records expert load, replans, and changes the tables in place. Here every rank sees every token.

use moeity::balance::{Load, Planner, Statistics, copies};
use moeity::*;

/// Expert 2 is hot.
const IDS: [i32; 12] = [2, 2, 2, 2, 2, 2, 2, 2, 0, 1, 3, 3];

/// Runs a step on each rank, and returns the load that they record.
fn step(moe: &Moe, stream: &Stream, ranks: &mut [(Replicas, Recorder)]) -> Result<Recording> {
    let mut all = Recording::new(1, 4, 6, ranks.len())?;
    for (replicas, recorder) in ranks {
        let sort = Sort::new(Layout::sorted()).replicas(replicas, 0).record(recorder.layer(0));
        moe.sort(stream, View::new(&IDS, IDS.len(), 1)?, None, sort)?;
        all.merge(&recorder.snapshot()?)?;
        recorder.reset()?;
    }
    println!("rows on each rank: {:?}", all.totals.by_rank);
    Ok(all)
}

fn main() -> Result<()> {
    let (stream, spec) = (&backend::cpu()?.stream()?, Spec::new(4, 1).local_experts(3));
    let (moe, first) =
        (Moe::plan(stream.backend(), &spec)?, Placement::trivial(Topology::new(2, 6)?, 1, 4)?);
    let mut ranks = Vec::new();
    for rank in 0..2 {
        let mut recorder =
            Recorder::new(stream, &RecorderSpec::new(&spec, 1).rank(rank, 2).expert_slots(6))?;
        recorder.start()?;
        ranks.push((Replicas::new(stream, &first, rank)?, recorder));
    }

    let load = Load::of(&step(&moe, stream, &mut ranks)?)?;
    let plan = Planner::new(first.topology()).replan(&load, &first)?;
    for copy in copies(&first, &plan.placement)? {
        println!("the engine copies expert {} from {:?} to {:?}", copy.expert, copy.from, copy.to);
    }
    ranks.iter_mut().try_for_each(|(replicas, _)| replicas.update(&plan.placement))?;

    let after = Statistics::of(&step(&moe, stream, &mut ranks)?)?;
    assert_eq!(after.imbalance(), Some(1.0));
    Ok(())
}
