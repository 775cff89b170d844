//! The kernels' arguments. `moeity_core::ops` explains the fields that come straight from a call.

mod exchange;
mod product;
mod stages;
mod timeline;

pub(crate) use exchange::{
    CollectArgs, HandshakeArgs, InboxArgs, Outgoing, PostArgs, RanksArgs, ReturnsArgs, SendArgs,
};
pub(crate) use product::{Pairing, ProductArgs, Storage, Tokens, WeightEntry};
pub(crate) use stages::*;
pub(crate) use timeline::MarkArgs;

/// The C++ twins of them all.
pub(crate) fn declarations() -> String {
    [
        stages::declarations(),
        exchange::declarations(),
        product::declarations(),
        product::constants(),
        timeline::declarations(),
        timeline::constants(),
    ]
    .concat()
}
