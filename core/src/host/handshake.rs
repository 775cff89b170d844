//! Meeting the other ranks on the host, and planning a step's rounds from their counts.

use std::sync::atomic::{AtomicU64, Ordering};

use super::Table;
use super::flags::{self, Backoff};
use super::record::Entry;
use super::shared::Presence;
use super::shares::share_rows;
use crate::ops::{
    Address, BUCKET_BYTES, Buckets, Capacities, Cursor, Delivery, Handshake, LayerTables,
    MISPLACED, Peer, RankSetup, STATE_BYTES, report, stamp,
};
use crate::{Arrangement, Phase};

#[repr(C)]
pub(super) struct State {
    epoch: u64,
    failure: u64,
    /// The step's first row in its recorder's token buffer.
    pub first_token: u64,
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
    pub total: u32,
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
    setup: &'a RankSetup,
    pub state: &'a mut State,
    pub plans: &'a mut [Plan],
    pub peers: &'a [Peer],
    pub sizes: &'a mut [u32],
    pub starts: &'a mut [u32],
    poison: &'a mut u32,
    pub sent_offsets: &'a [u32],
    /// Empty if they are the local sort's counts.
    pub slot_counts: &'a mut [u32],
    report: &'a [AtomicU64],
}

impl<'a> Rank<'a> {
    /// # Safety
    ///
    /// The setup is of a live exchange on the host, whose other calls wait until this is dropped.
    pub unsafe fn of(setup: &'a RankSetup) -> Self {
        let own = setup.buckets.owners.of(setup.rank).len();
        let slots = setup.experts.of(setup.ranks - 1).end;
        let is_apart = setup.form.by_token || setup.buckets.are_slots;
        // SAFETY: these are apart, as large as the rank's set-up says, and touched by no other rank.
        unsafe {
            Self {
                setup,
                state: &mut *setup.plan.state.pointer(),
                plans: setup.plan.buckets.slice_mut(setup.buckets.count),
                peers: setup.peers.slice(setup.ranks),
                sizes: setup.plan.sizes.slice_mut(own),
                starts: setup.plan.starts.slice_mut(own + 1),
                poison: &mut *setup.signals.poison.pointer(),
                sent_offsets: setup.sent.offsets.slice(setup.buckets.counted + 1),
                slot_counts: setup.sent.slot_counts.slice_mut(if is_apart { slots } else { 0 }),
                report: setup.signals.report.slice(report::WAITS + setup.ranks),
            }
        }
    }

    pub fn handshake(&mut self, call: &Handshake) {
        let is_counts = call.opens;
        let is_live = self.state.failure == 0;
        let meets = is_live
            && self.setup.delivery == Delivery::Direct
            && (is_counts || call.round < self.state.rounds as usize);
        if let Some(culprit) = call.blames.filter(|_| is_live) {
            self.fail(flags::failure(culprit, call.phase));
        }
        if call.signals && meets {
            self.post_counts();
            self.signal_next();
        }
        if call.waits
            && meets
            && let Err(failure) = self.wait(call.phase)
        {
            self.fail(failure);
        }
        if call.waits && is_counts && self.state.failure == 0 {
            match self.misplaced_rank() {
                Some(culprit) => self.fail(flags::failure(culprit, Phase::Counts) | MISPLACED),
                None => {
                    self.number_rows(&call.layer);
                    self.plan_step();
                    self.record(&call.layer);
                }
            }
        }
        if let Some(round) = call.plans.or((self.state.failure != 0).then_some(call.round)) {
            self.plan_round(round);
        }
    }

    /// Whether the exchange has failed.
    pub fn has_failed(&self) -> bool {
        self.state.failure != 0
    }

    /// Tells the peers that all our writes so far are theirs to read.
    pub fn signal_next(&mut self) {
        self.state.epoch += 1;
        self.signal(self.state.epoch);
    }

    /// The same for the rows of a round, unless it is unused or a collective carries them.
    pub fn signal_round(&mut self, round: usize) {
        if self.setup.delivery == Delivery::Direct && round < self.state.rounds as usize {
            self.signal_next();
        }
    }

    /// Where a rank's counts for this step lie in a table.
    fn counts_of(&self, table: Address, rank: usize) -> Address {
        let half = self.state.steps as usize % 2 * self.setup.ranks;
        table.offset((half + rank) * self.setup.buckets.count_words * 4)
    }

