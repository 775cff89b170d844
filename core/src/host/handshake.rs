//! Meeting the other ranks on the host, and planning a step's rounds from their counts.

use std::sync::atomic::{AtomicU64, Ordering};

use super::flags::{self, Backoff};
use crate::ops::{
    Address, BUCKET_BYTES, Cursor, Delivery, Handshake, Peer, STATE_BYTES, Wiring, report,
};
use crate::{Arrangement, Phase};

#[repr(C)]
pub(super) struct State {
    epoch: u64,
    failure: u64,
    steps: u32,
    pub rounds: u32,
    /// Rows of the planned round on this rank.
    pub live: u32,
    /// Rows from here on hold padding in the index. Counted from the end, so that 0 is none.
    pub clean_rows: u32,
}

/// A bucket's part in the step. Its rows are numbered by source, token and slot.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Plan {
    total: u32,
    /// The rows of its rank that come before it in the rounds.
    pub start: u32,
    /// From a position in the local sort to a number. Shifts wrap.
    pub number_shift: u32,
    /// From a number to a place in the inbox, in the planned round.
    pub record_shift: u32,
    /// From a number to a row of the layout, in the planned round.
    pub row_shift: u32,
}

const _: () = assert!(size_of::<State>() <= STATE_BYTES && size_of::<Plan>() == BUCKET_BYTES);

/// One rank's own memory.
pub(super) struct Rank<'a> {
    wiring: &'a Wiring,
    pub state: &'a mut State,
    pub plans: &'a mut [Plan],
    pub peers: &'a [Peer],
    pub sizes: &'a mut [u32],
    pub starts: &'a mut [u32],
    poison: &'a mut u32,
    sent_offsets: &'a [u32],
    report: &'a [AtomicU64],
}

impl<'a> Rank<'a> {
    /// # Safety
    ///
    /// The wiring is of a live exchange on the host, whose other calls wait until this is dropped.
    pub unsafe fn of(wiring: &'a Wiring) -> Self {
        let own = wiring.owners.of(wiring.rank).len();
        // SAFETY: these are apart, as large as the wiring says, and touched by no other rank.
        unsafe {
            Self {
                wiring,
                state: &mut *wiring.state.pointer(),
                plans: wiring.plans.slice_mut(wiring.buckets),
                peers: wiring.peers.slice(wiring.ranks),
                sizes: wiring.sizes.slice_mut(own),
                starts: wiring.starts.slice_mut(own + 1),
                poison: &mut *wiring.poison.pointer(),
                sent_offsets: wiring.sent_offsets.slice(wiring.buckets + 1),
                report: wiring.report.slice(report::WAITS + wiring.ranks),
            }
        }
    }

    pub fn handshake(&mut self, call: &Handshake) {
        let is_counts = call.phase == Phase::Counts;
        let is_live = self.state.failure == 0;
        let meets = is_live
            && self.wiring.delivery == Delivery::Direct
            && (is_counts || call.round < self.state.rounds as usize);
        if let Some(culprit) = call.blames.filter(|_| is_live) {
            self.fail(flags::failure(culprit, call.phase));
        }
        if call.signals && meets {
            if is_counts {
                self.state.steps = self.state.steps.wrapping_add(1);
                self.post_counts();
            }
            self.state.epoch += 1;
            self.signal(self.state.epoch);
        }
        if call.waits
            && meets
            && let Err(failure) = self.wait(call.phase)
        {
            self.fail(failure);
        }
        if call.waits && is_counts && self.state.failure == 0 {
            self.plan_step();
        }
        if let Some(round) = call.plans.or((self.state.failure != 0).then_some(call.round)) {
            self.plan_round(round);
        }
    }

    /// Where a rank's counts for this step lie in a table.
    fn counts_of(&self, table: Address, rank: usize) -> Address {
        let half = self.state.steps as usize % 2 * self.wiring.ranks;
        table.offset((half + rank) * self.wiring.buckets * 4)
    }

    fn post_counts(&self) {
        let Wiring { rank, buckets, sent_counts, .. } = *self.wiring;
        for peer in self.peers {
            let to = self.counts_of(Address(peer.counts), rank).pointer::<u32>();
            // SAFETY: only we write that row. The peer last read it two steps ago, before it sent
            // the counts that we have since waited for.
            unsafe { to.copy_from_nonoverlapping(sent_counts.pointer(), buckets) };
        }
    }

    fn signal(&self, value: u64) {
        // SAFETY: each is an aligned word of a live arena that is only accessed atomically.
        let flag = |peer: &Peer| unsafe { AtomicU64::from_ptr(Address(peer.flag).pointer()) };
        flags::signal(self.peers.iter().map(flag), value);
    }

