use std::collections::BTreeSet;

use fastrand::Rng;
use moeity_balance::{Load, Planner};
use moeity_core::{Placement, Topology};

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub topology: Topology,
    pub groups: Option<usize>,
    pub layers: usize,
    pub experts: usize,
}

pub fn topology(ranks: usize, slots: usize, nodes: usize) -> Topology {
    Topology::new(ranks, slots).unwrap().on_nodes(nodes).unwrap()
}

pub fn load<const E: usize>(rows: &[[u64; E]]) -> Load {
    Load::from_counts(rows.len(), E, rows.as_flattened()).unwrap()
}

/// Calls `check` with seeded problems of many shapes, and names the one that fails.
pub fn for_problems(count: u64, check: impl Fn(Problem, &mut Rng)) {
    for seed in 0..count {
        let mut rng = Rng::with_seed(seed);
        let nodes = rng.usize(1..=3);
        let (ranks, groups) = (nodes * rng.usize(1..=4), nodes * rng.usize(1..=5));
        let experts = groups * rng.usize(1..=4);
        let slots = ranks * (experts.div_ceil(ranks) + rng.usize(0..=2));
        let groups = rng.bool().then_some(groups);
        let problem =
            Problem { topology: topology(ranks, slots, nodes), groups, layers: 3, experts };
        println!("seed {seed}: {problem:?}");
        check(problem, &mut rng);
    }
}

impl Problem {
    /// DeepSeek-V3's layers, with 32 spare slots.
    pub fn large(ranks: usize, nodes: usize, groups: Option<usize>) -> Self {
        Self { topology: topology(ranks, 288, nodes), groups, layers: 8, experts: 256 }
    }

    pub fn planner(self) -> Planner {
        self.groups.into_iter().fold(Planner::new(self.topology), Planner::groups)
    }

    /// Layers that are flat, tied, skewed, sparse or dominated by one expert.
    pub fn any_load(self, rng: &mut Rng) -> Load {
        let mut counts = Vec::new();
        for _ in 0..self.layers {
            let kind = rng.u8(0..5);
            counts.extend((0..self.experts).map(|expert| match kind {
                0 => rng.u64(90..110),
                1 => rng.u64(0..3) + u64::from(expert == 0),
                2 => rng.u64(1..30).pow(3),
                3 => u64::from(expert == 0 || rng.u8(0..4) == 0) << rng.u8(0..40),
                _ => 1 + 1000 * u64::from(expert == 0),
            }));
        }
        Load::from_counts(self.layers, self.experts, &counts).unwrap()
    }

    /// A long tail, as real routers give, and the same after each expert drifts by up to 8%.
    pub fn drifting_load(self, rng: &mut Rng) -> [Load; 2] {
        let before: Vec<_> = (0..self.layers * self.experts)
            .map(|_| rng.u64(200..1000) + 20_000 / rng.u64(4..400))
            .collect();
        let after: Vec<_> = before.iter().map(|count| count * rng.u64(92..=108) / 100).collect();
        [before, after].map(|it| Load::from_counts(self.layers, self.experts, &it).unwrap())
    }

    /// It may have duplicates, and groups on any nodes.
    pub fn any_placement(self, rng: &mut Rng) -> Placement {
        let mut table = Vec::new();
        for _ in 0..self.layers {
            let mut row: Vec<_> = (0..self.experts as u32).collect();
            row.resize_with(self.topology.slots(), || rng.u32(..self.experts as u32));
            rng.shuffle(&mut row);
            table.extend(row);
        }
        Placement::new(self.topology, self.experts, table).unwrap()
    }

    pub fn assert_keeps_groups(self, placement: &Placement) {
        let Some(groups) = self.groups else { return };
        let nodes = self.topology.nodes();
        for node in placement.rows().flat_map(|row| row.chunks(row.len() / nodes)) {
            let held: BTreeSet<_> =
                node.iter().map(|&it| it as usize * groups / self.experts).collect();
            assert_eq!(held.len(), groups / nodes, "{placement:?}");
        }
    }

