//! Where everything lies in a rank's four allocations. Offsets never depend on a batch or a rank.

use super::geometry::Geometry;
use crate::DType;
use crate::host::shared::Presence;
use crate::ops::{
    ALIGNMENT, Address, BUCKET_BYTES, Buckets, Capacities, Cursor, Delivery, GATE_BYTES, Mailbox,
    Matrix, Peer, PlanTables, RankSetup, Received, RowForm, STATE_BYTES, SentTables, Signals,
    header, report,
};

/// Room for any backend's sort, so that sizes do not depend on the backend.
pub(super) const SORT_BYTES_PER_BUCKET: usize = 512;

/// One value for each allocation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allocations<T> {
    pub arena: T,
    pub workspace: T,
    pub rows: T,
    pub report: T,
}

/// Cuts an allocation into aligned pieces.
struct Carver {
    base: Address,
    bytes: usize,
}

impl Carver {
    fn at(base: Address) -> Self {
        Self { base, bytes: 0 }
    }

    fn take(&mut self, bytes: usize) -> Address {
        let start = self.base.offset(self.bytes);
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        start
    }

    fn words(&mut self, count: usize) -> Address {
        self.take(4 * count)
    }

    fn dense(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        Matrix::dense(self.take(rows * cols * dtype.size()), dtype, rows, cols)
    }

    /// Rows that each start on 16 bytes, whatever their width.
    fn aligned(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        Matrix { cols, ..self.dense(dtype, rows, cols.next_multiple_of(16 / dtype.size())) }
    }

    fn mailbox(&mut self, geometry: &Geometry, records: usize, returns: usize) -> Mailbox {
        let (spec, payload) = (&geometry.spec, geometry.spec.payload);
        let slot_words = if spec.low_latency { 3 } else { 2 };
        Mailbox {
            headers: self.dense(DType::U32, records, header::TARGETS + slot_words * geometry.slots),
            rows: match geometry.lands_in_layout && records > 0 {
                true => self.dense(payload.dtype, geometry.batch_rows(0), payload.columns),
                false => self.aligned(payload.dtype, records, payload.columns),
            },
            scales: payload.scales.map(|(dtype, cols)| self.dense(dtype, records, cols)),
            returns: self.aligned(spec.dtype, returns, spec.hidden),
        }
    }
}

impl Mailbox {
    /// The matrices that have a row for each record.
    pub(super) fn records(&self) -> impl Iterator<Item = Matrix> + use<> {
        [self.headers, self.rows].into_iter().chain(self.scales)
    }

    /// The entry of a peer for which we write here. Only peer memory has flags and counts.
    pub(super) fn as_peer(&self) -> Peer {
        Peer {
            flag: 0,
            counts: 0,
            headers: self.headers.address.0,
            rows: self.rows.address.0,
            scales: self.scales.map_or(0, |scales| scales.address.0),
            returns: self.returns.address.0,
            first_return: 0,
            return_rows: self.returns.rows as u32,
        }
    }
}

/// What peers write.
pub(super) struct ArenaParts {
    /// On a host, the process that connected it. Only that one writes it.
    pub process: Address,
    pub flags: Address,
    pub counts: Address,
    pub inbox: Mailbox,
    bytes: usize,
}

impl ArenaParts {
    pub fn at(base: Address, geometry: &Geometry) -> Self {
        let (mut arena, ranks) = (Carver::at(base), geometry.spec.ranks);
        let kept = if geometry.keeps_own_outputs { geometry.batch_rows(0) } else { 0 };
        Self {
            process: arena.take(8),
            flags: arena.take(8 * ranks),
            counts: arena.words(2 * ranks * geometry.count_words),
            inbox: arena.mailbox(geometry, geometry.inbox_records, geometry.return_rows + kept),
            bytes: arena.bytes,
        }
    }
}

/// Where a host quantises tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Staging {
    /// 0, 1, 2 and so on.
    pub positions: Address,
    pub rows: Matrix,
    pub scales: Matrix,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Memory {
    pub setup: RankSetup,
    /// The start of the workspace that begins as zeros.
    pub zeroed_bytes: usize,
    pub sort_scratch: Address,
    pub staging: Option<Staging>,
    pub outbox: Mailbox,
    /// Each peer's [`Cursor`] for us. They follow our own.
    pub their_cursors: Address,
    bytes: Allocations<usize>,
}

impl Memory {
    pub fn bytes(geometry: &Geometry) -> Allocations<usize> {
        let null = Address(0);
        let bases = Allocations { arena: null, workspace: null, rows: null, report: null };
        Self::at(bases, geometry, 0).bytes
    }

