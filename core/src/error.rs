use std::fmt;

use crate::{DType, Faults};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, with the argument, the value and the limit. The words of a message may change.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    /// An argument has the wrong element type.
    #[error("`{argument}` has type {found}, expected {expected}")]
    DType { argument: &'static str, found: DType, expected: String },

    /// An argument has the wrong shape.
    #[error("`{argument}` has shape [{}, {}], expected {expected}", found[0], found[1])]
    Shape { argument: &'static str, found: [usize; 2], expected: String },

    /// A size is above one of the [`limits`](crate::limits), or above what was set up.
    #[error("{what} is {value}, above the limit of {limit}")]
    Limit { what: &'static str, value: usize, limit: usize },

    /// An argument is wrong in any other way.
    #[error("`{argument}` {reason}")]
    Invalid { argument: &'static str, reason: String },

    /// This build or this machine lacks what the backend needs.
    #[error("the {backend} backend is unavailable: {reason}")]
    Unavailable { backend: &'static str, reason: String },

    /// A kernel did not compile or load.
    #[error("cannot build kernel {kernel} for {target}: {reason}")]
    Compile { kernel: &'static str, target: String, reason: String },

    /// A call to a vendor's driver or library failed.
    #[error("{call} failed with code {code}: {message}")]
    Driver { call: &'static str, code: i32, message: String },

    /// An allocation failed.
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory { bytes: usize },

    /// What a [`Status`](crate::Status) had noted.
    #[error("the device reported {0}")]
    Faults(Faults),

    /// Ranks of an exchange were set up differently.
    #[error("rank {peer} has {field} = {theirs}, but this rank has {ours}")]
    Mismatch { peer: usize, field: String, ours: String, theirs: String },

    /// A step was refused on every rank. No row has moved, and the exchange goes on.
    #[error(
        "the batch needs {needed} rounds, but max_rounds is {allowed}; \
         a capacity of {capacity} rows would serve"
    )]
    TooManyRounds { needed: usize, allowed: usize, capacity: usize },

    /// A rank stopped answering, which has ended the exchange.
    #[error("rank {peer} is lost: it gave up, or its {phase} missed the deadline")]
    PeerLost { peer: usize, phase: Phase },

    /// Ranks' [`Replicas`](crate::Replicas) differ, which has ended the exchange.
    #[error("rank {peer} has another placement than rank 0; all must update on the same step")]
    PlacementMismatch { peer: usize },

    /// Another rank's error has ended what the ranks do together: connecting, or a rebalance.
    #[error("rank {peer} failed: {reason}")]
    PeerFailed { peer: usize, reason: String },

    /// A collective library that cannot say which peer is at fault.
    #[error("{library} failed while moving {phase}: {reason}")]
    Collective { library: &'static str, phase: Phase, reason: String },

    /// From an engine's own [`Experts`](crate::Experts).
    #[error("the experts failed: {0}")]
    Experts(String),
}

impl Error {
    /// An [`Error::Invalid`]. The reason continues a sentence that starts with the argument.
    pub fn invalid(argument: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { argument, reason: reason.into() }
    }
}

/// What a rank waits for in one handshake of an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// How many rows each peer has for each expert.
    Counts = 0,
    /// The tokens of one round.
    Rows = 1,
    /// The experts' outputs of one round.
    Returns = 2,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Counts => "counts",
            Self::Rows => "rows",
            Self::Returns => "expert outputs",
        })
    }
}
