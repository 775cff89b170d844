//! `rebalance` between threads, over weights whose bytes say which expert they are.

use std::time::Duration;

use moeity::backend::Cpu;
use moeity::balance::{Load, Location, Planner, copies};
use moeity::*;

const RANKS: usize = 4;
const EXPERTS: usize = 12;
/// Layer 1 is dense: it has neither load nor weights.
const LAYERS: usize = 3;
const SPARSE: [usize; 2] = [0, 2];

type Messages = Vec<Vec<u8>>;
type AllToAll<'a> = &'a mut dyn FnMut(Messages) -> Result<Messages>;

fn codes(layer: usize, expert: u32) -> [u8; 6] {
    std::array::from_fn(|index| (80 * layer + 6 * expert as usize + index) as u8)
}

fn scale(layer: usize, expert: u32) -> [f32; 1] {
    [(100 * layer) as f32 + expert as f32]
}

struct Rank {
    stream: Stream,
    spec: Spec,
    planner: Planner,
    recorder: Recorder,
    replicas: Replicas,
    /// For each sparse layer: all slots' codes together, and each slot's scale apart.
    weights: Vec<(usize, Vec<u8>, Vec<[f32; 1]>)>,
}

impl Rank {
    fn new(rank: usize, slots: usize) -> Self {
        let stream = Cpu::new().threads(1).backend().unwrap().stream().unwrap();
        let (topology, spec) = (
            Topology::new(RANKS, slots).unwrap(),
            Spec::new(EXPERTS, 1).local_experts(slots / RANKS),
        );
        let sizes = RecorderSpec::new(&spec, LAYERS).rank(rank, RANKS).expert_slots(slots);
        let mut recorder = Recorder::new(&stream, &sizes).unwrap();
        recorder.start().unwrap();
        let first = Placement::trivial(topology, LAYERS, EXPERTS).unwrap();
        let replicas = Replicas::new(&stream, &first, rank).unwrap();
        let weights = Self::weights_for(&replicas);
        Self { stream, spec, planner: Planner::new(topology), recorder, replicas, weights }
    }

    fn weights_for(replicas: &Replicas) -> Vec<(usize, Vec<u8>, Vec<[f32; 1]>)> {
        let (placement, rank) = (replicas.placement(), replicas.rank());
        let of_layer = |layer| {
            let slots = placement.topology().slots_per_rank();
            let ids = placement.layer(layer).unwrap()[rank * slots..][..slots].iter();
            let scales = ids.clone().map(|&id| scale(layer, id)).collect();
            (layer, ids.flat_map(|&id| codes(layer, id)).collect(), scales)
        };
        SPARSE.map(of_layer).into()
    }

    fn assert_weights_match_the_tables(&self) {
        assert_eq!(self.weights, Self::weights_for(&self.replicas));
    }

    /// Every rank sees every token. `load` is `[LAYERS, EXPERTS]`.
    fn count(&self, load: &[u64]) {
        let moe = Moe::plan(self.stream.backend(), &self.spec).unwrap();
        for layer in SPARSE {
            let rows = load[layer * EXPERTS..][..EXPERTS].iter().zip(0_i32..);
            let ids = Vec::from_iter(rows.flat_map(|(&rows, id)| vec![id; rows as usize]));
            let sort = Sort::new(Layout::sorted()).replicas(&self.replicas, layer);
            let (ids, sort) =
                (View::new(&ids, ids.len(), 1).unwrap(), sort.record(self.recorder.layer(layer)));
            moe.sort(&self.stream, ids, None, sort).unwrap();
        }
    }

    fn rebalance(&mut self, all_to_all: AllToAll<'_>) -> Result<Rebalanced> {
        let mut weights = SlotWeights::new();
        for (layer, codes, scales) in &mut self.weights {
            let rows = codes.len() / 3;
            weights = weights.stacked(*layer, ViewMut::new(codes, rows, 3)?);
            for (slot, scale) in scales.iter_mut().enumerate() {
                weights = weights.single(*layer, slot, ViewMut::vector(scale));
            }
        }
        let Self { stream, planner, recorder, replicas, .. } = self;
        rebalance(stream, planner, recorder, replicas, weights, all_to_all)
    }
}

fn ranks(slots: usize) -> Vec<Rank> {
    (0..RANKS).map(|rank| Rank::new(rank, slots)).collect()
}

