//! Reading the records that have arrived on the host, and answering them.
//!
//! The unsafe functions have the contract of [`crate::ops`].

use super::handshake::Rank;
use super::low_latency::Numbering;
use super::send::{MAX_SLOTS, NONE, peer_row};
use super::{HostRows, Mover};
use crate::Arrangement;
use crate::ops::{Address, Peer, RankSetup, Tokens, header};
use crate::reference::Cells;

/// A record that has arrived.
pub(super) struct Record<'a> {
    index: usize,
    pub words: &'a [u32],
    pub targets: &'a [u32],
    weights: &'a [u32],
    numbering: Option<&'a Numbering<'a>>,
}

impl Record<'_> {
    fn is_from(&self, rank: usize) -> bool {
        self.words[header::SOURCE] as usize == rank
    }

    /// Its rows of this round's layout, each with its slot and its weight.
    fn rows(&self, setup: &RankSetup) -> impl Iterator<Item = (usize, usize, f32)> {
        let slots = (0..setup.slots).filter(|&slot| self.targets[slot] != NONE);
        slots.take(if setup.form.by_token { 1 } else { MAX_SLOTS }).filter_map(move |slot| {
            let row = match self.numbering {
                Some(numbering) => numbering.row(self, slot)?,
                None if setup.form.by_token => self.words[header::ROW],
                None => self.targets[slot],
            } as usize;
            (row < setup.received.input.rows)
                .then(|| (slot, row, f32::from_bits(self.weights[slot])))
        })
    }
}