    fn wait(&self, phase: Phase) -> Result<(), u64> {
        // SAFETY: as in `signal`.
        let ours = unsafe { self.wiring.flags.slice::<AtomicU64>(self.wiring.ranks) };
        let mut backoff = None;
        flags::wait(ours, self.state.epoch, phase, |late| {
            let backoff = backoff.get_or_insert_with(Backoff::start);
            let ticks = backoff.pause().as_nanos() as u64;
            for peer in late {
                self.report[report::WAITS + peer].fetch_add(ticks, Ordering::Relaxed);
            }
            backoff.waited() < self.wiring.deadline
        })
    }

    fn fail(&mut self, failure: u64) {
        (self.state.failure, self.state.rounds, *self.poison) = (failure, 0, 1);
        self.report[report::FAILURE].store(failure, Ordering::Release);
        if self.wiring.delivery == Delivery::Direct {
            self.signal(failure);
        }
    }

    fn plan_step(&mut self) {
        let Wiring { rank, ranks, buckets, owners, round_rows, max_rounds, .. } = *self.wiring;
        let table = self.counts_of(self.wiring.all_counts, 0);
        // SAFETY: every peer has written this half, and leaves it until we signal twice more.
        let counts = unsafe { table.slice::<u32>(ranks * buckets) };
        let is_masked = matches!(self.wiring.received.layout.arrangement, Arrangement::Masked(_));
        let mut peak = 0;
        for owner in 0..ranks {
            let mut start = 0_u32;
            for bucket in owners.of(owner) {
                let sum = |sources: std::ops::Range<usize>| {
                    sources
                        .map(|source| counts[source * buckets + bucket])
                        .fold(0, u32::wrapping_add)
                };
                let before = sum(0..rank);
                let total = before.wrapping_add(sum(rank..ranks));
                let number_shift = before.wrapping_sub(self.sent_offsets[bucket]);
                self.plans[bucket] = Plan { total, start, number_shift, ..self.plans[bucket] };
                peak = peak.max(start.wrapping_add(total));
                start = if is_masked { 0 } else { start.wrapping_add(total) };
            }
        }

        let rounds = (peak as usize).div_ceil(round_rows).max(1);
        let overflows = rounds > max_rounds;
        (self.state.rounds, *self.poison) = if overflows { (0, 1) } else { (rounds as u32, 0) };
        if overflows {
            let earlier = self.report[report::OVERFLOW].load(Ordering::Relaxed) >> 32;
            let word = (earlier + 1) << 32 | u64::from(peak);
            self.report[report::OVERFLOW].store(word, Ordering::Release);
        }
        self.report[report::HIGH_WATER].fetch_max(peak.into(), Ordering::Release);
        self.report[report::ROUNDS].store(self.state.rounds.into(), Ordering::Release);
    }

    fn plan_round(&mut self, round: usize) {
        let Wiring { rank, ranks, owners, round_rows, delivery, max_tokens, .. } = *self.wiring;
        let is_used = round < self.state.rounds as usize;
        // SAFETY: there is a cursor for each rank, and no other call runs.
        let cursors = unsafe { self.wiring.cursors.slice_mut::<Cursor>(ranks) };
        for (owner, cursor) in cursors.iter_mut().enumerate() {
            let (mut record, mut row) = (0_u32, 0_u32);
            for (local, plan) in self.plans[owners.of(owner)].iter_mut().enumerate() {
                let numbers_before = |round: usize| {
                    let limit = (round * round_rows).saturating_sub(plan.start as usize);
                    if is_used { limit.min(plan.total as usize) as u32 } else { 0 }
                };
                let first = numbers_before(round);
                let size = numbers_before(round + 1) - first;
                plan.record_shift = record.wrapping_sub(first);
                plan.row_shift = row.wrapping_sub(first);
                if owner == rank {
                    (self.sizes[local], self.starts[local]) = (size, row);
                }
                record = record.wrapping_add(size);
                row = row.wrapping_add(match self.wiring.received.layout.arrangement {
                    Arrangement::Blocks(block) => (size as usize).next_multiple_of(block) as u32,
                    Arrangement::Masked(max_rows) => max_rows as u32,
                });
            }
            if owner == rank {
                (self.state.live, self.starts[self.sizes.len()]) = (record, row);
            }
            let start = match delivery {
                Delivery::Padded => (owner * max_tokens) as u32,
                _ => self.sent_offsets[owners.of(owner).start],
            };
            *cursor =
                Cursor { records: 0, returns: if round == 0 { 0 } else { cursor.returns }, start };
        }
    }
}
