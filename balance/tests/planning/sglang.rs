use fastrand::Rng;
use moeity_balance::{DispatchPolicy, Load, Planner};
use moeity_core::Placement;
use serde::Deserialize;

use crate::support::*;

#[derive(Deserialize)]
struct Answer {
    ranks: usize,
    nodes: usize,
    load: Vec<Vec<u64>>,
    map: Vec<Vec<u32>>,
    delivered: f64,
}

#[test]
fn the_reported_imbalance_is_what_sglangs_loader_delivers() {
    let answers = include_str!("../../../tests/data/load/static_choice.json");
    for Answer { ranks, nodes, load, map, delivered } in
        serde_json::from_str::<Vec<_>>(answers).unwrap()
    {
        let (topology, experts) = (topology(ranks, map[0].len(), nodes), load[0].len());
        let load = Load::from_counts(load.len(), experts, &load.concat()).unwrap();
        let placement = Placement::new(topology, experts, map.concat()).unwrap();
        let planner = Planner::new(topology).dispatch(DispatchPolicy::SglangStatic);
        assert_close(planner.imbalance(&load, &placement).unwrap(), delivered);
    }
}

#[test]
fn planning_for_the_rule_delivers_what_even_shares_promise() {
    for problem in [Problem::large(32, 4, None), Problem::large(32, 4, Some(8))] {
        let [load, _] = problem.drifting_load(&mut Rng::with_seed(6));
        let even = problem.planner().plan(&load).unwrap();
        let planner = problem.planner().dispatch(DispatchPolicy::SglangStatic);
        let plan = planner.plan(&load).unwrap();
        let unaware = planner.imbalance(&load, &even.placement).unwrap();
        assert!(unaware > even.imbalance * 1.03);
        assert!(plan.imbalance < even.imbalance * 1.002);

        // Layers in another order meet other shuffles.
        let rows = plan.placement.rows().rev().flatten().copied().collect();
        let reversed = Placement::new(problem.topology, 256, rows).unwrap();
        let load = Load::new(8, 256, load.rows().rev().flatten().copied().collect()).unwrap();
        // Replicas that are all on one node cannot do without the shuffle.
        let most = if problem.groups.is_some() { unaware } else { even.imbalance * 1.002 };
        assert!(planner.imbalance(&load, &reversed).unwrap() < most);
    }
}