/// Runs `work` on a thread for each rank. One that returns is lost to those that still wait for it.
fn together<T: Send>(
    ranks: &mut [Rank],
    work: impl Fn(&mut Rank, AllToAll<'_>) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let (work, mut threads) = (&work, Vec::new());
        for (rank, group) in ranks.iter_mut().zip(moeity_conformance::channel_group(RANKS)) {
            let (stream, deadline) = (rank.stream.clone(), Duration::from_secs(60));
            let mut all_to_all = move |ours: Messages| group.all_to_all(&stream, &ours, deadline);
            threads.push(scope.spawn(move || work(rank, &mut all_to_all)));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn skewed(seed: u64) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let rows = |at| if SPARSE.contains(&(at / EXPERTS)) { rng.u64(1..8).pow(3) } else { 0 };
    (0..LAYERS * EXPERTS).map(rows).collect()
}

#[test]
fn the_weights_follow_each_plan_which_is_for_the_load_since_the_last() {
    let mut cycles = 0;
    for (slots, budget) in [(12, None), (24, None), (16, Some(3))] {
        let mut ranks = ranks(slots);
        let planner = budget.into_iter().fold(ranks[0].planner, Planner::max_moves);
        for seed in 0..12 {
            let (load, before) = (skewed(seed), ranks[0].replicas.placement().clone());
            let done = together(&mut ranks, |rank, all_to_all| {
                if seed == 5 {
                    rank.recorder.reset().unwrap();
                }
                rank.planner = planner;
                rank.count(&load);
                rank.rebalance(all_to_all).unwrap()
            });
            let load = Load::from_counts(LAYERS, EXPERTS, &load).unwrap();
            let plan = planner.replan(&load, &before).unwrap();
            assert!(plan.moves > 0 && plan.moves <= budget.unwrap_or(usize::MAX));
            for (rank, done) in ranks.iter().zip(done) {
                assert_eq!((&done.plan, rank.replicas.placement()), (&plan, &plan.placement));
                let imbalance = planner.imbalance(&load, &before).unwrap();
                assert!((done.recorded_imbalance / imbalance - 1.0).abs() < 0.02);
                rank.assert_weights_match_the_tables();
            }
            let copies = copies(&before, &plan.placement).unwrap();
            cycles += copies.iter().filter(|it| matches!(it.to, Location::Spare { .. })).count();
        }
        for idle in together(&mut ranks, |rank, all_to_all| rank.rebalance(all_to_all).unwrap()) {
            assert_eq!((idle.plan.moves, idle.recorded_imbalance), (0, 1.0));
        }
    }
    assert!(cycles > 0, "no two slots have swapped their experts");
}

#[test]
fn one_ranks_mistake_is_an_error_on_all_and_moves_nothing() {
    type Mistake = fn(&mut Rank);
    let mistakes: [(Mistake, &str); 8] = [
        (|it| it.weights[0].1.truncate(21), "7 rows, which 4 slots cannot share"),
        (|it| it.weights[0].1.truncate(12), "hash of the weights' shapes"),
        (|it| it.weights[0].2.truncate(3), "in slot 3"),
        (|it| it.weights[0].2.push([0.0]), "for slot 4, but a rank has 4"),
        (|it| it.weights[1].0 = 3, "beyond the replicas' 3 layers"),
        (|it| it.planner = it.planner.max_moves(1), "plan hash"),
        (|it| it.recorder = Rank::new(2, 24).recorder, "[3, 12, 24, 4], but the replicas"),
        (|it| it.replicas = Rank::new(1, 16).replicas, "of rank 2 were made for rank 1"),
    ];
    for (mistake, cause) in mistakes {
        let mut ranks = ranks(16);
        ranks.iter().for_each(|rank| rank.count(&skewed(0)));
        mistake(&mut ranks[2]);
        together(&mut ranks, |rank, all_to_all| {
            let before = (rank.weights.clone(), rank.replicas.placement().clone());
            let error = rank.rebalance(all_to_all).expect_err(cause).to_string();
            assert!(error.contains(cause), "{error}");
            assert_eq!((&rank.weights, rank.replicas.placement()), (&before.0, &before.1));
        });
    }
}

#[test]
fn a_refused_rebalance_keeps_the_load_for_the_next() {
    together(&mut ranks(16), |rank, all_to_all| {
        rank.count(&skewed(0));
        let (last, planner) = (rank.weights.pop().unwrap(), rank.planner);
        let error = rank.rebalance(all_to_all).unwrap_err().to_string();
        assert!(error.contains("none for layer 2, which has load"), "{error}");
        rank.weights.push(last);
        rank.planner = Planner::new(Topology::new(RANKS, 16).unwrap().on_nodes(2).unwrap());
        let error = rank.rebalance(all_to_all).unwrap_err().to_string();
        assert!(error.contains("has 2 nodes, but the replicas have 1"), "{error}");
        rank.planner = planner;
        assert!(rank.rebalance(all_to_all).unwrap().plan.moves > 0);
        rank.assert_weights_match_the_tables();
    });
}

#[test]
fn whenever_a_rank_is_lost_each_layer_keeps_weights_and_tables_that_match() {
    let mut layers_changed = Vec::new();
    for lost_after in 0..7 {
        let mut ranks = ranks(16);
        let first = ranks[0].replicas.placement().clone();
        together(&mut ranks, |rank, all_to_all| {
            let (is_lost, mut rounds) = (rank.replicas.rank() == 1, 0..lost_after);
            rank.count(&skewed(0));
            let error = rank.rebalance(&mut |ours| match rounds.next() {
                None if is_lost => Err(Error::PeerLost { peer: 1, phase: Phase::Counts }),
                _ => all_to_all(ours),
            });
            assert!(matches!(error, Err(Error::PeerLost { .. })), "{error:?}");
            rank.assert_weights_match_the_tables();
        });
        let rows = first.rows().zip(ranks[0].replicas.placement().rows());
        layers_changed.push(rows.filter(|(old, new)| old != new).count());
    }
    assert_eq!(layers_changed, [0, 0, 0, 0, 0, 1, 2]);
}