    /// Begins a step.
    pub fn post_counts(&mut self) {
        self.state.steps = self.state.steps.wrapping_add(1);
        let RankSetup { rank, buckets, sent, .. } = *self.setup;
        let (count_words, sent_counts) = (buckets.count_words, sent.counts);
        for peer in self.peers {
            let to = self.counts_of(Address(peer.counts), rank).pointer::<u32>();
            // SAFETY: only we write that row. The peer last read it two steps ago, before it sent
            // the counts that we have since waited for.
            unsafe { to.copy_from_nonoverlapping(sent_counts.pointer(), count_words) };
        }
    }

    fn signal(&self, value: u64) {
        // SAFETY: each is an aligned word of a live arena that is only accessed atomically.
        let flag = |peer: &Peer| unsafe { AtomicU64::from_ptr(Address(peer.flag).pointer()) };
        flags::signal(self.peers.iter().map(flag), value);
    }

    fn wait(&self, phase: Phase) -> Result<(), u64> {
        // SAFETY: as in `signal`.
        let ours = unsafe { self.setup.signals.flags.slice::<AtomicU64>(self.setup.ranks) };
        // SAFETY: there is one for each rank, and they never change.
        let presences = unsafe { self.setup.presences.slice::<Presence>(self.setup.ranks) };
        let (epoch, mut backoff, mut culprit) = (self.state.epoch, None, None);
        // A peer may signal just before it exits, so its flag is read again afterwards.
        // SAFETY: the exchange keeps its peers' memory mapped.
        let is_lost =
            |peer: usize| unsafe { presences[peer].is_gone() } && ours[peer].load(Ordering::Acquire) < epoch;
        flags::wait(ours, epoch, phase, |late| {
            let backoff = backoff.get_or_insert_with(Backoff::start);
            let (ticks, asks) = (backoff.pause().as_nanos() as u64, backoff.is_question_due());
            for peer in late {
                self.report[report::WAITS + peer].fetch_add(ticks, Ordering::Relaxed);
                culprit = culprit.or_else(|| (asks && is_lost(peer)).then_some(peer));
            }
            if asks && crate::interrupt::is_requested() {
                culprit = Some(self.setup.rank);
            }
            culprit.is_none() && backoff.waited() < self.setup.deadline
        })
        .map_err(|told| culprit.map_or(told, |culprit| flags::failure(culprit, phase)))
    }

    fn fail(&mut self, failure: u64) {
        (self.state.failure, self.state.rounds, *self.poison) = (failure, 0, 1);
        self.report[report::FAILURE].store(failure, Ordering::Release);
        if self.setup.delivery == Delivery::Direct {
            self.signal(failure);
        }
    }

