//! The all-to-all. `docs/exchange.md` explains the protocol.
//!
//! A *bucket* is what rows are numbered by: an expert's slot, or a rank if rows arrive by token.
//! Without a placement each expert is a slot. A *record* is one token on its way to one rank in one
//! round: a header, the row, and its scales.

mod setup;
mod wire;

pub use setup::*;
pub use wire::*;

use super::record::RecordCall;
use super::{Address, Assignments, CombineCall, Matrix, PermuteCall, RawStream, ReplicaTable};
use crate::{Phase, Result};

/// Dispatch and return between ranks.
///
/// An operation that takes a handshake, `before`, makes it first and in the same launch. One that
/// writes peers' memory ends by signalling them.
pub trait AllToAll {
    /// Ticks a second of the waits in a report.
    fn ticks_per_second(&self) -> u64;

    /// Whether memory that peers write is as fast as any other, so that experts can work in it.
    fn caches_peer_memory(&self) -> bool;

    /// Writes to `returned` each slot's rank if it is its token's first there, else −1. While the
    /// recorder is on, it also adds to `slot_counts`.
    unsafe fn find_ranks(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        call: &RanksCall,
    ) -> Result<()>;

    /// Signals, waits or both, and plans what the wait allows.
    unsafe fn handshake(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        call: &Handshake,
    ) -> Result<()>;

    /// Writes the records of one round.
    unsafe fn send(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &SendCall,
    ) -> Result<()>;

    /// Completes the layout from the records that have arrived, and writes its index.
    ///
    /// `records` counts holes too. With direct delivery it is `None`, since only the device knows.
    unsafe fn receive(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        records: Option<usize>,
    ) -> Result<()>;

    /// Writes the outputs for those records to their sources.
    unsafe fn send_back(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        round: usize,
        records: Option<usize>,
    ) -> Result<()>;

    /// Sums the rows that have come back. There may be no tokens.
    unsafe fn combine_returns(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CombineCall,
    ) -> Result<()>;
}

/// The protocol in which rows leave with the counts. It ends with [`AllToAll::combine_returns`].
///
/// Token t of rank s is record t · W + s of every inbox. The sender numbers its rows within each
/// bucket, and the receiver turns numbers into rows of its layout, for as many rounds as it takes.
pub trait LowLatency {
    /// Counts, and writes all records and the counts to the peers.
    unsafe fn post(&self, stream: RawStream, setup: &RankSetup, call: &PostCall) -> Result<()>;

    /// Copies the rows of the planned round from the inbox to the layout, and writes its index. In
    /// round 0 it also records the ids, and lists where our partial sums will come back.
    unsafe fn collect(
        &self,
        stream: RawStream,
        setup: &RankSetup,
        before: Option<&Handshake>,
        call: &CollectCall,
    ) -> Result<()>;

    /// Writes that round's outputs to their sources. Only the step's last round signals.
    unsafe fn answer(&self, stream: RawStream, setup: &RankSetup, round: usize) -> Result<()>;
}

/// What a step reads and writes of the layer that it is for.
#[derive(Clone, Copy, Debug, Default)]
pub struct LayerTables {
    /// Present if, and only if, the exchange has a placement.
    pub replicas: Option<ReplicaTable>,
    /// Counts the rows that this rank sends, unless the step is refused.
    pub record: Option<RecordCall>,
    /// This rank's tokens.
    pub tokens: usize,
}

/// Finding each token's ranks.
#[derive(Clone, Copy, Debug)]
pub struct RanksCall {
    /// At least one token's ids, with no map.
    pub assignments: Assignments,
    /// The step's layer. Token t takes an expert's replica (t + rank + turn) mod R.
    pub layer: LayerTables,
    /// Where faults go.
    pub status: Option<Address>,
}

/// A meeting of all ranks, and the planning after it. In a round past the step's last, or after a
/// failure, nothing is signalled or awaited, and the round is planned as empty.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// What the ranks have delivered.
    pub phase: Phase,
    /// The round; 0 for the counts.
    pub round: usize,
    /// Whether it is the step's first, with which the counts arrive.
    pub opens: bool,
    /// Posts our counts, advances the epoch and tells every peer.
    pub signals: bool,
    /// Waits for every peer. If it opens the step, it then plans that.
    pub waits: bool,
    /// Plans this round, after the wait.
    pub plans: Option<usize>,
    /// Fails the exchange, with this rank as the culprit.
    pub blames: Option<usize>,
    /// The step's layer, for the counts.
    pub layer: LayerTables,
}

/// A rank's tokens on their way out. There may be none.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    /// The step's layer.
    pub layer: LayerTables,
    /// The ids, with no map.
    pub assignments: Assignments,
    /// f32 [T, S].
    pub weights: Address,
    /// [T, columns], of the inbox's type unless they are quantised on the way.
    pub rows: Matrix,
    /// [T, n], if the inbox has scales and the rows are quantised already.
    pub scales: Option<Matrix>,
    /// The permute that would quantise `rows` in order. A backend need not write its outputs.
    pub quantizer: Option<PermuteCall>,
}

/// Sending one round.
#[derive(Clone, Copy, Debug)]
pub struct SendCall {
    /// The round that was planned last.
    pub round: usize,
    /// The tokens whose ids were counted.
    pub tokens: Tokens,
}

/// Sending all tokens at once. Token t takes an expert's replica (t + rank + turn) mod R.
#[derive(Clone, Copy, Debug)]
pub struct PostCall {
    /// What is sent.
    pub tokens: Tokens,
    /// Whether the last step's turn holds again, in place of the layer's next.
    pub repeats: bool,
    /// Where faults go.
    pub status: Option<Address>,
}

/// Laying out one round.
#[derive(Clone, Copy, Debug)]
pub struct CollectCall {
    /// The round that was planned last.
    pub round: usize,
    /// What was posted. A host takes its own tokens from there, and not from the inbox.
    pub tokens: Tokens,
}
