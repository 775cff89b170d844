//! The validated arguments of the local stages. T is tokens, S slots a token, H the hidden size.
//!
//! "Float" is f32, f16 or bf16, and "id" is i32, u32 or i64, where `u32::MAX` reads as −1. A bare
//! address holds contiguous i32 unless it says otherwise. `status` is a u32 that
//! [`Faults`](crate::Faults) are or-ed into, atomically. Only rows of logits, tokens, weights and
//! scales can have a stride; every other matrix is contiguous.

use super::record::RecordCall;
use super::{Address, Matrix};
use crate::fp8::Format;
use crate::{Layout, Router, ScaleLayout, Topology};

/// Routing.
#[derive(Clone, Copy, Debug)]
pub struct RouteCall {
    /// It has groups only if there are several.
    pub router: Router,
    /// Routed slots of a token. Each further slot j gets the id E + j and `shared_weight`.
    pub top_k: usize,
    /// The weight of the fused shared experts.
    pub shared_weight: f32,
    /// Float [T, E].
    pub logits: Matrix,
    /// Float [1, E].
    pub bias: Option<Matrix>,
    /// Float [1, E].
    pub expert_scales: Option<Matrix>,
    /// Ids that take the place of the choice.
    pub given: Option<GivenIds>,
    /// Id [1, 1]: tokens from this index on are padding.
    pub token_count: Option<Matrix>,
    /// u8 \[T\]: zero marks padding.
    pub mask: Option<Address>,
    /// Tokens in a sequence, for the expert capacity: 1 to T. The last may be short.
    pub sequence_length: usize,
    /// Output: id [T, S].
    pub ids: Matrix,
    /// Output: f32 [T, S].
    pub weights: Address,
    /// Where faults go.
    pub status: Option<Address>,
}

impl RouteCall {
    /// Whether experts are ranked by their logits instead of their scores.
    pub fn ranks_by_logit(&self) -> bool {
        self.bias.is_none() && self.router.groups.is_none()
    }

    /// Whether the weights are the softmax of the chosen logits alone.
    pub fn softmax_of_chosen(&self) -> bool {
        self.ranks_by_logit()
            && self.router.score == crate::Score::Softmax
            && self.router.renormalize == Some(crate::Renormalize::default())
    }
}

/// Hash routing.
#[derive(Clone, Copy, Debug)]
pub struct GivenIds {
    /// Id [V, top_k].
    pub table: Matrix,
    /// Id [1, T]: each token's row of the table. Without it, token t takes row t.
    pub rows: Option<Matrix>,
}

/// Expert ids, and what they mean.
#[derive(Clone, Copy, Debug)]
pub struct Assignments {
    /// Id [T, S].
    pub ids: Matrix,
    /// Ids below this get rows.
    pub experts: usize,
    /// The next this many are the identity.
    pub identity_experts: usize,
    /// Id [1, experts]: each expert's local id, or −1 if it is elsewhere.
    pub map: Option<Matrix>,
    /// Local ids are below this. Without a map it is `experts`.
    pub local_experts: usize,
}

/// The u32 words that start a [`ReplicaTable`], and that follow a rank's counts in an exchange.
pub mod stamp {
    /// Two words that tell placements apart.
    pub const FINGERPRINT: usize = 0;
    /// The layer's calls so far, which rotates the choice of replica.
    pub const TURN: usize = 2;
    /// After the counts only: the turn by which this rank chose for rows by token.
    pub const OWN_TURN: usize = 3;
    /// How many there are.
    pub const WORDS: usize = 4;
}

/// One layer's placement. The table is ours, so it is trusted.
#[derive(Clone, Copy, Debug)]
pub struct ReplicaTable {
    /// u32: a [`stamp`], where each expert's slots start \[E + 1\], and the slots by expert \[P\].
    pub address: Address,
    /// E.
    pub experts: usize,
    /// The slots and their ranks.
    pub topology: Topology,
    /// This rank.
    pub rank: usize,
}

