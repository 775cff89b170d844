use fastrand::Rng;
use moeity_balance::{DispatchPolicy, Load, Planner};
use moeity_core::Placement;

use crate::support::*;

#[test]
fn plans_keep_the_rules_and_report_their_worth() {
    for_problems(600, |problem, rng| {
        let load = problem.any_load(rng);
        let plan = problem.planner().plan(&load).unwrap();
        problem.assert_keeps_groups(&plan.placement);
        problem.assert_avoids_duplicates(&plan.placement);
        assert_close(plan.imbalance, imbalance(&load, &plan.placement));
        let trivial =
            Placement::trivial(problem.topology, problem.layers, problem.experts).unwrap();
        assert_eq!(plan.moves, moves(&trivial, &plan.placement));
        let (greedy, has_duplicates) = problem.greedy(&load);
        assert!(has_duplicates || plan.imbalance <= greedy + 1e-9, "{plan:?} against {greedy}");
        assert!((1.0..=greedy + 1e-9).contains(&plan.lower_bound), "{plan:?} against {greedy}");
    });
}

#[test]
fn large_plans_beat_the_greedy_method_without_its_duplicates() {
    for problem in
        [Problem::large(32, 1, None), Problem::large(32, 4, Some(8)), Problem::large(72, 9, None)]
    {
        let [load, _] = problem.drifting_load(&mut Rng::with_seed(1));
        let plan = problem.planner().plan(&load).unwrap();
        problem.assert_avoids_duplicates(&plan.placement);
        assert!(plan.imbalance < problem.greedy(&load).0, "{problem:?}");
    }
}

#[test]
fn no_placement_beats_the_lower_bound() {
    let (topology, mut rng) = (topology(3, 6, 1), Rng::with_seed(2));
    let row = |code: u32| (0..6).map(|slot| code >> (2 * slot) & 3).collect();
    let all: Vec<_> =
        (0..1 << 12).filter_map(|it| Placement::new(topology, 4, row(it)).ok()).collect();
    for _ in 0..40 {
        let load = load(&[[(); 4].map(|()| rng.u64(1..10).pow(3))]);
        let best = all.iter().map(|it| imbalance(&load, it)).fold(f64::MAX, f64::min);
        assert!(Planner::new(topology).plan(&load).unwrap().lower_bound <= best + 1e-9);
    }
    // Two replicas of 45 against a mean of 25; and a node with 8 + 7 + 1 of 30.
    let plan = Planner::new(self::topology(4, 4, 1)).plan(&load(&[[90, 5, 5]])).unwrap();
    assert_close(plan.lower_bound, 1.8);
    let planner = Planner::new(self::topology(2, 6, 2)).groups(6);
    let plan = planner.plan(&load(&[[9, 8, 7, 3, 2, 1]])).unwrap();
    assert_close(plan.lower_bound, 16.0 / 15.0);
    assert_close(plan.imbalance, 16.0 / 15.0);
}

#[test]
fn one_hot_expert_goes_on_every_rank_once() {
    let plan =
        Planner::new(topology(4, 12, 1)).plan(&load(&[[1000, 1, 1, 1, 1, 1, 1, 1]])).unwrap();
    assert_close(plan.imbalance * 1007.0 / 4.0, 252.0);
}

#[test]
fn avoiding_a_duplicate_comes_before_balance() {
    let plan = Planner::new(topology(2, 4, 1)).plan(&load(&[[4, 3, 1]])).unwrap();
    assert_close(plan.imbalance * 4.0, 4.5);
}

#[test]
fn layers_of_zeros_get_a_placement_and_no_say() {
    let problem = Problem { topology: topology(2, 6, 1), groups: None, layers: 2, experts: 4 };
    let plan = problem.planner().plan(&load(&[[0; 4], [0; 4]])).unwrap();
    problem.assert_avoids_duplicates(&plan.placement);
    assert_eq!((plan.imbalance, plan.lower_bound, plan.moves), (1.0, 1.0, 0));
    let plan = Planner::new(topology(2, 2, 1)).plan(&load(&[[0, 0], [3, 1]])).unwrap();
    assert_close(plan.imbalance, 1.5);
}

