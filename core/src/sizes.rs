//! Checks of sizes. Internal to the workspace: it may change in any release.

use crate::limits::{MAX_EXPERTS, MAX_HIDDEN, MAX_LAYERS, MAX_SHARED_EXPERTS};
use crate::{Error, Result};

/// Fails if `value` is above `limit`.
pub fn at_most(what: &'static str, value: usize, limit: usize) -> Result<()> {
    if value > limit { Err(Error::Limit { what, value, limit }) } else { Ok(()) }
}

/// Fails if `value` is 0.
pub fn positive(argument: &'static str, value: usize) -> Result<()> {
    if value == 0 { Err(Error::invalid(argument, "must be at least 1")) } else { Ok(()) }
}

/// Checks the number of elements in a token's row.
pub fn hidden_size(hidden: usize) -> Result<()> {
    positive("hidden size", hidden)?;
    at_most("the hidden size", hidden, MAX_HIDDEN)
}

/// Checks the sizes of a table with a row for each layer and a column for each expert.
pub fn expert_table(layers: usize, experts: usize) -> Result<()> {
    positive("layers", layers)?;
    positive("experts", experts)?;
    at_most("the number of layers", layers, MAX_LAYERS)?;
    at_most("the number of experts", experts, MAX_EXPERTS + MAX_SHARED_EXPERTS)
}