/// Counting and sorting. Every output is written in full.
#[derive(Clone, Copy, Debug)]
pub struct SortCall {
    /// What is sorted.
    pub assignments: Assignments,
    /// f32 [T, S]; present if `row_weights` is.
    pub weights: Option<Address>,
    /// The arrangement.
    pub layout: Layout,
    /// [`Layout::experts`]: local ids, or global ones if the layout keeps remote rows.
    pub buckets: usize,
    /// [`Layout::rows`].
    pub rows: usize,
    /// Output \[rows\]: each row's assignment, or [`Self::padding`].
    pub indices: Option<Address>,
    /// Output [T, S]: each assignment's row, or −1.
    pub positions: Option<Address>,
    /// Output [buckets + 1]: each bucket's first row, then the padded total.
    pub offsets: Option<Address>,
    /// Output \[buckets\]: each bucket's rows, without padding or overflow.
    pub counts: Option<Address>,
    /// Output \[rows\]: each row's local expert, or −1.
    pub row_experts: Option<Address>,
    /// Output [rows / block, rounded up]: each block's local expert, or −1. Never when masked.
    pub block_experts: Option<Address>,
    /// Output f32 \[rows\]: each row's weight, or 0.
    pub row_weights: Option<Address>,
    /// Output [1, 1] or [1, 2]: the padded total, then T.
    pub total: Option<Matrix>,
    /// The sort takes the layer's turn. Without `stamp`, an expert's nth row then goes to its
    /// replica (n + turn) mod R, the buckets are this rank's slots, and there is no map.
    pub replicas: Option<ReplicaTable>,
    /// Output: the table's [`stamp`], for an exchange that chooses later.
    pub stamp: Option<Address>,
    /// Counts the rows of this device's experts, overflow included.
    pub record: Option<RecordCall>,
    /// `sort_scratch_bytes` of any content, on a multiple of 64.
    pub scratch: Address,
    /// Where faults go.
    pub status: Option<Address>,
}

impl SortCall {
    /// What rows are counted by: the buckets, or the experts if their replicas are the buckets.
    pub fn keys(&self) -> usize {
        self.replicas.filter(|_| self.stamp.is_none()).map_or(self.buckets, |table| table.experts)
    }

    /// What `indices` holds for a token's slot.
    #[inline]
    pub fn index(&self, token: usize, slot: usize) -> i32 {
        let slots = self.assignments.ids.cols;
        (if self.layout.packed_indices { slot << 24 | token } else { token * slots + slot }) as i32
    }

    /// What `indices` holds in a row of padding.
    #[inline]
    pub fn padding(&self) -> i32 {
        let ids = self.assignments.ids;
        self.index(ids.rows, if self.layout.packed_indices { ids.cols } else { 0 })
    }
}

/// Copying each token to its rows. Rows that no position names stay as they are.
///
/// If positions repeat, that row's content is unspecified.
#[derive(Clone, Copy, Debug)]
pub struct PermuteCall {
    /// [T, H]. Float if there are weights or it is quantised here, else any type.
    pub input: Matrix,
    /// i32 [T, S]: a row of `output`, or −1.
    pub positions: Matrix,
    /// f32 [T, S]: multiplies the row in f32, before it is rounded or quantised.
    pub weights: Option<Address>,
    /// Output [M, H]: FP8 if it is quantised here, else of the input's type.
    pub output: Matrix,
    /// What becomes of scales.
    pub scales: Scales,
    /// Where faults go.
    pub status: Option<Address>,
}

/// Scales in a permute. Column-major ones are [columns, at least M].
#[derive(Clone, Copy, Debug)]
pub enum Scales {
    /// There are none.
    None,
    /// The input is quantised already, and its scales travel with it. There are no weights.
    Carry {
        /// [T, columns] of any type.
        input: Matrix,
        /// Of the same type.
        output: Matrix,
        /// Whether `output` is transposed.
        column_major: bool,
    },
    /// The input is quantised to the output's type.
    Quantize {
        /// The output's type.
        format: Format,
        /// f32, or words of four exponents, whose spare bytes are 0.
        output: Matrix,
        /// How `output` is arranged.
        layout: ScaleLayout,
    },
}

/// Summing each token's rows.
#[derive(Clone, Copy, Debug)]
pub struct CombineCall {
    /// Which slots have a row here.
    pub assignments: Assignments,
    /// f32 [T, S].
    pub weights: Address,
    /// Whether rows count with weight 1. Identity slots always take their weight.
    pub weights_applied: bool,
    /// Float [M, H].
    pub rows: Matrix,
    /// [T, S]: a row, or −1. Without it, slot s of token t is row t·S + s.
    pub positions: Option<Address>,
    /// Float [T, H]: what identity slots add. Without it they are skipped.
    pub identity: Option<Matrix>,
    /// Float [T, H]: added last.
    pub shared: Option<Matrix>,
    /// Float [1, T]: logits whose sigmoid weighs `shared`.
    pub shared_gate: Option<Matrix>,
    /// Output: float [T, H].
    pub output: Matrix,
    /// One u32. Unless it is 0, `rows` is not read, no fault is noted and the output is NaN.
    pub poison: Option<Address>,
    /// Where faults go.
    pub status: Option<Address>,
}

/// `output = input · weightᵀ + bias`.
#[derive(Clone, Copy, Debug)]
pub struct ProjectCall {
    /// Float [T, H].
    pub input: Matrix,
    /// Float [N, H].
    pub weight: Matrix,
    /// Float [1, N].
    pub bias: Option<Matrix>,
    /// Output: f32 [T, N].
    pub output: Matrix,
    /// Whether a GPU's matrix cores may do it. If so, `input` and `weight` have the same 16-bit type.
    pub may_use_matrix_cores: bool,
}
