//! Writing records on the host.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use super::handshake::{Plan, Rank};
use super::record::record_token;
use super::{HostRows, Mover, Table};
use crate::Faults;
use crate::limits::{MAX_SHARED_EXPERTS, MAX_TOP_K};
use crate::ops::{
    Address, Cursor, Delivery, Matrix, Peer, RankSetup, RanksCall, Tokens, header, stamp,
};
use crate::reference::{Target, Targets};

pub(super) const MAX_SLOTS: usize = MAX_TOP_K + MAX_SHARED_EXPERTS;
pub(super) const NONE: u32 = u32::MAX;

pub(super) fn expert_of(
    targets: &Targets,
    token: usize,
    slot: usize,
    faults: &mut Faults,
) -> Option<usize> {
    match targets.get(token, slot, faults) {
        Target::Expert { global, .. } => Some(global),
        _ => None,
    }
}

/// A row of a peer's matrix that is laid out like ours.
pub(super) fn peer_row(address: u64, like: Matrix, row: usize) -> Address {
    Matrix { address: Address(address), ..like }.row(row)
}

fn own_turn(setup: &RankSetup) -> *mut u32 {
    setup.sent.counts.offset(4 * (setup.buckets.counted + stamp::OWN_TURN)).pointer()
}

/// # Safety
///
/// The contract of [`crate::ops`], as for the other functions here.
pub(super) unsafe fn find_ranks(setup: &RankSetup, call: &RanksCall) {
    let ids = call.assignments.ids;
    // SAFETY: the caller's promise.
    let (targets, ranks, table, Rank { slot_counts, .. }) = unsafe {
        (
            Targets::of(call.assignments),
            setup.sent.returned.slice_mut::<u32>(ids.elements()),
            call.layer.replicas.map(|table| Table::of(&table)),
            Rank::of(setup),
        )
    };
    let turn = table.as_ref().map(Table::next_turn);
    // SAFETY: with a placement the stamp is there, and it is ours.
    turn.inspect(|&turn| unsafe { own_turn(setup).write(turn) });
    let mut faults = Faults::NONE;
    for (token, ranks) in ranks.chunks_mut(ids.cols).enumerate() {
        for slot in 0..ids.cols {
            let place = expert_of(&targets, token, slot, &mut faults).map(|expert| {
                let chooser = table.as_ref().zip(turn);
                chooser
                    .map_or(expert, |(table, turn)| table.choose(expert, token + setup.rank, turn))
            });
            place.filter(|_| call.layer.record.is_some()).inspect(|&place| slot_counts[place] += 1);
            let rank = place.map_or(NONE, |place| setup.experts.owner(place) as u32);
            ranks[slot] = if ranks[..slot].contains(&rank) { NONE } else { rank };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { super::report(call.status, faults) };
}

/// One routed slot's way to its expert.
#[derive(Clone, Copy, Default)]
struct Trip {
    rank: usize,
    round: usize,
    slot: usize,
    record: u32,
    row: u32,
    target: u32,
}

struct Sender<'a> {
    setup: &'a RankSetup,
    call: &'a Tokens,
    round: usize,
    plans: &'a [Plan],
    peers: &'a [Peer],
    targets: Targets,
    positions: &'a [u32],
    weights: &'a [u32],
    /// With a placement: its table, and the turn by which rows by token have chosen.
    replicas: Option<(Table<'a>, u32)>,
    sent_offsets: &'a [u32],
    slot_counts: &'a [u32],
}

pub(super) unsafe fn send(rows: &impl HostRows, setup: &RankSetup, round: usize, call: &Tokens) {
    // SAFETY: the caller's promise.
    let Rank { state, plans, peers, sent_offsets, slot_counts, .. } = unsafe { Rank::of(setup) };
    if round >= state.rounds as usize || call.rows.rows == 0 {
        return;
    }
    let count = call.assignments.ids.elements();
    // SAFETY: the caller's promise.
    let (targets, positions, weights) = unsafe {
        (
            Targets::of(call.assignments),
            setup.sent.positions.slice(count),
            call.weights.slice(count),
        )
    };
    // SAFETY: the caller's promise.
    let replicas =
        call.layer.replicas.map(|it| unsafe { (Table::of(&it), own_turn(setup).read()) });
    let sender = Sender {
        setup,
        call,
        round,
        plans,
        peers,
        targets,
        positions,
        weights,
        replicas,
        sent_offsets,
        slot_counts,
    };
    if let Some(record) =
        call.layer.record.filter(|it| round == 0 && state.first_token < it.token_capacity as u64)
    {
        let slot_of = |index, expert| sender.slot_of(index, expert);
        for token in 0..call.rows.rows {
            // SAFETY: the handshake has just begun this step's entry.
            unsafe {
                record_token(&record, (state.first_token, token), &call.assignments, slot_of)
            };
        }
    }
    rows.share(
        call.rows.rows,
        call.rows.row_bytes() * setup.slots.min(setup.ranks),
        &|tokens, mover| {
            // SAFETY: each token is sent by one thread, and the plan keeps all ranks' records apart.
            tokens.for_each(|token| unsafe { sender.send(mover, token) });
        },
    );
}

impl Sender<'_> {
    /// The slot of `expert` that takes an assignment.
    fn slot_of(&self, index: usize, expert: usize) -> usize {
        let Some((table, turn)) = &self.replicas else { return expert };
        if self.setup.form.by_token {
            return table.choose(expert, index / self.setup.slots + self.setup.rank, *turn);
        }
        let (slots, mut end) = (table.slots_of(expert), self.sent_offsets[expert]);
        let holds = |&&slot: &&u32| {
            end += self.slot_counts[slot as usize];
            self.positions[index] < end
        };
        *slots.iter().find(holds).unwrap_or(&slots[0]) as usize
    }

    /// Lists a token's routed slots, in order.
    fn trips<'t>(&self, token: usize, trips: &'t mut [Trip]) -> &'t mut [Trip] {
        let setup = self.setup;
        let mut count = 0;
        for slot in 0..setup.slots {
            let Some(expert) = expert_of(&self.targets, token, slot, &mut Faults::default()) else {
                continue;
            };
            let place = self.slot_of(token * setup.slots + slot, expert);
            let rank = setup.experts.owner(place);
            let plan = self.plans[if setup.form.by_token { rank } else { place }];
            let number = self.positions[token * setup.slots + slot].wrapping_add(plan.number_shift);
            let row = number.wrapping_add(plan.row_shift);
            let mut trip = Trip {
                rank,
                round: plan.start.wrapping_add(number) as usize / setup.limits.round_rows,
                slot,
                record: number.wrapping_add(plan.record_shift),
                row,
                target: row,
            };
            if setup.form.by_token {
                // Only the token's first slot on a rank was counted.
                let first = trips[..count].iter().find(|first| first.rank == rank);
                let target = (place - setup.experts.of(rank).start) as u32;
                trip = Trip { slot, target, ..*first.unwrap_or(&trip) };
            }
            trips[count] = trip;
            count += 1;
        }
        &mut trips[..count]
    }

    unsafe fn send(&self, mover: &dyn Mover, token: usize) {
        let (setup, call) = (self.setup, self.call);
        let mut trips = [Trip::default(); MAX_SLOTS];
        let trips = self.trips(token, &mut trips);
        let mut routed_slots = [0; MAX_SLOTS];
        trips.iter().zip(&mut routed_slots).for_each(|(trip, slot)| *slot = trip.slot);
        trips.sort_unstable_by_key(|trip| (trip.rank, trip.round, trip.slot));
        // SAFETY: these words are this token's alone.
        let returned =
            unsafe { setup.sent.returned.offset(4 * token * setup.slots).slice_mut(setup.slots) };
        if self.round == 0 {
            returned.fill(NONE);
        }

        let (mut to, mut scales_to, mut copies) =
            ([Address(0); MAX_SLOTS], [Address(0); MAX_SLOTS], 0);
        let mut returns_before = 0;
        for record in trips.chunk_by(|a, b| (a.rank, a.round) == (b.rank, b.round)) {
            let (first, before) = (record[0], returns_before);
            let returns = if setup.form.reduces { 1 } else { record.len() };
            returns_before += returns;
            if first.round != self.round {
                continue;
            }
            let (place, home, return_row) = match setup.delivery {
                Delivery::Direct => {
                    let home = (token * setup.limits.token_returns + before) as u32;
                    (first.record, home, home)
                }
                _ => self.take_from_cursor(first.rank, returns as u32),
            };
            // Partial sums take the token's routed slots in turn, which adds them in rank order.
            for (index, trip) in record[..returns].iter().enumerate() {
                let slot = if setup.form.reduces { routed_slots[before] } else { trip.slot };
                returned[slot] = return_row + index as u32;
            }
            // SAFETY: the caller's promise.
            if unsafe { self.write_headers(token, record, place, home) }
                && (!setup.form.lands_in_layout || (first.row as usize) < setup.inbox.rows.rows)
            {
                let (peer, place) = (&self.peers[first.rank], place as usize);
                let row = if setup.form.lands_in_layout { first.row as usize } else { place };
                to[copies] = peer_row(peer.rows, setup.inbox.rows, row);
                scales_to[copies] =
                    peer_row(peer.scales, setup.inbox.scales.unwrap_or(setup.inbox.rows), place);
                copies += 1;
            }
        }
        // SAFETY: the places are within the peers' inboxes, and this token's alone.
        unsafe {
            mover.copy_row(call.rows.row(token), &to[..copies], call.rows.row_bytes());
            if let Some(scales) = call.scales {
                mover.copy_row(scales.row(token), &scales_to[..copies], scales.row_bytes());
            }
        }
    }

    /// A place in the outbox, a home, and the return row that the home stands for.
    fn take_from_cursor(&self, rank: usize, returns: u32) -> (u32, u32, u32) {
        let cursor = self.setup.plan.cursors.offset(rank * size_of::<Cursor>());
        // SAFETY: the word is ours, and only accessed atomically while we send.
        let word = |offset| unsafe { AtomicU32::from_ptr(cursor.offset(offset).pointer()) };
        let start = word(offset_of!(Cursor, start)).load(Ordering::Relaxed);
        let record = word(offset_of!(Cursor, records)).fetch_add(1, Ordering::Relaxed);
        let home = word(offset_of!(Cursor, returns)).fetch_add(returns, Ordering::Relaxed);
        (start + record, home, start * self.setup.limits.padded_returns as u32 + home)
    }

    /// Writes a record's header and marks its holes. Returns whether the place exists.
    unsafe fn write_headers(&self, token: usize, record: &[Trip], place: u32, home: u32) -> bool {
        let setup = self.setup;
        let headers =
            Matrix { address: Address(self.peers[record[0].rank].headers), ..setup.inbox.headers };
        let header_at = |place: u32| {
            let exists = (place as usize) < setup.limits.send_records;
            // SAFETY: the place is within the peer's inbox, and this token's alone.
            exists.then(|| unsafe { headers.row(place as usize).slice_mut::<u32>(headers.cols) })
        };
        if setup.delivery == Delivery::Direct && !setup.form.by_token {
            let holes = record[1..].iter().filter_map(|trip| header_at(trip.record));
            holes.for_each(|hole| hole[header::SOURCE] = NONE);
        }
        let Some(words) = header_at(place) else { return false };
        (words[header::SOURCE], words[header::HOME]) = (setup.rank as u32, home);
        words[header::ROW] = record[0].row;
        let (targets, weights) = words[header::TARGETS..].split_at_mut(setup.slots);
        targets.fill(NONE);
        weights.fill(0);
        for trip in record {
            targets[trip.slot] = trip.target;
            weights[trip.slot] = self.weights[token * setup.slots + trip.slot];
        }
        true
    }
}
