//! Putting replicas in slots, never two of one expert on a rank.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use super::layer::{Key, Layer, Pool, Row};

/// A slot that holds nothing yet.
pub(crate) const VACANT: u32 = u32::MAX;

/// Fills the vacant slots of `row` until each expert has its count, which is at most its pool's
/// ranks. The largest replicas go first, each to the lightest rank that lacks its expert.
pub(crate) fn fill(layer: &Layer, pools: &[Pool], counts: &[u32], mut row: Row) -> Row {
    let shares = layer.shares(counts);
    let mut missing = counts.to_vec();
    for pool in pools {
        let slots = &mut row[layer.slots_of(pool.ranks.clone())];
        if layer.width() >= pool.experts.len() {
            // Ranks that all hold the same are balanced, with as few duplicates as can be.
            for rank in slots.chunks_mut(layer.width()) {
                rank.iter_mut().zip(pool.experts.iter().cycle()).for_each(|(a, b)| *a = *b);
            }
            continue;
        }
        slots.iter().filter(|&&it| it != VACANT).for_each(|&it| missing[it as usize] -= 1);
        let experts = pool.experts.iter().map(|&it| it as usize).filter(|&it| missing[it] > 0);
        let mut order: Vec<_> = experts.map(|it| Key::new(shares[it], it)).collect();
        order.sort_unstable();
        let mut packer = Packer::new(slots, layer.width(), &shares);
        for expert in order.into_iter().rev().map(Key::index) {
            match counts[expert] {
                1 => packer.place_only_replica(expert as u32),
                _ => (0..missing[expert]).for_each(|_| packer.place(expert as u32)),
            }
            packer.reconsider_holders();
        }
    }
    row
}

/// Empties the slots of `row` that break a rule: an expert outside its pool, twice on a rank, or
/// with more replicas than its count. The busiest ranks lose their replicas first.
pub(super) fn vacate(layer: &Layer, pools: &[Pool], counts: &[u32], row: &[u32]) -> Row {
    let shares = layer.shares(counts);
    let loads = layer.rank_loads(&row.iter().map(|&it| shares[it as usize]).collect::<Vec<_>>());
    let mut kept = vec![VACANT; row.len()];
    let (mut allowed, mut last_rank) = (vec![0; counts.len()], vec![usize::MAX; counts.len()]);
    for pool in pools {
        allowed.fill(0);
        pool.experts.iter().for_each(|&it| allowed[it as usize] = counts[it as usize]);
        let mut ranks: Vec<_> = pool.ranks.clone().map(|it| Key::new(loads[it], it)).collect();
        ranks.sort_unstable();
        for rank in ranks.into_iter().map(Key::index) {
            for slot in layer.slots_of(rank..rank + 1) {
                let expert = row[slot] as usize;
                if allowed[expert] > 0 && last_rank[expert] != rank {
                    (kept[slot], last_rank[expert]) = (row[slot], rank);
                    allowed[expert] -= 1;
                }
            }
        }
    }
    kept
}

/// The ranks of one pool while they fill up. Each has its experts first, then its vacancies.
struct Packer<'a> {
    slots: &'a mut [u32],
    width: usize,
    shares: &'a [f64],
    loads: Vec<f64>,
    used: Vec<usize>,
    /// Ranks with a vacancy, lightest first, except those in `holders`.
    open: BinaryHeap<Reverse<Key>>,
    /// Ranks with a vacancy that are known to hold the expert being placed.
    holders: Vec<usize>,
}

impl<'a> Packer<'a> {
    fn new(slots: &'a mut [u32], width: usize, shares: &'a [f64]) -> Self {
        let (mut loads, mut used) = (Vec::new(), Vec::new());
        for rank in slots.chunks_mut(width) {
            rank.sort_unstable();
            let held = &rank[..rank.partition_point(|&expert| expert != VACANT)];
            loads.push(held.iter().fold(0.0, |sum, &expert| sum + shares[expert as usize]));
            used.push(held.len());
        }
        let open = (0..used.len()).filter(|&rank| used[rank] < width);
        let open = open.map(|rank| Reverse(Key::new(loads[rank], rank))).collect();
        Self { slots, width, shares, loads, used, open, holders: Vec::new() }
    }

    /// The common case, with one pass through the heap.
    fn place_only_replica(&mut self, expert: u32) {
        let Some(mut top) = self.open.peek_mut() else { return };
        let rank = top.0.index();
        self.slots[rank * self.width + self.used[rank]] = expert;
        self.loads[rank] += self.shares[expert as usize];
        self.used[rank] += 1;
        if self.used[rank] == self.width {
            PeekMut::pop(top);
        } else {
            *top = Reverse(Key::new(self.loads[rank], rank));
        }
    }

    fn place(&mut self, expert: u32) {
        while let Some(Reverse(key)) = self.open.pop() {
            self.holders.push(key.index());
            if !self.holds(key.index(), expert) {
                return self.append(key.index(), expert);
            }
        }
        // Only ranks that hold the expert have room. A full one takes it, and passes on another.
        let roomy = self.holders.iter().copied().find(|&rank| self.used[rank] < self.width);
        let roomy = roomy.expect("the counts add up to the slots");
        let lacking = (0..self.used.len()).filter(|&rank| !self.holds(rank, expert));
        let slot = lacking
            .flat_map(|rank| rank * self.width..(rank + 1) * self.width)
            .filter(|&slot| !self.holds(roomy, self.slots[slot]))
            .min_by_key(|&slot| Key::new(self.shares[self.slots[slot] as usize], slot))
            .expect("a full rank has more experts than one with room");
        let passed = std::mem::replace(&mut self.slots[slot], expert);
        self.append(roomy, passed);
    }

    fn reconsider_holders(&mut self) {
        let roomy = self.holders.drain(..).filter(|&rank| self.used[rank] < self.width);
        roomy.for_each(|rank| self.open.push(Reverse(Key::new(self.loads[rank], rank))));
    }

    fn holds(&self, rank: usize, expert: u32) -> bool {
        self.slots[rank * self.width..][..self.used[rank]].contains(&expert)
    }

    fn append(&mut self, rank: usize, expert: u32) {
        self.slots[rank * self.width + self.used[rank]] = expert;
        self.loads[rank] += self.shares[expert as usize];
        self.used[rank] += 1;
    }
}
