//! Reading the records that have arrived on the host, and answering them.
//!
//! The unsafe functions have the contract of [`crate::ops`].

use super::handshake::Rank;
use super::send::{MAX_SLOTS, NONE};
use super::{HostRows, Mover};
use crate::Arrangement;
use crate::ops::{Address, Matrix, Peer, Wiring, header};
use crate::reference::Cells;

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
