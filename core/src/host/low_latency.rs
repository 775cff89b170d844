//! The protocol for decoding on the host: numbering rows as they leave, and placing them by number.
//!
//! The unsafe functions have the contract of [`crate::ops`].

use super::handshake::{Plan, Rank};
use super::inbox::Record;
use super::record::record_token;
use super::send::{MAX_SLOTS, NONE, expert_of, peer_row};
use super::{HostRows, Table};
use crate::Faults;
use crate::ops::{Address, Peer, PostCall, RankSetup, Tokens, header, stamp};
use crate::reference::Targets;

/// Our tables by assignment.
struct Sent<'a> {
    slots: &'a mut [u32],
    numbers: &'a mut [u32],
    returned: &'a mut [u32],
}

impl Sent<'_> {
    unsafe fn of(setup: &RankSetup, tokens: usize) -> Self {
        let slots = setup.sent.slots.expect("a low-latency exchange has the table");
        // SAFETY: the tables are ours, apart, and have room for `max_tokens`.
        let [slots, numbers, returned] = [slots, setup.sent.positions, setup.sent.returned]
            .map(|table| unsafe { table.slice_mut(tokens * setup.slots) });
        Self { slots, numbers, returned }
    }
}

pub(super) unsafe fn post(rows: &impl HostRows, setup: &RankSetup, call: &PostCall) {
    let tokens = &call.tokens;
    // SAFETY: the caller's promise.
    let mut rank = unsafe { Rank::of(setup) };
    if rank.has_failed() {
        return;
    }
    // SAFETY: the caller's promise.
    let sent = unsafe { number_assignments(setup, call, rank.slot_counts) };
    let (peers, sent) = (rank.peers, &sent);
    let bytes = tokens.rows.row_bytes() * setup.slots.min(setup.ranks);
    rows.share(tokens.rows.rows, bytes, &|range, mover| {
        for token in range {
            let record = token * setup.ranks + setup.rank;
            let (mut to, mut scales_to, mut copies) =
                ([Address(0); MAX_SLOTS], [Address(0); MAX_SLOTS], 0);
            for (index, peer) in peers.iter().enumerate() {
                // SAFETY: the record is this token's alone, and its peer has answered the last step.
                if unsafe { write_header(setup, call, sent, token, (index, peer)) }
                    && index != setup.rank
                {
                    let like = setup.inbox.scales.unwrap_or(setup.inbox.rows);
                    to[copies] = peer_row(peer.rows, setup.inbox.rows, record);
                    scales_to[copies] = peer_row(peer.scales, like, record);
                    copies += 1;
                }
            }
            // SAFETY: likewise.
            unsafe {
                mover.copy_row(tokens.rows.row(token), &to[..copies], tokens.rows.row_bytes());
                if let Some(scales) = tokens.scales {
                    mover.copy_row(scales.row(token), &scales_to[..copies], scales.row_bytes());
                }
            }
        }
    });
    rank.post_counts();
    rank.signal_next();
}

/// Chooses each assignment's slot, numbers it within its bucket, and fills in what is posted.
unsafe fn number_assignments<'a>(
    setup: &RankSetup,
    call: &PostCall,
    slot_counts: &mut [u32],
) -> Sent<'a> {
    let (layer, tokens) = (&call.tokens.layer, call.tokens.rows.rows);
    // SAFETY: the caller's promise.
    let (targets, table, sent, words) = unsafe {
        (
            Targets::of(call.tokens.assignments),
            layer.replicas.map(|table| Table::of(&table)),
            Sent::of(setup, tokens),
            setup.sent.counts.slice_mut::<u32>(setup.buckets.count_words),
        )
    };
    words[words.len() - 1] = tokens as u32;
    let (counts, stamp) = words.split_at_mut(setup.buckets.count);
    counts.fill(0);
    if let Some(table) = table.as_ref().filter(|_| !call.repeats) {
        table.stamp(stamp, table.take_turn());
    }
    let mut faults = Faults::NONE;
    for token in 0..tokens {
        let first = token * setup.slots;
        for index in first..first + setup.slots {
            let slot = expert_of(&targets, token, index - first, &mut faults).map(|expert| {
                let choose = |it: &Table| it.choose(expert, token + setup.rank, stamp[stamp::TURN]);
                table.as_ref().map_or(expert, choose)
            });
            sent.slots[index] = slot.map_or(NONE, |slot| slot as u32);
            let is_whole = slot.is_some() && !setup.form.reduces;
            sent.returned[index] = if is_whole { index as u32 } else { NONE };
            let Some(mut bucket) = slot else { continue };
            if setup.form.by_token {
                slot_counts[bucket] += u32::from(layer.record.is_some());
                bucket = setup.experts.owner(bucket);
                let theirs = setup.experts.of(bucket);
                if sent.slots[first..index].iter().any(|&slot| theirs.contains(&(slot as usize))) {
                    continue;
                }
            }
            sent.numbers[index] = counts[bucket];
            counts[bucket] += 1;
        }
    }
    // SAFETY: the caller's promise.
    unsafe { super::report(call.status, faults) };
    sent
}

