//! Writing and reading records on the host.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};

use super::handshake::{Plan, Rank};
use super::{HostRows, Mover};
use crate::limits::{MAX_SHARED_EXPERTS, MAX_TOP_K};
use crate::ops::{Address, Cursor, Delivery, Matrix, Peer, RanksCall, SendCall, Wiring, header};
use crate::reference::{Cells, Target, Targets};
use crate::{Arrangement, Faults};

const MAX_SLOTS: usize = MAX_TOP_K + MAX_SHARED_EXPERTS;
const NONE: u32 = u32::MAX;

fn expert_of(targets: &Targets, token: usize, slot: usize, faults: &mut Faults) -> Option<usize> {
    match targets.get(token, slot, faults) {
        Target::Expert { global, .. } => Some(global),
        _ => None,
    }
}

/// # Safety
///
/// The contract of [`crate::ops`], as for the other functions here.
pub(super) unsafe fn find_ranks(call: &RanksCall) {
    let ids = call.assignments.ids;
    // SAFETY: the caller's promise.
    let (targets, ranks) =
        unsafe { (Targets::of(call.assignments), call.ranks.slice_mut::<u32>(ids.elements())) };
    let mut faults = Faults::NONE;
    for (token, ranks) in ranks.chunks_mut(ids.cols).enumerate() {
        for slot in 0..ids.cols {
            let expert = expert_of(&targets, token, slot, &mut faults);
            let rank = expert.map_or(NONE, |expert| call.experts.owner(expert) as u32);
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
    wiring: &'a Wiring,
    call: &'a SendCall,
    plans: &'a [Plan],
    peers: &'a [Peer],
    targets: Targets,
    positions: &'a [u32],
    weights: &'a [u32],
}

pub(super) unsafe fn send(rows: &impl HostRows, wiring: &Wiring, call: &SendCall) {
    // SAFETY: the caller's promise.
    let Rank { state, plans, peers, .. } = unsafe { Rank::of(wiring) };
    if call.round >= state.rounds as usize {
        return;
    }
    let count = call.assignments.ids.elements();
    // SAFETY: the caller's promise.
    let (targets, positions, weights) = unsafe {
        (
            Targets::of(call.assignments),
            wiring.sent_positions.slice(count),
            call.weights.slice(count),
        )
    };
    let sender = Sender { wiring, call, plans, peers, targets, positions, weights };
    rows.share(
        call.rows.rows,
        call.rows.row_bytes() * wiring.slots.min(wiring.ranks),
        &|tokens, mover| {
            // SAFETY: each token is sent by one thread, and the plan keeps all ranks' records apart.
            tokens.for_each(|token| unsafe { sender.send(mover, token) });
        },
    );
}

impl Sender<'_> {
    /// Lists a token's routed slots, in order.
    fn trips<'t>(&self, token: usize, trips: &'t mut [Trip]) -> &'t mut [Trip] {
        let wiring = self.wiring;
        let mut count = 0;
        for slot in 0..wiring.slots {
            let Some(expert) = expert_of(&self.targets, token, slot, &mut Faults::default()) else {
                continue;
            };
            let rank = wiring.experts.owner(expert);
            let plan = self.plans[if wiring.by_token { rank } else { expert }];
            let number =
                self.positions[token * wiring.slots + slot].wrapping_add(plan.number_shift);
            let row = number.wrapping_add(plan.row_shift);
            let mut trip = Trip {
                rank,
                round: plan.start.wrapping_add(number) as usize / wiring.round_rows,
                slot,
                record: number.wrapping_add(plan.record_shift),
                row,
                target: row,
            };
            if wiring.by_token {
                // Only the token's first slot on a rank was counted.
                let first = trips[..count].iter().find(|first| first.rank == rank);
                let target = (expert - wiring.experts.of(rank).start) as u32;
                trip = Trip { slot, target, ..*first.unwrap_or(&trip) };
            }
            trips[count] = trip;
            count += 1;
        }
        &mut trips[..count]
    }

    unsafe fn send(&self, mover: &dyn Mover, token: usize) {
        let (wiring, call) = (self.wiring, self.call);
        let mut trips = [Trip::default(); MAX_SLOTS];
        let trips = self.trips(token, &mut trips);
        let mut routed_slots = [0; MAX_SLOTS];
        trips.iter().zip(&mut routed_slots).for_each(|(trip, slot)| *slot = trip.slot);
        trips.sort_unstable_by_key(|trip| (trip.rank, trip.round, trip.slot));
        // SAFETY: these words are this token's alone.
        let returned =
            unsafe { wiring.returned.offset(4 * token * wiring.slots).slice_mut(wiring.slots) };
        if call.round == 0 {
            returned.fill(NONE);
        }

        let (mut to, mut scales_to, mut copies) =
            ([Address(0); MAX_SLOTS], [Address(0); MAX_SLOTS], 0);
        let mut returns_before = 0;
        for record in trips.chunk_by(|a, b| (a.rank, a.round) == (b.rank, b.round)) {
            let (first, before) = (record[0], returns_before);
            let returns = if wiring.reduces { 1 } else { record.len() };
            returns_before += returns;
            if first.round != call.round {
                continue;
            }
            let (place, home, return_row) = match wiring.delivery {
                Delivery::Direct => {
                    let home = (token * wiring.token_returns + before) as u32;
                    (first.record, home, home)
                }
                _ => self.take_from_cursor(first.rank, returns as u32),
            };
            // Partial sums take the token's routed slots in turn, which adds them in rank order.
            for (index, trip) in record[..returns].iter().enumerate() {
                let slot = if wiring.reduces { routed_slots[before] } else { trip.slot };
                returned[slot] = return_row + index as u32;
            }
            // SAFETY: the caller's promise.
            if unsafe { self.write_headers(token, record, place, home) } {
                let (peer, place) = (&self.peers[first.rank], place as usize);
                let at =
                    |address, like: Matrix| Matrix { address: Address(address), ..like }.row(place);
                to[copies] = at(peer.rows, wiring.inbox);
                scales_to[copies] = at(peer.scales, wiring.inbox_scales.unwrap_or(wiring.inbox));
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
        let cursor = self.wiring.cursors.offset(rank * size_of::<Cursor>());
        // SAFETY: the word is ours, and only accessed atomically while we send.
        let word = |offset| unsafe { AtomicU32::from_ptr(cursor.offset(offset).pointer()) };
        let start = word(offset_of!(Cursor, start)).load(Ordering::Relaxed);
        let record = word(offset_of!(Cursor, records)).fetch_add(1, Ordering::Relaxed);
        let home = word(offset_of!(Cursor, returns)).fetch_add(returns, Ordering::Relaxed);
        (start + record, home, start * self.wiring.padded_returns as u32 + home)
    }

    /// Writes a record's header and marks its holes. Returns whether the place exists.
    unsafe fn write_headers(&self, token: usize, record: &[Trip], place: u32, home: u32) -> bool {
        let wiring = self.wiring;
        let headers =
            Matrix { address: Address(self.peers[record[0].rank].headers), ..wiring.headers };
        let header_at = |place: u32| {
            let exists = (place as usize) < wiring.send_records;
            // SAFETY: the place is within the peer's inbox, and this token's alone.
            exists.then(|| unsafe { headers.row(place as usize).slice_mut::<u32>(headers.cols) })
        };
        if wiring.delivery == Delivery::Direct && !wiring.by_token {
            let holes = record[1..].iter().filter_map(|trip| header_at(trip.record));
            holes.for_each(|hole| hole[header::SOURCE] = NONE);
        }
        let Some(words) = header_at(place) else { return false };
        (words[header::SOURCE], words[header::HOME]) = (wiring.rank as u32, home);
        words[header::ROW] = record[0].row;
        let (targets, weights) = words[header::TARGETS..].split_at_mut(wiring.slots);
        targets.fill(NONE);
        weights.fill(0);
        for trip in record {
            targets[trip.slot] = trip.target;
            weights[trip.slot] = self.weights[token * wiring.slots + trip.slot];
        }
        true
    }
}

/// A record that has arrived.
struct Record<'a> {
    index: usize,
    words: &'a [u32],
    targets: &'a [u32],
    weights: &'a [u32],
}

