//! The arguments of the all-to-all, and what its kernels keep between launches.

use moeity_core::ops;

use super::{Assignments, Record, ReplicaTable, RowIndex, Rows, ScaleRows, Tiling};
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

    struct Wiring {
        peers: Pointer<Peer>,
        flags: Pointer<u64>,
        all_counts: Pointer<u32>,
        state: Pointer<ExchangeState>,
        plans: Pointer<BucketPlan>,
        poison: Pointer<u32>,
        waits: Pointer<u64>,
        report: Pointer<u64>,
        cursors: Pointer<Cursor>,
        sent_counts: Pointer<u32>,
        sent_offsets: Pointer<u32>,
        slot_counts: Pointer<u32>,
        bucket_offsets: Pointer<u32>,
        sent_positions: Pointer<u32>,
        returned: Pointer<u32>,
        sizes: Pointer<u32>,
        starts: Pointer<u32>,
        headers: Rows,
        inbox: Rows,
        inbox_scales: Rows,
        returns: Rows,
        experts: Split,
        owners: Split,
        rank: u32,
        ranks: u32,
        slots: u32,
        buckets: u32,
        counted: u32,
        count_words: u32,
        max_tokens: u32,
        round_rows: u32,
        max_rounds: u32,
        token_returns: u32,
        padded_returns: u32,
        send_records: u32,
        delivery: u32,
        by_token: bool,
        reduces: bool,
        shares_rows: bool,
    }

    struct RanksArgs {
        wiring: Wiring,
        assignments: Assignments,
        replicas: ReplicaTable,
        record: Record,
        status: Pointer<u32>,
        count: u32,
    }

    struct HandshakeArgs {
        wiring: Wiring,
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
        signals: bool,
        waits: bool,
    }

    struct SendArgs {
        wiring: Wiring,
        assignments: Assignments,
        replicas: ReplicaTable,
        record: Record,
        rows: Rows,
        scales: Rows,
        weights: Pointer<u32>,
        tiling: Tiling,
        round: u32,
        row_bytes: u32,
        scale_bytes: u32,
        scales_are_words: bool,
        is_wide: bool,
    }

    struct InboxArgs {
        wiring: Wiring,
        index: RowIndex,
        /// The experts' inputs, or their outputs.
        rows: Rows,
        scales: ScaleRows,
        token_ids: Pointer<u32>,
        token_weights: Pointer<u32>,
        total: Pointer<u32>,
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
}

const _: () = assert!(
    size_of::<Peer>() == size_of::<ops::Peer>()
        && size_of::<Cursor>() == size_of::<ops::Cursor>()
        && size_of::<ExchangeState>() <= ops::STATE_BYTES
        && size_of::<BucketPlan>() == ops::BUCKET_BYTES
);

impl From<ops::Split> for Split {
    fn from(split: ops::Split) -> Self {
        Self { each: split.each as u32, larger: split.larger as u32 }
    }
}

impl From<&ops::Wiring> for Wiring {
    fn from(wiring: &ops::Wiring) -> Self {
        Self {
            peers: wiring.peers.into(),
            flags: wiring.flags.into(),
            all_counts: wiring.all_counts.into(),
            state: wiring.state.into(),
            plans: wiring.plans.into(),
            poison: wiring.poison.into(),
            waits: wiring.waits.into(),
            report: wiring.report.into(),
            cursors: wiring.cursors.into(),
            sent_counts: wiring.sent_counts.into(),
            sent_offsets: wiring.sent_offsets.into(),
            slot_counts: wiring.slot_counts.into(),
            bucket_offsets: wiring.bucket_offsets.into(),
            sent_positions: wiring.sent_positions.into(),
            returned: wiring.returned.into(),
            sizes: wiring.sizes.into(),
            starts: wiring.starts.into(),
            headers: wiring.headers.into(),
            inbox: wiring.inbox.into(),
            inbox_scales: wiring.inbox_scales.into(),
            returns: wiring.returns.into(),
            experts: wiring.experts.into(),
            owners: wiring.owners.into(),
            rank: wiring.rank as u32,
            ranks: wiring.ranks as u32,
            slots: wiring.slots as u32,
            buckets: wiring.buckets as u32,
            counted: wiring.counted as u32,
            count_words: wiring.count_words as u32,
            max_tokens: wiring.max_tokens as u32,
            round_rows: wiring.round_rows as u32,
            max_rounds: wiring.max_rounds as u32,
            token_returns: wiring.token_returns as u32,
            padded_returns: wiring.padded_returns as u32,
            send_records: wiring.send_records as u32,
            delivery: wiring.delivery as u32,
            by_token: wiring.by_token,
            reduces: wiring.reduces,
            shares_rows: wiring.shares_rows,
        }
    }
}
