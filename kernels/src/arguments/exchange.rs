//! The arguments of the all-to-all, and what its kernels keep between launches.

use moeity_core::ops;

use super::{
    Assignments, CombineArgs, Fp8, Record, ReplicaTable, RowIndex, Rows, ScaleRows, Tiling,
};
use crate::twin::{Pointer, Twin, twins};

twins! {
    struct Split {
        each: u32,
        larger: u32,
    }

    struct Peer {
        flag: u64,
        counts: u64,
        headers: u64,
        rows: u64,
        scales: u64,
        returns: u64,
        first_return: u32,
        return_rows: u32,
    }

    struct Cursor {
        records: u32,
        returns: u32,
        start: u32,
    }

    struct ExchangeState {
        epoch: u64,
        failure: u32,
        steps: u32,
        rounds: u32,
        /// Rows of the planned round on this rank.
        live: u32,
        /// Rows at the end of the index that hold padding.
        clean_rows: u32,
        /// Rows of the index that the planned round must write.
        extent: u32,
        overflows: u32,
        high_water: u32,
    }

    /// Where the blocks of a launch meet.
    struct Gate {
        /// Says whose first block has finished leading.
        opened: u64,
        entered: u32,
        finished: u32,
    }

    /// A bucket's part in the step. Its rows are numbered by source, token and slot.
    struct BucketPlan {
        total: u32,
        /// The rows of its rank that come before it in the rounds.
        start: u32,
        /// From a position in the local sort to a number. Shifts wrap.
        number_shift: u32,
        /// From a number to a place in the inbox, in the planned round.
        record_shift: u32,
        /// From a number to a row of the layout, in the planned round.
        row_shift: u32,
    }

    struct Buckets {
        owners: Split,
        count: u32,
        counted: u32,
        count_words: u32,
        are_slots: bool,
    }

    struct RowForm {
        by_token: bool,
        lands_in_layout: bool,
        reduces: bool,
    }

    struct Capacities {
        max_tokens: u32,
        round_rows: u32,
        max_rounds: u32,
        token_returns: u32,
        padded_returns: u32,
        send_records: u32,
    }

    struct Signals {
        flags: Pointer<u64>,
        all_counts: Pointer<u32>,
        poison: Pointer<u32>,
        waits: Pointer<u64>,
        report: Pointer<u64>,
    }

    struct PlanTables {
        state: Pointer<ExchangeState>,
        gate: Pointer<Gate>,
        buckets: Pointer<BucketPlan>,
        cursors: Pointer<Cursor>,
        sizes: Pointer<u32>,
        starts: Pointer<u32>,
        earlier: Pointer<u32>,
    }

    struct SentTables {
        counts: Pointer<u32>,
        offsets: Pointer<u32>,
        slot_counts: Pointer<u32>,
        bucket_offsets: Pointer<u32>,
        positions: Pointer<u32>,
        slots: Pointer<u32>,
        returned: Pointer<u32>,
    }

    struct Mailbox {
        headers: Rows,
        rows: Rows,
        scales: Rows,
        returns: Rows,
    }

    struct RankSetup {
        signals: Signals,
        plan: PlanTables,
        sent: SentTables,
        inbox: Mailbox,
        peers: Pointer<Peer>,
        experts: Split,
        rank: u32,
        ranks: u32,
        slots: u32,
        delivery: u32,
        buckets: Buckets,
        limits: Capacities,
        form: RowForm,
    }

    struct RanksArgs {
        setup: RankSetup,
        assignments: Assignments,
        replicas: ReplicaTable,
        record: Record,
        status: Pointer<u32>,
        count: u32,
    }

    struct HandshakeArgs {
        setup: RankSetup,
        index: RowIndex,
        replicas: ReplicaTable,
        record: Record,
        /// In ticks, below 2⁶³.
        deadline: u64,
        tokens: u32,
        phase: u32,
        round: u32,
        plans: u32,
        blames: u32,
        /// Whether the launch makes the handshake. If not, only the step's tables count.
        is_due: bool,
        opens: bool,
        signals: bool,
        waits: bool,
    }

    /// A rank's tokens on their way out.
    struct Outgoing {
        assignments: Assignments,
        rows: Rows,
        scales: Rows,
        weights: Pointer<u32>,
        tiling: Tiling,
        format: Fp8,
        /// Bytes, unless it quantises.
        columns: u32,
        scale_bytes: u32,
        scales_are_words: bool,
        quantizes: bool,
        /// Whether a token's one weight multiplies it first.
        weighs: bool,
        is_wide: bool,
    }

    struct SendArgs {
        handshake: HandshakeArgs,
        tokens: Outgoing,
        round: u32,
    }

    struct PostArgs {
        setup: RankSetup,
        tokens: Outgoing,
        replicas: ReplicaTable,
        record: Record,
        status: Pointer<u32>,
        counting_waves: u32,
        /// The assignments that each of those numbers.
        run: u32,
        repeats: bool,
    }

    struct InboxArgs {
        handshake: HandshakeArgs,
        /// The experts' inputs, or their outputs.
        rows: Rows,
        scales: ScaleRows,
        token_ids: Pointer<u32>,
        token_weights: Pointer<u32>,
        total: Pointer<u32>,
        round: u32,
        /// `NONE` if only the device knows.
        records: u32,
        columns: u32,
        /// Columns that a lane takes at a time.
        pass: u32,
        weighs_rows: bool,
        /// Whether a record's outputs go home as one sum.
        sums: bool,
        is_wide: bool,
    }

    struct CollectArgs {
        inbox: InboxArgs,
        assignments: Assignments,
    }

    struct ReturnsArgs {
        handshake: HandshakeArgs,
        combine: CombineArgs,
    }
}