impl Record<'_> {
    /// Its rows of the layout, each with its weight.
    fn rows(&self, wiring: &Wiring) -> impl Iterator<Item = (usize, f32)> {
        let rows = if wiring.by_token { &self.words[header::ROW..][..1] } else { self.targets };
        let limit = wiring.received.input.rows;
        let weighted = rows.iter().zip(self.weights);
        weighted
            .map(|(&row, &bits)| (row as usize, f32::from_bits(bits)))
            .filter(move |r| r.0 < limit)
    }
}

/// Calls `visit` for each record in the inbox but the holes, from any thread.
unsafe fn for_each_record(
    rows: &impl HostRows,
    wiring: &Wiring,
    arrived: Option<usize>,
    visit: impl Fn(Record<'_>, &dyn Mover) + Sync,
) {
    // SAFETY: the caller's promise.
    let live = unsafe { Rank::of(wiring) }.state.live as usize;
    let records = if live == 0 { 0 } else { arrived.unwrap_or(live).min(wiring.headers.rows) };
    rows.share(records, wiring.inbox.row_bytes(), &|indices, mover| {
        for index in indices {
            // SAFETY: the header is in the inbox, which no peer writes until we next signal.
            let words = unsafe { wiring.headers.row(index).slice::<u32>(wiring.headers.cols) };
            let (targets, weights) = words[header::TARGETS..].split_at(wiring.slots);
            if (words[header::SOURCE] as usize) < wiring.ranks {
                visit(Record { index, words, targets, weights }, mover);
            }
        }
    });
}

pub(super) unsafe fn receive(rows: &impl HostRows, wiring: &Wiring, arrived: Option<usize>) {
    let (received, slots) = (&wiring.received, wiring.slots);
    // SAFETY: the caller's promise. Each row of the layout is one record's alone.
    unsafe {
        write_index(wiring);
        for_each_record(rows, wiring, arrived, |record, mover| {
            let (mut to, mut copies) = ([Address(0); MAX_SLOTS], 0);
            for (row, weight) in record.rows(wiring) {
                if wiring.by_token {
                    let ours = |table: Address| table.offset(4 * row * slots).slice_mut(slots);
                    ours(received.experts).copy_from_slice(record.targets);
                    ours(received.weights).copy_from_slice(record.weights);
                } else {
                    received.weights.offset(4 * row).pointer::<f32>().write(weight);
                }
                if let Some((from, to)) = wiring.inbox_scales.zip(received.scales) {
                    for col in 0..from.cols {
                        let (i, j) = if received.column_major { (col, row) } else { (row, col) };
                        Cells::of(to).set_integer(i, j, Cells::of(from).integer(record.index, col));
                    }
                }
                if wiring.weighs_input {
                    let (from, to) = (Cells::of(wiring.inbox), Cells::of(received.input));
                    for col in 0..to.cols() {
                        to.set_float(row, col, from.float(record.index, col) * weight);
                    }
                } else {
                    to[copies] = received.input.row(row);
                    copies += 1;
                }
            }
            mover.copy_row(wiring.inbox.row(record.index), &to[..copies], wiring.inbox.row_bytes());
        });
    }
}

/// Writes all of the index that follows from the counts, and pads what the last round filled.
unsafe fn write_index(wiring: &Wiring) {
    let (received, rows) = (&wiring.received, wiring.received.input.rows);
    let width = if wiring.by_token { wiring.slots } else { 1 };
    // SAFETY: the caller's promise.
    let Rank { state, sizes, starts, .. } = unsafe { Rank::of(wiring) };
    // SAFETY: each array is as long as the wiring says, and is borrowed once.
    let words = |address: Option<Address>, len| unsafe {
        address.map_or(&mut [][..], |address| address.slice_mut::<u32>(len))
    };
    let total = (starts[sizes.len()] as usize).min(rows);
    let stale = rows - std::mem::replace(&mut state.clean_rows, (rows - total) as u32) as usize;
    let used = total.max(stale);
    words(Some(received.counts), sizes.len()).copy_from_slice(sizes);
    words(Some(received.offsets), starts.len()).copy_from_slice(starts);
    words(Some(received.total), 2).copy_from_slice(&[total as u32, rows as u32]);
    let (experts, indices) =
        (words(Some(received.experts), used * width), words(received.indices, used));
    experts.fill(NONE);
    indices.fill(received.padding());
    words(Some(received.weights), used * width).fill(0);
    if wiring.by_token {
        return;
    }

    let blocks = words(received.block_experts, received.layout.blocks_in(used));
    blocks.fill(NONE);
    for (expert, (&start, &size)) in starts.iter().zip(&*sizes).enumerate() {
        let live = (start as usize).min(total)..(start as usize + size as usize).min(total);
        experts[live.clone()].fill(expert as u32);
        live.clone().for_each(|row| indices[row] = row as u32);
        if let Arrangement::Blocks(block) = received.layout.arrangement {
            blocks[live.start / block..live.end.div_ceil(block)].fill(expert as u32);
        }
    }
}

pub(super) unsafe fn send_back(rows: &impl HostRows, wiring: &Wiring, arrived: Option<usize>) {
    let output = wiring.received.output;
    // SAFETY: the caller's promise. Each return row is one record's alone, and its rank has
    // finished the last step's sum, since it has sent us rows since.
    unsafe {
        let peers = wiring.peers.slice::<Peer>(wiring.ranks);
        for_each_record(rows, wiring, arrived, |record, mover| {
            let peer = &peers[record.words[header::SOURCE] as usize];
            let home = |index: usize| {
                let row =
                    record.words[header::HOME].wrapping_sub(peer.first_return) as usize + index;
                let returns = Matrix { address: Address(peer.returns), ..wiring.returns };
                (row < peer.return_rows as usize).then(|| returns.row(row))
            };
            let (mut terms, mut count) = ([(0.0, Address(0)); MAX_SLOTS], 0);
            for (row, weight) in record.rows(wiring) {
                terms[count] = (if wiring.weights_applied { 1.0 } else { weight }, output.row(row));
                count += 1;
            }
            if wiring.reduces && !wiring.by_token {
                if let Some(to) = home(0) {
                    mover.sum_rows(&terms[..count], to, output.dtype, output.cols);
                }
                return;
            }
            for (index, &(_, from)) in terms[..count].iter().enumerate() {
                mover.copy_row(from, home(index).as_slice(), output.row_bytes());
            }
        });
    }
}
