//! Reading the records that have arrived on the host, and answering them.
//!
//! The unsafe functions have the contract of [`crate::ops`].

use super::handshake::Rank;
use super::send::{MAX_SLOTS, NONE};
use super::{HostRows, Mover};
use crate::Arrangement;
use crate::ops::{Address, Matrix, Peer, RankSetup, header};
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
    fn rows(&self, setup: &RankSetup) -> impl Iterator<Item = (usize, f32)> {
        let rows = if setup.form.by_token { &self.words[header::ROW..][..1] } else { self.targets };
        let limit = setup.received.input.rows;
        let weighted = rows.iter().zip(self.weights);
        weighted
            .map(|(&row, &bits)| (row as usize, f32::from_bits(bits)))
            .filter(move |r| r.0 < limit)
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
    let records = if live == 0 { 0 } else { arrived.unwrap_or(live).min(setup.inbox.headers.rows) };
    rows.share(records, setup.inbox.rows.row_bytes(), &|indices, mover| {
        for index in indices {
            // SAFETY: the header is in the inbox, which no peer writes until we next signal.
            let words =
                unsafe { setup.inbox.headers.row(index).slice::<u32>(setup.inbox.headers.cols) };
            let (targets, weights) = words[header::TARGETS..].split_at(setup.slots);
            if (words[header::SOURCE] as usize) < setup.ranks {
                visit(Record { index, words, targets, weights }, mover);
            }
        }
    });
}

pub(super) unsafe fn receive(rows: &impl HostRows, setup: &RankSetup, arrived: Option<usize>) {
    let (received, slots) = (&setup.received, setup.slots);
    // SAFETY: the caller's promise. Each row of the layout is one record's alone.
    unsafe {
        write_index(setup);
        for_each_record(rows, setup, arrived, |record, mover| {
            let (mut to, mut copies) = ([Address(0); MAX_SLOTS], 0);
            for (row, weight) in record.rows(setup) {
                if setup.form.by_token {
                    let ours = |table: Address| table.offset(4 * row * slots).slice_mut(slots);
                    ours(received.experts).copy_from_slice(record.targets);
                    ours(received.weights).copy_from_slice(record.weights);
                } else {
                    received.weights.offset(4 * row).pointer::<f32>().write(weight);
                }
                if let Some((from, to)) = setup.inbox.scales.zip(received.scales) {
                    for col in 0..from.cols {
                        let (i, j) = if received.column_major { (col, row) } else { (row, col) };
                        Cells::of(to).set_integer(i, j, Cells::of(from).integer(record.index, col));
                    }
                }
                if setup.form.weighs_input {
                    let (from, to) = (Cells::of(setup.inbox.rows), Cells::of(received.input));
                    for col in 0..to.cols() {
                        to.set_float(row, col, from.float(record.index, col) * weight);
                    }
                } else {
                    to[copies] = received.input.row(row);
                    copies += 1;
                }
            }
            mover.copy_row(
                setup.inbox.rows.row(record.index),
                &to[..copies],
                setup.inbox.rows.row_bytes(),
            );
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
            let peer = &peers[record.words[header::SOURCE] as usize];
            let home = |index: usize| {
                let row =
                    record.words[header::HOME].wrapping_sub(peer.first_return) as usize + index;
                let returns = Matrix { address: Address(peer.returns), ..setup.inbox.returns };
                (row < peer.return_rows as usize).then(|| returns.row(row))
            };
            let (mut terms, mut count) = ([(0.0, Address(0)); MAX_SLOTS], 0);
            for (row, weight) in record.rows(setup) {
                terms[count] =
                    (if setup.form.weights_applied { 1.0 } else { weight }, output.row(row));
                count += 1;
            }
            if setup.form.reduces && !setup.form.by_token {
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