/// Calls `visit` for each record in the inbox but the holes, from any thread.
unsafe fn for_each_record(
    rows: &impl HostRows,
    setup: &RankSetup,
    arrived: Option<usize>,
    visit: impl Fn(Record<'_>, &dyn Mover) + Sync,
) {
    // SAFETY: the caller's promise.
    let live = unsafe { Rank::of(setup) }.state.live as usize;
    if live == 0 {
        return;
    }
    // SAFETY: the caller's promise, and rows are live only once the counts have been waited for.
    let numbering = unsafe { Numbering::of(setup) };
    let numbering = numbering.as_ref();
    let records = numbering.map(Numbering::records).or(arrived).unwrap_or(live);
    let records = records.min(setup.inbox.headers.rows);
    rows.share(records, setup.inbox.rows.row_bytes(), &|indices, mover| {
        for index in indices.filter(|&index| numbering.is_none_or(|it| it.was_sent(index))) {
            // SAFETY: the header is in the inbox, which no peer writes until we next signal.
            let words =
                unsafe { setup.inbox.headers.row(index).slice::<u32>(setup.inbox.headers.cols) };
            let (targets, weights) = words[header::TARGETS..].split_at(setup.slots);
            if (words[header::SOURCE] as usize) < setup.ranks {
                visit(Record { index, words, targets, weights, numbering }, mover);
            }
        }
    });
}

/// At low latency, the rows of our `own` tokens are not in the inbox.
pub(super) unsafe fn receive(
    rows: &impl HostRows,
    setup: &RankSetup,
    arrived: Option<usize>,
    own: Option<&Tokens>,
) {
    let (received, slots) = (&setup.received, setup.slots);
    // SAFETY: the caller's promise. Each row of the layout is one record's alone.
    unsafe {
        write_index(setup);
        for_each_record(rows, setup, arrived, |record, mover| {
            let (mut to, mut copies) = ([Address(0); MAX_SLOTS], 0);
            let lands = setup.form.lands_in_layout;
            let place = if lands { record.words[header::ROW] as usize } else { record.index };
            let own = own.filter(|_| record.is_from(setup.rank));
            let (inbox, inbox_scales, place, index) = match own {
                Some(own) => (own.rows, own.scales, place / setup.ranks, place / setup.ranks),
                None => (setup.inbox.rows, setup.inbox.scales, place, record.index),
            };
            if place >= inbox.rows {
                return;
            }
            // The row where the token has landed comes last, since weighing overwrites it.
            let is_source = |&(_, row, _): &(usize, usize, f32)| lands && row == place;
            let copies_first = record.rows(setup).filter(|row| !is_source(row));
            for (slot, row, weight) in copies_first.chain(record.rows(setup).take(lands.into())) {
                if own.is_some() && setup.form.keeps_own_outputs {
                    let returned = setup.sent.returned.offset(4 * (place * slots + slot));
                    returned.pointer::<u32>().write((setup.limits.max_tokens * slots + row) as u32);
                }
                if setup.form.by_token {
                    let ours = |table: Address| table.offset(4 * row * slots).slice_mut(slots);
                    ours(received.experts).copy_from_slice(record.targets);
                    ours(received.weights).copy_from_slice(&record.weights[..slots]);
                } else {
                    received.weights.offset(4 * row).pointer::<f32>().write(weight);
                }
                if let Some((from, to)) = inbox_scales.zip(received.scales) {
                    for col in 0..from.cols {
                        let (i, j) = if received.column_major { (col, row) } else { (row, col) };
                        Cells::of(to).set_integer(i, j, Cells::of(from).integer(index, col));
                    }
                }
                if setup.form.weighs_input {
                    let (from, to) = (Cells::of(inbox), Cells::of(received.input));
                    for col in 0..to.cols() {
                        to.set_float(row, col, from.float(place, col) * weight);
                    }
                } else if !lands || row != place {
                    to[copies] = received.input.row(row);
                    copies += 1;
                }
            }
            mover.copy_row(inbox.row(place), &to[..copies], inbox.row_bytes());
        });
    }
}

/// Writes all of the index that follows from the counts, and pads what the last round filled.
unsafe fn write_index(setup: &RankSetup) {
    let (received, rows) = (&setup.received, setup.received.input.rows);
    let width = if setup.form.by_token { setup.slots } else { 1 };
    // SAFETY: the caller's promise.
    let Rank { state, sizes, starts, .. } = unsafe { Rank::of(setup) };
    // SAFETY: each array is as long as the rank's set-up says, and is borrowed once.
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
    if setup.form.by_token {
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

pub(super) unsafe fn send_back(rows: &impl HostRows, setup: &RankSetup, arrived: Option<usize>) {
    let output = setup.received.output;
    // SAFETY: the caller's promise. Each return row is one record's alone, and its rank has
    // finished the last step's sum, since it has sent us rows since.
    unsafe {
        let peers = setup.peers.slice::<Peer>(setup.ranks);
        for_each_record(rows, setup, arrived, |record, mover| {
            if setup.form.keeps_own_outputs && record.is_from(setup.rank) {
                return;
            }
            let peer = &peers[record.words[header::SOURCE] as usize];
            let home = |index: usize| {
                let row =
                    record.words[header::HOME].wrapping_sub(peer.first_return) as usize + index;
                (row < peer.return_rows as usize)
                    .then(|| peer_row(peer.returns, setup.inbox.returns, row))
            };
            // At low latency a token has a return row for each slot, and a sum takes its first term's.
            let mut rows = record
                .rows(setup)
                .enumerate()
                .map(|(index, (slot, row, weight))| {
                    (if record.numbering.is_some() { slot } else { index }, output.row(row), weight)
                })
                .peekable();
            if !setup.form.reduces || setup.form.by_token {
                return rows.for_each(|(index, from, _)| {
                    mover.copy_row(from, home(index).as_slice(), output.row_bytes());
                });
            }
            let Some(to) = rows.peek().and_then(|first| home(first.0)) else { return };
            let (mut terms, mut count) = ([(0.0, Address(0)); MAX_SLOTS], 0);
            for (_, from, weight) in rows {
                terms[count] = (if setup.form.weights_applied { 1.0 } else { weight }, from);
                count += 1;
            }
            mover.sum_rows(&terms[..count], to, output.dtype, output.cols);
        });
    }
}
