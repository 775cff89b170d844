//! The kernels' arguments. `moeity_core::ops` explains the fields that come straight from a call.

mod exchange;
mod stages;
mod timeline;

pub(crate) use exchange::{HandshakeArgs, InboxArgs, RanksArgs, SendArgs};
pub(crate) use stages::*;
pub(crate) use timeline::MarkArgs;

/// The C++ twins of them all.
pub(crate) fn declarations() -> String {
    [
        stages::declarations(),
        exchange::declarations(),
        timeline::declarations(),
        timeline::constants(),
    ]
    .concat()
}