/// Writes a token's header at a peer, and returns whether the token goes there.
unsafe fn write_header(
    setup: &RankSetup,
    call: &PostCall,
    sent: &Sent<'_>,
    token: usize,
    (rank, peer): (usize, &Peer),
) -> bool {
    let (first, slots, theirs) = (token * setup.slots, setup.slots, setup.experts.of(rank));
    let at = peer_row(peer.headers, setup.inbox.headers, token * setup.ranks + setup.rank);
    // SAFETY: the caller's promise.
    let (words, weights) = unsafe {
        (
            at.slice_mut::<u32>(setup.inbox.headers.cols),
            call.tokens.weights.offset(4 * first).slice::<u32>(slots),
        )
    };
    let is_theirs = |slot: &usize| theirs.contains(&(sent.slots[first + slot] as usize));
    let Some(leader) = (0..slots).find(is_theirs) else {
        words[header::SOURCE] = NONE;
        return false;
    };
    (words[header::SOURCE], words[header::HOME]) = (setup.rank as u32, first as u32);
    words[header::ROW] = sent.numbers[first + leader];
    for slot in 0..slots {
        let values = match is_theirs(&slot) {
            true => {
                let local = sent.slots[first + slot] - theirs.start as u32;
                [local, weights[slot], sent.numbers[first + slot]]
            }
            false => [NONE, 0, 0],
        };
        for (part, value) in values.into_iter().enumerate() {
            words[header::TARGETS + part * slots + slot] = value;
        }
    }
    true
}

/// Does for our own tokens what had to wait for the step's plan.
pub(super) unsafe fn settle_own_tokens(setup: &RankSetup, call: &Tokens) {
    let tokens = call.layer.tokens;
    // SAFETY: the caller's promise.
    let (Rank { state, plans, .. }, sent) = unsafe { (Rank::of(setup), Sent::of(setup, tokens)) };
    if state.rounds == 0 {
        return;
    }
    if let Some(record) =
        call.layer.record.filter(|it| state.first_token < it.token_capacity as u64)
    {
        for token in 0..tokens {
            let slot_of = |index: usize, _| sent.slots[index] as usize;
            // SAFETY: the handshake has just begun this step's entry.
            unsafe {
                record_token(&record, (state.first_token, token), &call.assignments, slot_of)
            };
        }
    }
    if !setup.form.reduces {
        return;
    }
    for first in (0..tokens).map(|token| token * setup.slots) {
        let routed = || (first..first + setup.slots).filter(|&index| sent.slots[index] != NONE);
        // The rank and round of each assignment, which is where its term is added.
        let (mut trips, mut count) = ([((0, 0), 0); MAX_SLOTS], 0);
        for index in routed() {
            let slot = sent.slots[index] as usize;
            let round = if setup.form.by_token {
                0
            } else {
                let Plan { start, number_shift, .. } = plans[slot];
                let number = sent.numbers[index].wrapping_add(number_shift);
                start.wrapping_add(number) as usize / setup.limits.round_rows
            };
            trips[count] = ((setup.experts.owner(slot), round), index as u32);
            count += 1;
        }
        trips[..count].sort_unstable();
        // Partial sums take the token's routed slots in turn, which adds them in rank order.
        for (sum, index) in trips[..count].chunk_by(|a, b| a.0 == b.0).zip(routed()) {
            sent.returned[index] = sum[0].1;
        }
    }
}

/// How a receiver turns its sources' numbers into rows of the planned round.
pub(super) struct Numbering<'a> {
    setup: &'a RankSetup,
    /// What all ranks have posted.
    posted: &'a [u32],
    earlier: &'a [u32],
    plans: &'a [Plan],
    sizes: &'a [u32],
    starts: &'a [u32],
}

impl<'a> Numbering<'a> {
    /// `None` unless the protocol is the low-latency one. The step has been planned.
    pub unsafe fn of(setup: &'a RankSetup) -> Option<Self> {
        let (earlier, own) = (setup.plan.earlier?, setup.buckets.owners.of(setup.rank));
        // SAFETY: the caller's promise.
        let (rank, earlier) = unsafe { (Rank::of(setup), earlier.slice(setup.ranks * own.len())) };
        let posted = rank.all_posted();
        let Rank { plans, sizes, starts, .. } = rank;
        Some(Self { setup, posted, earlier, plans: &plans[own], sizes, starts })
    }

    fn tokens_of(&self, source: usize) -> usize {
        self.posted[(source + 1) * self.setup.buckets.count_words - 1] as usize
    }

    /// The records that may have been written.
    pub fn records(&self) -> usize {
        let ranks = self.setup.ranks;
        ranks * (0..ranks).map(|source| self.tokens_of(source)).max().unwrap_or(0)
    }

    /// Whether a record is of this step. Others hold an older one's.
    pub fn was_sent(&self, record: usize) -> bool {
        record / self.setup.ranks < self.tokens_of(record % self.setup.ranks)
    }

    /// The row of one of a record's slots, if it is in this round.
    pub fn row(&self, record: &Record<'_>, slot: usize) -> Option<u32> {
        let (bucket, word) = match self.setup.form.by_token {
            true => (0, header::ROW),
            false => (record.targets[slot] as usize, header::TARGETS + 2 * self.setup.slots + slot),
        };
        let shift = self.plans.get(bucket)?.row_shift;
        let earlier =
            self.earlier[record.words[header::SOURCE] as usize * self.plans.len() + bucket];
        let row = earlier.wrapping_add(record.words[word]).wrapping_add(shift);
        (row.wrapping_sub(self.starts[bucket]) < self.sizes[bucket]).then_some(row)
    }
}
