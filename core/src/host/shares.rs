//! Sharing an expert's rows among its replicas, once every rank's counts are known.

use super::handshake::Plan;
use crate::ops::ReplicaTable;

/// Rows that have no replica yet: of all ranks, of those before this one, and of those up to it.
#[derive(Clone, Copy, Default)]
struct Supply {
    all: u32,
    before: u32,
    through: u32,
}

impl Supply {
    fn add(&mut self, other: Self) {
        self.all = self.all.wrapping_add(other.all);
        self.before = self.before.wrapping_add(other.before);
        self.through = self.through.wrapping_add(other.through);
    }

    /// Gives the first rows to `slots` in order. A plan's `start` holds the rows that it still
    /// lacks, and its `number_shift` those that it has from the ranks before this one.
    fn serve(&mut self, slots: &[u32], plans: &mut [Plan], sent: &mut [u32]) {
        for &slot in slots {
            let plan = &mut plans[slot as usize];
            let [all, before, through] =
                [self.all, self.before, self.through].map(|it| it.min(plan.start));
            plan.start -= all;
            plan.number_shift += before;
            sent[slot as usize] += through.wrapping_sub(before);
            (self.all, self.before, self.through) =
                (self.all - all, self.before - before, self.through - through);
        }
    }
}

/// Gives each of an expert's `slots` an equal share of its rows: from the slot's own rank, then from
/// its node, then in rank order. The first `turn` picks the slots that take one row more.
///
/// Writes each slot's total and the rows that precede ours to `plans`, and ours to `sent`.
pub(super) fn share_rows(
    table: &ReplicaTable,
    slots: &[u32],
    turn: usize,
    count_of: impl Fn(usize) -> u32,
    plans: &mut [Plan],
    sent: &mut [u32],
) {
    let (topology, replicas) = (table.topology, slots.len());
    let total = (0..topology.ranks()).map(&count_of).fold(0, u32::wrapping_add) as usize;
    for (index, &slot) in slots.iter().enumerate() {
        let takes_more = (index + replicas - turn % replicas) % replicas < total % replicas;
        let (plan, share) =
            (&mut plans[slot as usize], (total / replicas) as u32 + u32::from(takes_more));
        (plan.total, plan.start, plan.number_shift, sent[slot as usize]) = (share, share, 0, 0);
    }

    let (mut everywhere, mut on_node) = (Supply::default(), Supply::default());
    let (mut node_start, mut next) = (0, 0);
    for rank in 0..topology.ranks() {
        let (all, first) = (count_of(rank), next);
        let ours = |is_counted| if is_counted { all } else { 0 };
        let mut supply =
            Supply { all, before: ours(rank < table.rank), through: ours(rank <= table.rank) };
        let end = (rank + 1) * topology.slots_per_rank();
        next += slots[first..].iter().take_while(|&&slot| (slot as usize) < end).count();
        supply.serve(&slots[first..next], plans, sent);
        on_node.add(supply);
        if (rank + 1).is_multiple_of(topology.ranks_per_node()) {
            on_node.serve(&slots[std::mem::replace(&mut node_start, next)..next], plans, sent);
            everywhere.add(std::mem::take(&mut on_node));
        }
    }
    everywhere.serve(slots, plans, sent);
}
