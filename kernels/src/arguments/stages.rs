//! The arguments of the local stages.

use moeity_core::ops::record::RecordCall;
use moeity_core::ops::{self, Matrix};
use moeity_core::{Arrangement, Layout};

use crate::constants::type_code;
use crate::twin::{Pointer, Twin, twins};

twins! {
    /// Contiguous elements.
    struct Values {
        address: Pointer<u8>,
        dtype: u32,
    }

    /// `count` rows, `stride` bytes apart.
    struct Rows {
        address: Pointer<u8>,
        stride: u64,
        dtype: u32,
        count: u32,
    }

    /// A grid's waves cover `rows` rows at a time, each cut into `pieces` of `span` columns.
    struct Tiling {
        rows: u32,
        pieces: u32,
        span: u32,
    }

    struct Assignments {
        ids: Values,
        map: Values,
        slots: u32,
        experts: u32,
        identity_experts: u32,
        local_experts: u32,
    }

    /// A layout and its outputs.
    struct RowIndex {
        indices: Pointer<u32>,
        offsets: Pointer<u32>,
        counts: Pointer<u32>,
        row_experts: Pointer<u32>,
        block_experts: Pointer<u32>,
        row_weights: Pointer<u32>,
        rows: u32,
        /// The block size, or `max_rows` if masked.
        block: u32,
        /// What `indices` holds in padding.
        padding: u32,
        is_masked: bool,
    }

    struct ReplicaTable {
        words: Pointer<u32>,
        experts: u32,
        rank: u32,
        rank_slots: u32,
        node_ranks: u32,
    }

    struct Record {
        state: Pointer<u64>,
        totals: Pointer<u64>,
        ring: Pointer<u32>,
        labels: Pointer<u64>,
        tokens: Pointer<u32>,
        passes: u32,
        token_capacity: u32,
        experts: u32,
        columns: u32,
        layer: u32,
        kind: u32,
        continues: bool,
    }

    struct SortArgs {
        assignments: Assignments,
        replicas: ReplicaTable,
        record: Record,
        stamp: Pointer<u32>,
        index: RowIndex,
        weights: Pointer<u32>,
        positions: Pointer<u32>,
        total: Pointer<u32>,
        /// [blocks, keys], from the counting launch.
        block_counts: Pointer<u32>,
        status: Pointer<u32>,
        /// Assignments in all.
        count: u32,
        buckets: u32,
        /// What rows are counted by: the buckets, or the experts if the sort chooses replicas.
        keys: u32,
        /// Assignments of one block.
        block_run: u32,
        /// The first blocks of the grid, which have assignments.
        sorting_blocks: u32,
        /// Threads that read the blocks' counts of one key: a power of two, within a team.
        readers: u32,
        /// The waves of a block that shared memory has counters for.
        sorting_waves: u32,
        chooses: bool,
        keeps_remote: bool,
        packed_indices: bool,
        total_has_tokens: bool,
    }

    struct RouteArgs {
        logits: Rows,
        bias: Values,
        expert_scales: Values,
        given_table: Values,
        given_rows: Values,
        token_count: Values,
        mask: Pointer<u8>,
        ids: Values,
        weights: Pointer<f32>,
        status: Pointer<u32>,
        /// Tokens of one block.
        block_run: u32,
        experts: u32,
        top_k: u32,
        slots: u32,
        score: u32,
        groups: u32,
        group_size: u32,
        groups_kept: u32,
        given_table_rows: u32,
        expert_capacity: u32,
        sequence_length: u32,
        jitter: f32,
        eps: f32,
        floor: f32,
        scale: f32,
        shared_weight: f32,
        groups_by_two: bool,
        has_given_ids: bool,
        ranks_by_logit: bool,
        bias_on_logits: bool,
        softmax_of_chosen: bool,
        renormalizes: bool,
        /// Whether the one block goes on to `sort`.
        sorts: bool,
        sort: SortArgs,
    }

    struct Fp8 {
        target: f32,
        bias: u32,
        largest: u32,
        has_negative_zero: bool,
        scales_are_exponents: bool,
    }

    /// Where scales of `bytes` bytes each go.
    struct ScaleRows {
        rows: Rows,
        /// Scales that a token carries.
        columns: u32,
        bytes: u32,
        is_transposed: bool,
    }

    struct PermuteArgs {
        input: Rows,
        output: Rows,
        input_scales: Rows,
        scales: ScaleRows,
        positions: Pointer<u32>,
        weights: Pointer<f32>,
        status: Pointer<u32>,
        tiling: Tiling,
        format: Fp8,
        slots: u32,
        columns: u32,
        /// Whether rows can move 16 bytes at a time.
        is_wide: bool,
    }

    struct CombineArgs {
        assignments: Assignments,
        rows: Rows,
        identity: Rows,
        shared: Rows,
        output: Rows,
        shared_gate: Values,
        weights: Pointer<f32>,
        positions: Pointer<u32>,
        poison: Pointer<u32>,
        status: Pointer<u32>,
        tiling: Tiling,
        columns: u32,
        /// The type of all rows that are added, or `NONE` if they differ.
        term_type: u32,
        weights_applied: bool,
        is_wide: bool,
    }
}

