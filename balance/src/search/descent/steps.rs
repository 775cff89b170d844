//! Finding the best step for the busiest rank.

use std::ops::Range;

use super::state::{Descent, REFETCH, Replicas};

/// Gains below this are rounding.
pub(super) const NOISE: f64 = 1e-9;

pub(super) enum Step {
    /// Each slot takes the expert of the next, and the last that of the first.
    Cycle(Vec<usize>),
    Replace(usize, u32),
}

/// The busiest rank, and the best step found for it.
struct Search {
    hot: usize,
    peak: f64,
    ceiling: f64,
    /// The ranks of its pool.
    ranks: Range<usize>,
    worth: f64,
    step: Option<Step>,
}

impl Search {
    /// Convex, so that evening out two ranks that are both too high also counts.
    fn excess(&self, load: f64) -> f64 {
        let over = if load > self.ceiling { load - self.ceiling } else { 0.0 };
        over * (1.0 + 8.0 * over)
    }

    fn gain(&self, before: f64, after: f64) -> f64 {
        self.excess(before) - self.excess(after)
    }
}

impl Descent<'_> {
    pub(super) fn best_step(&self, hot: usize, ceiling: f64) -> Option<Step> {
        let (size, peak) = (self.layer.pool_size(), self.rank_loads[hot]);
        let ranks = hot / size * size..(hot / size + 1) * size;
        let mut search = Search { hot, peak, ceiling, ranks, worth: NOISE / 4.0, step: None };
        if self.old.is_some() {
            self.layer.slots_of(hot..hot + 1).for_each(|slot| self.find_cycle(&mut search, slot));
        }
        if search.step.is_none() {
            self.find_swap(&mut search);
        }
        if self.replicas == Replicas::Free
            || (self.replicas == Replicas::Counted && search.step.is_none())
        {
            self.find_replacement(&mut search);
        }
        search.step
    }

    fn find_swap(&self, search: &mut Search) {
        let (hot, peak) = (search.hot, search.peak);
        for rank in search.ranks.clone() {
            let load = self.rank_loads[rank];
            let slack = peak - load;
            // No swap gains more than one that meets in the middle.
            let middle = load + slack / 2.0;
            let most = search.gain(peak, middle) + search.gain(load, middle);
            let theirs = self.layer.slots_of(rank..rank + 1);
            let least = if self.old.is_some() { REFETCH } else { 1.0 };
            for ours in self.layer.slots_of(hot..hot + 1) {
                if most <= search.worth * (self.costs[ours] + least) {
                    continue;
                }
                for (slot, share) in theirs.clone().zip(&self.slot_loads[theirs.clone()]) {
                    let shift = self.slot_loads[ours] - share;
                    if shift * (slack - shift) <= 0.0 {
                        continue;
                    }
                    let gain = search.gain(peak, peak - shift) + search.gain(load, load + shift);
                    let cost = self.costs[ours] + self.costs[slot];
                    if gain > search.worth * cost
                        && self.may_go(ours, rank)
                        && self.may_go(slot, hot)
                    {
                        search.worth = gain / cost;
                        search.step = Some(Step::Cycle(vec![ours, slot]));
                    }
                }
            }
        }
    }

    /// A short cycle from slot `first` that leaves each of its ranks under the ceiling. Where
    /// ranks have few slots, swaps would take many moves to do the same.
    fn find_cycle(&self, search: &mut Search, first: usize) {
        let (width, ceiling) = (self.layer.width(), search.ceiling);
        let room_at = |slot: usize| ceiling - self.rank_loads[slot / width] + self.slot_loads[slot];
        let (mut slots, mut hole) = (vec![first], first);
        let (mut gain, mut cost) = (search.excess(search.peak), self.costs[first]);
        // The room grows with each link, until the first slot's expert fits in it.
        while room_at(hole) < self.slot_loads[first] {
            let (room, mut next) = (room_at(hole), None);
            let mut best = 0.0;
            for rank in search.ranks.clone() {
                for slot in self.layer.slots_of(rank..rank + 1) {
                    let share = self.slot_loads[slot];
                    if share > room {
                        continue;
                    }
                    let opens = ceiling - self.rank_loads[rank] + share;
                    let progress = (opens.min(self.slot_loads[first]) - room) / self.costs[slot];
                    if progress > best
                        && slots.iter().all(|&earlier| earlier / width != rank)
                        && self.may_go(slot, hole / width)
                        && self.may_go(first, rank)
                    {
                        (best, next) = (progress, Some(slot));
                    }
                }
            }
            let Some(next) = next else { return };
            gain += search.excess(self.rank_loads[next / width]);
            cost += self.costs[next];
            hole = next;
            slots.push(next);
        }
        if slots.len() > 1 && gain > search.worth * cost {
            (search.worth, search.step) = (gain / cost, Some(Step::Cycle(slots)));
        }
    }

    /// Either an expert of the busiest rank gains a replica, or a replica leaves that rank. The
    /// effects on other holders are added up, which for a convex excess errs on the safe side.
    fn find_replacement(&self, search: &mut Search) {
        let (layer, width) = (self.layer, self.layer.width());
        let load_at = |slot: usize| self.rank_loads[slot / width];
        let share_with = |expert: u32, extra: f64| {
            layer.weights[expert as usize] / (f64::from(self.counts[expert as usize]) + extra)
        };
        // What a slot's rank suffers if its expert loses another replica. It may not reach the peak.
        let harm_at = |slot: usize| {
            let after = load_at(slot) + share_with(self.row[slot], -1.0) - self.slot_loads[slot];
            -search.gain(load_at(slot), after) + if after < search.peak { 0.0 } else { 1e6 }
        };
        let (mut harm, mut relief) = (vec![0.0; self.counts.len()], vec![0.0; self.counts.len()]);
        let (pool, mut spares) = (layer.slots_of(search.ranks.clone()), Vec::new());
        for (slot, &expert) in self.row.iter().enumerate() {
            if self.counts[expert as usize] > 1 {
                let own = harm_at(slot);
                harm[expert as usize] += own;
                spares.extend(pool.contains(&slot).then_some((slot, own)));
            }
        }
        for (rank, &load) in self.rank_loads.iter().enumerate().filter(|it| *it.1 > search.ceiling)
        {
            for slot in layer.slots_of(rank..rank + 1) {
                let fall = self.slot_loads[slot] - share_with(self.row[slot], 1.0);
                relief[self.row[slot] as usize] += search.gain(load, load - fall);
            }
        }
        for (slot, own) in spares {
            let (rank, harm) = (slot / width, harm[self.row[slot] as usize] - own);
            if harm > 1e5 {
                continue;
            }
            let (load, hot) = (self.rank_loads[rank], search.hot);
            let takers = if rank == hot { pool.clone() } else { layer.slots_of(hot..hot + 1) };
            for &expert in &self.row[takers] {
                let after = load - self.slot_loads[slot] + share_with(expert, 1.0);
                let gain = search.gain(load, after) + relief[expert as usize] - harm;
                if after < search.peak
                    && gain > search.worth * self.costs[slot]
                    && !self.holds(rank, expert)
                {
                    search.worth = gain / self.costs[slot];
                    search.step = Some(Step::Replace(slot, expert));
                }
            }
        }
    }

    fn holds(&self, rank: usize, expert: u32) -> bool {
        self.row[self.layer.slots_of(rank..rank + 1)].contains(&expert)
    }

    fn may_go(&self, slot: usize, rank: usize) -> bool {
        let expert = self.row[slot];
        self.counts[expert as usize] == 1
            || !(self.replicas == Replicas::Pinned || self.holds(rank, expert))
    }
}
