//! The largest sizes that every backend takes. Anything larger is an [`Error::Limit`](crate::Error::Limit).
//!
//! A later release may raise them.

pub(crate) use crate::sizes::{at_most, expert_table, hidden_size, positive};

/// Experts that a router chooses among, identity experts included.
pub const MAX_EXPERTS: usize = 2048;
/// Experts chosen for one token.
pub const MAX_TOP_K: usize = 64;
/// Shared experts fused into the routes as extra ids.
pub const MAX_SHARED_EXPERTS: usize = 16;
/// Groups of experts in a router.
pub const MAX_GROUPS: usize = 256;
/// Elements in a token's row, and in an expert's intermediate row.
pub const MAX_HIDDEN: usize = 65_536;
/// Assignments in a batch, and rows in a layout with their padding.
pub const MAX_ROWS: usize = i32::MAX as usize;
/// Tokens in a batch whose layout is [`aiter`](crate::Layout::aiter)'s, which packs a token into 24 bits.
pub const MAX_PACKED_TOKENS: usize = (1 << 24) - 1;
/// Ranks in an exchange.
pub const MAX_RANKS: usize = 1024;
/// Slots for experts' weights in one layer, on all ranks together.
pub const MAX_EXPERT_SLOTS: usize = 4096;
/// Layers in a placement or a recording.
pub const MAX_LAYERS: usize = 1024;
/// Passes in a recorder's ring.
pub const MAX_RECORDED_PASSES: usize = 1 << 20;
