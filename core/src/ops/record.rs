//! The state of a recorder, and what a counting stage adds to it.

use super::Address;

/// The u64 words of a recorder's state.
pub mod state {
    /// Not 0 while it records.
    pub const IS_ON: usize = 0;
    /// One more than the layer that began the current pass; 0 if the next call begins one.
    pub const FIRST_LAYER: usize = 1;
    /// The passes begun so far times [`KINDS`](super::KINDS), plus the current one's kind.
    pub const PASS: usize = 2;
    /// Tokens offered to the token buffer, whether they fit or not.
    pub const TOKENS: usize = 3;
    /// A backend's own: what one launch tells the next, or a lock.
    pub const SPARE: usize = 4;
    /// How many there are.
    pub const WORDS: usize = 6;
}

/// Room for a pass's kind in [`state::PASS`].
pub const KINDS: u64 = 4;
/// The u32 words before a token's ids: its pass's number, and its layer.
pub const TOKEN_HEADER: usize = 2;

/// One call's entry in a recorder. All of the memory is ours, so it is trusted.
///
/// A row of counts has one for each expert, and then one for each slot if there is a placement.
#[derive(Clone, Copy, Debug)]
pub struct RecordCall {
    /// The [`state`].
    pub state: Address,
    /// The layer's row of u64 totals.
    pub totals: Address,
    /// The layer's ring: u32 [passes, columns]. Sums saturate.
    pub ring: Address,
    /// u64 \[passes\]: the [`state::PASS`] that each row of the ring is of, or 0.
    pub labels: Address,
    /// u32 [token_capacity, 2 + S]. An id has the expert in its low half, and the slot in its high.
    pub tokens: Address,
    /// Rows of the ring; there may be none.
    pub passes: usize,
    /// Rows of the token buffer; there may be none.
    pub token_capacity: usize,
    /// E.
    pub experts: usize,
    /// Counts in a row.
    pub columns: usize,
    /// The layer that the caller named.
    pub layer: usize,
    /// The kind of a pass that this call begins.
    pub kind: u32,
    /// Whether the call joins the current pass whatever its layer.
    pub continues: bool,
}
