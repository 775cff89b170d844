use fastrand::Rng;
use moeity_balance::{DispatchPolicy, Planner};
use moeity_core::Placement;

use crate::support::*;

const DISPATCHES: [DispatchPolicy; 2] = [DispatchPolicy::Even, DispatchPolicy::SglangStatic];

fn assert_keeps_slots(old: &Placement, new: &Placement) {
    for (old, new) in ranks(old).zip(ranks(new)) {
        for expert in old.iter().filter(|expert| new.contains(expert)) {
            assert!(old.iter().zip(new).any(|pair| pair == (expert, expert)), "{old:?} to {new:?}");
        }
    }
}

#[test]
fn replanning_our_own_plan_keeps_the_rules_and_never_does_harm() {
    for_problems(250, |problem, rng| {
        let (before, after) = (problem.any_load(rng), problem.any_load(rng));
        for dispatch in DISPATCHES {
            let planner = problem.planner().dispatch(dispatch);
            let old = planner.plan(&before).unwrap().placement;
            let plan = planner.replan(&after, &old).unwrap();
            for placement in [&old, &plan.placement] {
                problem.assert_keeps_groups(placement);
                problem.assert_avoids_duplicates(placement);
            }
            assert_keeps_slots(&old, &plan.placement);
            assert_eq!(plan.moves, moves(&old, &plan.placement));
            assert!(plan.imbalance <= planner.imbalance(&after, &old).unwrap() + 1e-9);
            let reachable = planner.plan(&after).unwrap().imbalance.max(problem.greedy(&after).0);
            assert!(
                plan.imbalance <= reachable * 1.01,
                "{dispatch:?}: {plan:?} against {reachable}"
            );
        }
    });
}

#[test]
fn a_budget_holds_from_any_placement() {
    for_problems(250, |problem, rng| {
        let (load, old) = (problem.any_load(rng), problem.any_placement(rng));
        for dispatch in DISPATCHES {
            let (planner, budget) = (problem.planner().dispatch(dispatch), rng.usize(0..20));
            let plan = planner.max_moves(budget).replan(&load, &old).unwrap();
            assert_keeps_slots(&old, &plan.placement);
            assert_eq!(plan.moves, moves(&old, &plan.placement));
            assert!(plan.moves <= budget);
            assert!(plan.imbalance <= planner.imbalance(&load, &old).unwrap() + 1e-9);
        }
    });
}

#[test]
fn with_no_budget_groups_are_gathered_and_nothing_else_does_harm() {
    for_problems(250, |problem, rng| {
        let (load, old) = (problem.any_load(rng), problem.any_placement(rng));
        for planner in DISPATCHES.map(|dispatch| problem.planner().dispatch(dispatch)) {
            let plan = planner.replan(&load, &old).unwrap();
            problem.assert_keeps_groups(&plan.placement);
            let before = planner.imbalance(&load, &old).unwrap();
            assert!(problem.groups.is_some() || plan.imbalance <= before + 1e-9);
        }
    });
}

#[test]
fn a_drift_is_repaired_with_few_moves() {
    for (ranks, nodes, groups) in [(32, 1, None), (32, 4, Some(8)), (72, 9, None), (144, 18, None)]
    {
        let problem = Problem::large(ranks, nodes, groups);
        let [before, after] = problem.drifting_load(&mut Rng::with_seed(3));
        let old = problem.planner().plan(&before).unwrap().placement;
        let target = 1.01 * problem.greedy(&after).0;
        assert!(imbalance(&after, &old) > target, "{problem:?}");
        let plan = problem.planner().replan(&after, &old).unwrap();
        assert!(plan.imbalance <= target, "{problem:?}");
        // With two slots a rank, a repair goes through a chain of ranks.
        let percent = if ranks == 144 { 15 } else { 7 };
        assert!(plan.moves <= 8 * 288 * percent / 100, "{problem:?} moves {}", plan.moves);
    }
}

#[test]
fn a_placement_that_balances_the_load_stays() {
    let problem = Problem::large(32, 4, Some(8));
    let [before, _] = problem.drifting_load(&mut Rng::with_seed(4));
    for planner in DISPATCHES.map(|dispatch| problem.planner().dispatch(dispatch)) {
        let old = planner.plan(&before).unwrap().placement;
        let plan = planner.replan(&before, &old).unwrap();
        assert_eq!((plan.moves, plan.placement), (0, old));
    }
    // Even with a duplicate, a budget to spend, or a layer with no load.
    let old = Placement::new(topology(2, 4, 1), 3, vec![0, 0, 1, 2, 2, 2, 1, 0]).unwrap();
    for planner in [Planner::new(old.topology()), Planner::new(old.topology()).max_moves(9)] {
        assert_eq!(planner.replan(&load(&[[4, 3, 1], [0; 3]]), &old).unwrap().placement, old);
    }
}

#[test]
fn a_repair_clears_duplicates() {
    let problem = Problem { topology: topology(2, 6, 1), groups: None, layers: 1, experts: 4 };
    let old = Placement::new(problem.topology, 4, vec![0, 1, 2, 3, 3, 1]).unwrap();
    let plan = problem.planner().replan(&load(&[[50, 10, 50, 10]]), &old).unwrap();
    problem.assert_avoids_duplicates(&plan.placement);
    assert_close(plan.imbalance, 1.0);
}

#[test]
fn a_budget_goes_to_the_layer_that_gains_most() {
    let old = Placement::trivial(topology(2, 4, 1), 3, 4).unwrap();
    let load = load(&[[6, 6, 4, 4], [9, 9, 1, 1], [7, 7, 3, 3]]);
    let changed = |budget| {
        let plan = Planner::new(old.topology()).max_moves(budget).replan(&load, &old).unwrap();
        plan.placement.rows().zip(old.rows()).map(|(new, old)| new != old).collect::<Vec<_>>()
    };
    assert_eq!(changed(1), [false, false, false]);
    assert_eq!(changed(3), [false, true, false]);
    assert_eq!(changed(4), [false, true, true]);
    assert_eq!(changed(usize::MAX), [true, true, true]);
}

#[test]
fn a_larger_budget_buys_more() {
    let problem = Problem::large(32, 1, None);
    let [before, after] = problem.drifting_load(&mut Rng::with_seed(5));
    let old = problem.planner().plan(&before).unwrap().placement;
    let spend =
        |budget| problem.planner().max_moves(budget).replan(&after, &old).unwrap().imbalance;
    let figures = [0, 10, 40, 160, 640].map(spend);
    assert!(figures.is_sorted_by(|a, b| a > b), "{figures:?}");
}

#[test]
fn groups_change_nodes_when_nothing_less_will_do() {
    let planner = Planner::new(topology(2, 4, 2)).groups(4);
    let old = Placement::trivial(topology(2, 4, 2), 1, 4).unwrap();
    let plan = planner.replan(&load(&[[9, 9, 1, 1]]), &old).unwrap();
    assert_eq!((plan.imbalance, plan.moves), (1.0, 2));
}