    pub fn assert_avoids_duplicates(self, placement: &Placement) {
        let eligible = self.experts / self.groups.map_or(1, |_| self.topology.nodes());
        for rank in ranks(placement) {
            let distinct = rank.iter().collect::<BTreeSet<_>>().len();
            assert_eq!(distinct, rank.len().min(eligible), "{placement:?}");
        }
    }

    /// The imbalance of DeepSeek's method, and whether it has put an expert twice on a rank.
    pub fn greedy(self, load: &Load) -> (f64, bool) {
        let (groups, nodes) = self.groups.map_or((1, 1), |groups| (groups, self.topology.nodes()));
        let (size, mut table) = (self.experts / groups, Vec::new());
        for row in load.rows() {
            let loads: Vec<f64> = row.chunks(size).map(|group| group.iter().sum()).collect();
            for node in pack(&loads, nodes) {
                let mut slots: Vec<_> =
                    node.iter().flat_map(|it| it * size..(it + 1) * size).collect();
                let mut counts = vec![1.0; self.experts];
                while slots.len() < self.topology.slots() / nodes {
                    let share = |expert: usize| row[expert] / counts[expert];
                    let order =
                        |&a: &usize, &b: &usize| share(a).total_cmp(&share(b)).then(b.cmp(&a));
                    let hottest = slots.iter().copied().max_by(order).unwrap();
                    counts[hottest] += 1.0;
                    slots.push(hottest);
                }
                let shares: Vec<_> = slots.iter().map(|&it| row[it] / counts[it]).collect();
                let packed = pack(&shares, self.topology.ranks() / nodes);
                table.extend(packed.concat().into_iter().map(|it| slots[it] as u32));
            }
        }
        let placement = Placement::new(self.topology, self.experts, table).unwrap();
        let has_duplicate = |rank: &[u32]| rank.iter().collect::<BTreeSet<_>>().len() < rank.len();
        (imbalance(load, &placement), ranks(&placement).any(has_duplicate))
    }
}

fn pack(items: &[f64], bins: usize) -> Vec<Vec<usize>> {
    let (mut order, mut packed): (Vec<_>, _) = ((0..items.len()).collect(), vec![Vec::new(); bins]);
    order.sort_by(|&a, &b| items[b].total_cmp(&items[a]));
    for item in order {
        let sum = |bin: &[usize]| bin.iter().fold(0.0, |sum, &it| sum + items[it]);
        let open = packed.iter_mut().filter(|bin| bin.len() < items.len() / bins);
        open.min_by(|a, b| f64::total_cmp(&sum(a), &sum(b))).unwrap().push(item);
    }
    packed
}

/// Each rank's experts, in every layer.
pub fn ranks(placement: &Placement) -> impl Iterator<Item = &[u32]> {
    placement.rows().flat_map(|row| row.chunks(placement.topology().slots_per_rank()))
}

pub fn imbalance(load: &Load, placement: &Placement) -> f64 {
    let topology = placement.topology();
    let mut figures = Vec::new();
    for (load, row) in load.rows().zip(placement.rows()) {
        let share = |&it: &u32| load[it as usize] / row.iter().filter(|&&e| e == it).count() as f64;
        let loads = row.chunks(topology.slots_per_rank()).map(|rank| rank.iter().map(share).sum());
        let mean = load.iter().sum::<f64>() / topology.ranks() as f64;
        figures.extend((mean > 0.0).then(|| loads.fold(0.0, f64::max) / mean));
    }
    figures.iter().sum::<f64>() / figures.len() as f64
}

pub fn moves(old: &Placement, new: &Placement) -> usize {
    let set = |rank: &[u32]| rank.iter().copied().collect::<BTreeSet<_>>();
    ranks(old).zip(ranks(new)).map(|(old, new)| set(new).difference(&set(old)).count()).sum()
}

#[track_caller]
pub fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-9, "{found}, expected {expected}");
}