const _: () = assert!(
    size_of::<Peer>() == size_of::<ops::Peer>()
        && size_of::<Cursor>() == size_of::<ops::Cursor>()
        && size_of::<ExchangeState>() <= ops::STATE_BYTES
        && size_of::<Gate>() == ops::GATE_BYTES
        && size_of::<BucketPlan>() == ops::BUCKET_BYTES
);

impl From<ops::Split> for Split {
    fn from(split: ops::Split) -> Self {
        Self { each: split.each as u32, larger: split.larger as u32 }
    }
}

impl From<&ops::RankSetup> for RankSetup {
    fn from(setup: &ops::RankSetup) -> Self {
        Self {
            peers: setup.peers.into(),
            experts: setup.experts.into(),
            rank: setup.rank as u32,
            ranks: setup.ranks as u32,
            slots: setup.slots as u32,
            delivery: setup.delivery as u32,
            buckets: Buckets {
                owners: setup.buckets.owners.into(),
                count: setup.buckets.count as u32,
                counted: setup.buckets.counted as u32,
                count_words: setup.buckets.count_words as u32,
                are_slots: setup.buckets.are_slots,
            },
            form: RowForm {
                by_token: setup.form.by_token,
                lands_in_layout: setup.form.lands_in_layout,
                reduces: setup.form.reduces,
            },
            limits: Capacities {
                max_tokens: setup.limits.max_tokens as u32,
                round_rows: setup.limits.round_rows as u32,
                max_rounds: setup.limits.max_rounds as u32,
                token_returns: setup.limits.token_returns as u32,
                padded_returns: setup.limits.padded_returns as u32,
                send_records: setup.limits.send_records as u32,
            },
            signals: Signals {
                flags: setup.signals.flags.into(),
                all_counts: setup.signals.all_counts.into(),
                poison: setup.signals.poison.into(),
                waits: setup.signals.waits.into(),
                report: setup.signals.report.into(),
            },
            plan: PlanTables {
                state: setup.plan.state.into(),
                gate: setup.plan.gate.into(),
                earlier: setup.plan.earlier.into(),
                buckets: setup.plan.buckets.into(),
                cursors: setup.plan.cursors.into(),
                sizes: setup.plan.sizes.into(),
                starts: setup.plan.starts.into(),
            },
            sent: SentTables {
                counts: setup.sent.counts.into(),
                offsets: setup.sent.offsets.into(),
                slot_counts: setup.sent.slot_counts.into(),
                bucket_offsets: setup.sent.bucket_offsets.into(),
                positions: setup.sent.positions.into(),
                slots: setup.sent.slots.into(),
                returned: setup.sent.returned.into(),
            },
            inbox: Mailbox {
                headers: setup.inbox.headers.into(),
                rows: setup.inbox.rows.into(),
                scales: setup.inbox.scales.into(),
                returns: setup.inbox.returns.into(),
            },
        }
    }
}