#[test]
fn large_counts_add_exactly_and_any_scale_plans_alike() {
    let large = load(&[[(1 << 40) + 1, (1 << 31) + 5]]);
    let sum = large.plus(&load(&[[1 << 52, 1]])).unwrap();
    assert_eq!(sum, load(&[[(1 << 52) + (1 << 40) + 1, (1 << 31) + 6]]));
    assert_eq!(sum.rows().next().unwrap()[0] as u64 % 4, 1);
    let plan = |scale: f64| {
        let load = Load::new(1, 4, [7.0, 6.0, 4.0, -0.0].map(|it| it * scale).to_vec()).unwrap();
        Planner::new(topology(2, 6, 1)).plan(&load).unwrap().imbalance
    };
    assert_close(plan(2e307), plan(1.0));
    assert_close(plan(f64::from_bits(1)), plan(1.0));
}

/// Ranks on different machines must agree, so the search may not change by accident.
#[test]
fn plans_are_the_same_everywhere() {
    let problem = Problem::large(32, 4, None);
    let count = |at: u64, drift: u64| 100 + at * at % 997 + at * drift % 101;
    let counts = |drift| (0..8 * 256).map(|at| count(at, drift)).collect::<Vec<_>>();
    let [before, after] = [3, 7].map(|drift| Load::from_counts(8, 256, &counts(drift)).unwrap());
    let hashes = [DispatchPolicy::Even, DispatchPolicy::SglangStatic].map(|dispatch| {
        let planner = problem.planner().dispatch(dispatch);
        let plan = planner.replan(&after, &planner.plan(&before).unwrap().placement).unwrap();
        let slots = plan.placement.rows().flatten();
        slots.fold(plan.imbalance.to_bits(), |hash, &it| hash.wrapping_mul(31) ^ u64::from(it))
    });
    assert_eq!(hashes, [12407779922673294768, 6220889992525276443]);
}

#[test]
fn bad_input_is_refused_by_name() {
    let (planner, six) = (Planner::new(topology(4, 8, 2)), load(&[[1; 6]]));
    let other = Placement::trivial(topology(2, 8, 1), 1, 6).unwrap();
    let many = Planner::new(topology(1024, 4096, 1)).dispatch(DispatchPolicy::SglangStatic);
    for (error, cause) in [
        (Load::new(1, 2, vec![1.0, -2.0]).unwrap_err(), "negative (-2) for expert 1 of layer 0"),
        (
            Load::new(2, 1, vec![1.0, f64::NAN]).unwrap_err(),
            "not finite (NaN) for expert 0 of layer 1",
        ),
        (Load::new(2, 2, vec![1.0; 3]).unwrap_err(), "3 values for 2 layers of 2 experts"),
        (Load::new(0, 2, Vec::new()).unwrap_err(), "0 values"),
        (Load::new(usize::MAX, 2, Vec::new()).unwrap_err(), "above the limit of 1024"),
        (six.plus(&load(&[[1; 5]])).unwrap_err(), "[1, 5], not [1, 6]"),
        (planner.plan(&load(&[[1; 9]])).unwrap_err(), "are 8, too few for 9 experts"),
        (planner.groups(4).plan(&six).unwrap_err(), "cannot share 6 experts"),
        (planner.groups(0).plan(&six).unwrap_err(), "cannot share 6 experts"),
        (planner.groups(3).plan(&six).unwrap_err(), "2 nodes cannot share"),
        (planner.replan(&six, &other).unwrap_err(), "[1, 6, 8, 2], not [1, 6, 8, 4]"),
        (many.plan(&load(&[[1; 2048]])).unwrap_err(), "SGLang's static choice"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
}