    /// What all ranks have posted for this step. It may be read once the counts have been waited for.
    pub fn all_posted(&self) -> &'a [u32] {
        let words = self.setup.ranks * self.setup.buckets.count_words;
        // SAFETY: every peer has written this half, and leaves it until we have begun another step.
        unsafe { self.counts_of(self.setup.signals.all_counts, 0).slice(words) }
    }

    fn misplaced_rank(&self) -> Option<usize> {
        let first = self.setup.buckets.counted + stamp::FINGERPRINT;
        let (posted, words) = (self.all_posted(), self.setup.buckets.count_words);
        let fingerprint = |rank: usize| posted[rank * words..][..words].get(first..first + 2);
        let expected = fingerprint(0)?;
        (1..self.setup.ranks).find(|&rank| fingerprint(rank) != Some(expected))
    }

    /// Finds each bucket's total, and the numbers that our rows have in it.
    fn number_rows(&mut self, layer: &LayerTables) {
        let RankSetup { rank, ranks, buckets, .. } = *self.setup;
        let Buckets { count: buckets, counted, count_words, are_slots: shares_rows, .. } = buckets;
        let counts = self.all_posted();
        if let Some(earlier) = self.setup.plan.earlier {
            let own = self.setup.buckets.owners.of(rank);
            // SAFETY: the table is ours, and this long.
            let earlier = unsafe { earlier.slice_mut::<u32>(ranks * own.len()) };
            for (local, bucket) in own.clone().enumerate() {
                let mut rows = 0_u32;
                for source in 0..ranks {
                    earlier[source * own.len() + local] = rows;
                    rows = rows.wrapping_add(counts[source * count_words + bucket]);
                }
            }
        }
        let Some(replicas) = layer.replicas.filter(|_| shares_rows) else {
            for (bucket, plan) in self.plans.iter_mut().enumerate() {
                let sum = |sources: std::ops::Range<usize>| {
                    sources
                        .map(|source| counts[source * count_words + bucket])
                        .fold(0, u32::wrapping_add)
                };
                let before = sum(0..rank);
                plan.total = before.wrapping_add(sum(rank..ranks));
                plan.number_shift = before.wrapping_sub(self.sent_offsets[bucket]);
            }
            return;
        };
        // SAFETY: the caller of the handshake vouches for the table, and the offsets are ours.
        let (table, offsets) = unsafe {
            (Table::of(&replicas), self.setup.sent.bucket_offsets.slice_mut::<u32>(buckets + 1))
        };
        for expert in 0..counted {
            let (slots, turn) =
                (table.slots_of(expert), counts[counted + stamp::TURN].wrapping_add(expert as u32));
            let count_of = |source| counts[source * count_words + expert];
            share_rows(&replicas, slots, turn as usize, count_of, self.plans, self.slot_counts);
            let mut position = self.sent_offsets[expert];
            for slot in slots.iter().map(|&slot| slot as usize) {
                self.plans[slot].number_shift =
                    self.plans[slot].number_shift.wrapping_sub(position);
                position = position.wrapping_add(self.slot_counts[slot]);
            }
        }
        for (slot, &rows) in self.slot_counts.iter().enumerate() {
            offsets[slot + 1] = offsets[slot].wrapping_add(rows);
        }
    }

    fn record(&mut self, layer: &LayerTables) {
        let (Some(record), setup) = (&layer.record, self.setup) else { return };
        self.state.first_token = u64::MAX;
        // SAFETY: the caller of the handshake vouches for the recorder and the table.
        unsafe {
            if self.state.rounds > 0
                && let Some(mut entry) = Entry::begin(record, layer.tokens, setup.slots)
            {
                self.state.first_token = entry.first_token;
                let rows = match &*self.slot_counts {
                    [] => setup.sent.counts.slice(setup.buckets.counted),
                    apart => apart,
                };
                match &layer.replicas {
                    Some(table) => entry.add_slots(&Table::of(table), record.experts, 0, rows),
                    None => entry.add(0, rows),
                }
            }
        }
        if setup.form.by_token {
            self.slot_counts.fill(0);
        }
    }

    /// Finds how many rounds the busiest rank needs.
    fn plan_step(&mut self) {
        let RankSetup { ranks, buckets: Buckets { owners, .. }, limits, .. } = *self.setup;
        let Capacities { round_rows, max_rounds, .. } = limits;
        let is_masked = matches!(self.setup.received.layout.arrangement, Arrangement::Masked(_));
        let mut peak = 0;
        for owner in 0..ranks {
            let mut start = 0_u32;
            for plan in &mut self.plans[owners.of(owner)] {
                let total = plan.total;
                plan.start = start;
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
        let RankSetup { rank, ranks, buckets: Buckets { owners, .. }, delivery, .. } = *self.setup;
        let Capacities { round_rows, max_tokens, .. } = self.setup.limits;
        let is_used = round < self.state.rounds as usize;
        // SAFETY: there is a cursor for each rank, and no other call runs.
        let (cursors, offsets) = unsafe {
            let RankSetup { plan, sent, buckets, .. } = *self.setup;
            let (cursors, bucket_offsets, buckets) =
                (plan.cursors, sent.bucket_offsets, buckets.count);
            (cursors.slice_mut::<Cursor>(ranks), bucket_offsets.slice::<u32>(buckets + 1))
        };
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
                row = row.wrapping_add(match self.setup.received.layout.arrangement {
                    Arrangement::Blocks(block) => (size as usize).next_multiple_of(block) as u32,
                    Arrangement::Masked(max_rows) => max_rows as u32,
                });
            }
            if owner == rank {
                (self.state.live, self.starts[self.sizes.len()]) = (record, row);
            }
            let start = match delivery {
                Delivery::Padded => (owner * max_tokens) as u32,
                _ => offsets[owners.of(owner).start],
            };
            *cursor =
                Cursor { records: 0, returns: if round == 0 { 0 } else { cursor.returns }, start };
        }
    }
}