impl RowIndex {
    /// A layout with no outputs.
    pub fn empty(layout: Layout, rows: usize) -> Self {
        let (Arrangement::Blocks(block) | Arrangement::Masked(block)) = layout.arrangement;
        let is_masked = matches!(layout.arrangement, Arrangement::Masked(_));
        Self { rows: rows as u32, block: block as u32, is_masked, ..Self::default() }
    }
}

impl ScaleRows {
    pub fn new(matrix: Matrix, columns: usize, is_transposed: bool) -> Self {
        let (columns, bytes) = (columns as u32, matrix.dtype.size() as u32);
        Self { rows: matrix.into(), columns, bytes, is_transposed }
    }
}

impl From<Matrix> for Values {
    fn from(matrix: Matrix) -> Self {
        let address = Pointer::to(matrix.address, matrix.elements());
        Self { address, dtype: type_code(matrix.dtype) }
    }
}

impl From<Option<Matrix>> for Values {
    fn from(matrix: Option<Matrix>) -> Self {
        matrix.map(Self::from).unwrap_or_default()
    }
}

impl From<Matrix> for Rows {
    fn from(matrix: Matrix) -> Self {
        Self {
            address: Pointer::to(matrix.address, matrix.elements()),
            stride: (matrix.stride * matrix.dtype.size()) as u64,
            dtype: type_code(matrix.dtype),
            count: matrix.rows as u32,
        }
    }
}

impl From<Option<Matrix>> for Rows {
    fn from(matrix: Option<Matrix>) -> Self {
        matrix.map(Self::from).unwrap_or_default()
    }
}

impl From<ops::Assignments> for Assignments {
    fn from(assignments: ops::Assignments) -> Self {
        Self {
            ids: assignments.ids.into(),
            map: assignments.map.into(),
            slots: assignments.ids.cols as u32,
            experts: assignments.experts as u32,
            identity_experts: assignments.identity_experts as u32,
            local_experts: assignments.local_experts as u32,
        }
    }
}

impl From<Option<ops::ReplicaTable>> for ReplicaTable {
    fn from(table: Option<ops::ReplicaTable>) -> Self {
        table.map_or_else(Self::default, |table| Self {
            words: table.address.into(),
            experts: table.experts as u32,
            rank: table.rank as u32,
            rank_slots: table.topology.slots_per_rank() as u32,
            node_ranks: table.topology.ranks_per_node() as u32,
        })
    }
}

impl From<Option<RecordCall>> for Record {
    fn from(call: Option<RecordCall>) -> Self {
        call.map_or_else(Self::default, |call| Self {
            state: call.state.into(),
            totals: call.totals.into(),
            ring: Pointer::to(call.ring, call.passes),
            labels: Pointer::to(call.labels, call.passes),
            tokens: Pointer::to(call.tokens, call.token_capacity),
            passes: call.passes as u32,
            token_capacity: call.token_capacity as u32,
            experts: call.experts as u32,
            columns: call.columns as u32,
            layer: call.layer as u32,
            kind: call.kind,
            continues: call.continues,
        })
    }
}