    pub fn at(bases: Allocations<Address>, geometry: &Geometry, rank: usize) -> Self {
        let &Geometry { spec, slots, buckets, counted, count_words, delivery, .. } = geometry;
        let (ranks, assignments) = (spec.ranks, spec.max_tokens * slots);
        let own = geometry.owners.of(0).len();
        let arena = ArenaParts::at(bases.arena, geometry);
        let (mut work, mut rows) = (Carver::at(bases.workspace), Carver::at(bases.rows));

        let (state, poison, waits) = (work.take(STATE_BYTES), work.words(1), work.take(8 * ranks));
        let (gate, presences) = (work.take(GATE_BYTES), work.take(ranks * size_of::<Presence>()));
        let plans = work.take(BUCKET_BYTES * buckets);
        let cursors = work.take(2 * ranks * size_of::<Cursor>());
        let (sizes, starts) = (work.words(own), work.words(own + 1));
        let (sent_counts, sent_offsets) = (work.words(count_words), work.words(counted + 1));
        let shares_rows = spec.expert_slots.is_some() && !spec.by_token && !spec.low_latency;
        let expert_slots = geometry.experts.of(ranks - 1).end;
        let slot_counts =
            if shares_rows || spec.by_token { work.words(expert_slots) } else { sent_counts };
        let bucket_offsets = if shares_rows { work.words(buckets + 1) } else { sent_offsets };
        let zeroed_bytes = work.bytes;

        let setup = RankSetup {
            rank,
            ranks,
            slots,
            experts: geometry.experts,
            delivery,
            deadline: spec.deadline,
            peers: work.take(ranks * size_of::<Peer>()),
            presences,
            received: received(&mut work, &mut rows, &arena.inbox, geometry, rank),
            buckets: Buckets {
                owners: geometry.owners,
                count: buckets,
                counted,
                count_words,
                are_slots: shares_rows,
            },
            form: RowForm {
                by_token: spec.by_token,
                lands_in_layout: geometry.lands_in_layout,
                keeps_own_outputs: geometry.keeps_own_outputs,
                reduces: geometry.reduces,
                weighs_input: geometry.weighs_on_arrival(),
                weights_applied: spec.weights_applied || spec.spec.weight_on_input,
            },
            limits: Capacities {
                max_tokens: spec.max_tokens,
                round_rows: geometry.round_rows,
                max_rounds: geometry.max_rounds,
                token_returns: geometry.token_returns,
                padded_returns: geometry.padded_returns,
                send_records: match delivery {
                    Delivery::Direct => geometry.inbox_records,
                    _ => geometry.outbox_records,
                },
            },
            signals: Signals {
                flags: arena.flags,
                all_counts: arena.counts,
                poison,
                waits,
                report: bases.report,
            },
            plan: PlanTables {
                state,
                gate,
                buckets: plans,
                cursors,
                sizes,
                starts,
                earlier: spec.low_latency.then(|| work.words(ranks * own)),
            },
            sent: SentTables {
                counts: sent_counts,
                offsets: sent_offsets,
                slot_counts,
                bucket_offsets,
                positions: work.words(assignments),
                slots: spec.low_latency.then(|| work.words(assignments)),
                returned: work.words(assignments),
            },
            inbox: arena.inbox,
        };
        let scales = spec.payload.quantized_as.and(spec.payload.scales);
        Self {
            setup,
            zeroed_bytes,
            sort_scratch: work.take(if spec.low_latency {
                0
            } else {
                SORT_BYTES_PER_BUCKET * counted
            }),
            staging: scales.map(|(dtype, cols)| Staging {
                positions: work.words(spec.max_tokens),
                rows: work.aligned(spec.payload.dtype, spec.max_tokens, spec.hidden),
                scales: work.dense(dtype, spec.max_tokens, cols),
            }),
            outbox: work.mailbox(geometry, geometry.outbox_records, geometry.outbox_returns),
            their_cursors: cursors.offset(ranks * size_of::<Cursor>()),
            bytes: Allocations {
                arena: arena.bytes,
                workspace: work.bytes,
                rows: rows.bytes,
                report: 8 * (report::WAITS + ranks),
            },
        }
    }
}

fn received(
    work: &mut Carver,
    rows: &mut Carver,
    inbox: &Mailbox,
    geometry: &Geometry,
    rank: usize,
) -> Received {
    let (spec, payload, layout) = (&geometry.spec, geometry.spec.payload, geometry.spec.layout);
    let (most, count) = (geometry.batch_rows(0), geometry.batch_rows(rank));
    let (own, width) =
        (geometry.owners.of(0).len(), if spec.by_token { geometry.slots } else { 1 });
    let mut ours = |dtype, cols| Matrix { rows: count, ..rows.dense(dtype, most, cols) };
    let landed = geometry.lands_in_layout.then_some(Matrix { rows: count, ..inbox.rows });
    let kept = geometry.keeps_own_outputs.then(|| Matrix {
        address: inbox.returns.row(geometry.return_rows),
        rows: count,
        ..inbox.returns
    });
    let input = landed.or(kept.filter(|_| geometry.is_in_place()));
    let input = input.unwrap_or_else(|| ours(payload.dtype, payload.columns));
    let output = if geometry.is_in_place() {
        input
    } else {
        kept.unwrap_or_else(|| ours(spec.dtype, spec.hidden))
    };
    let scales = payload.scales.map(|(dtype, cols)| {
        let address = rows.take(most.next_multiple_of(4) * cols * dtype.size());
        match payload.column_major {
            true => Matrix::dense(address, dtype, cols, count.next_multiple_of(4)),
            false => Matrix::dense(address, dtype, count, cols),
        }
    });
    let has_blocks = !spec.by_token && layout.block_size().is_some();
    Received {
        layout,
        input,
        scales,
        column_major: payload.column_major,
        output,
        counts: work.words(own),
        offsets: work.words(own + 1),
        total: work.words(2),
        indices: (!spec.by_token).then(|| work.words(most)),
        experts: work.words(most * width),
        weights: work.words(most * width),
        block_experts: has_blocks.then(|| work.words(layout.blocks_in(most))),
    }
}
