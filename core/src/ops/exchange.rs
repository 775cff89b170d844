//! The all-to-all. `docs/exchange.md` explains the protocol.
//!
//! A *bucket* is what rows are numbered by: an expert's slot, or a rank if rows arrive by token.
//! Without a placement each expert is a slot. A *record* is one token on its way to one rank in one
//! round: a header, the row, and its scales.

use std::ops::Range;
use std::time::Duration;

use super::record::RecordCall;
use super::{Address, Assignments, CombineCall, Matrix, PermuteCall, RawStream, ReplicaTable};
use crate::{Layout, Phase, Result};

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

/// Items shared among ranks in runs, as evenly as they go. The first ranks take one more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    /// What every rank has at least.
    pub each: usize,
    /// The ranks that have one more.
    pub larger: usize,
}

impl Split {
    /// `items` among at least one rank.
    pub fn new(items: usize, ranks: usize) -> Self {
        Self { each: items / ranks, larger: items % ranks }
    }

    /// A rank's items.
    pub fn of(self, rank: usize) -> Range<usize> {
        let first = |rank: usize| rank * self.each + rank.min(self.larger);
        first(rank)..first(rank + 1)
    }

    /// The rank that has an item.
    pub fn owner(self, item: usize) -> usize {
        match item.checked_sub(self.larger * (self.each + 1)) {
            None => item / (self.each + 1),
            Some(rest) => self.larger + rest / self.each,
        }
    }
}

/// How a record finds its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// Straight into the peer's inbox, at the number of its first row. Its other rows leave holes.
    Direct = 0,
    /// Into our outbox, in a run for each peer that starts where the local sort puts its rows.
    Packed = 1,
    /// Into our outbox, in a run of `max_tokens` for each peer.
    Padded = 2,
}

/// The u32 words of a record's header. Then come S targets and S f32 weights.
///
/// A target is a row of the layout, or a local expert id if rows arrive by token; it is −1, with
/// weight 0, for a slot that is not this record's.
///
/// At low latency every target is a local expert id. S more words then hold each row's number among
/// its source's rows of the bucket; by token, [`ROW`](header::ROW) does.
pub mod header {
    /// The sending rank, or −1 for a hole.
    pub const SOURCE: usize = 0;
    /// The first of the source's return rows that are this record's.
    pub const HOME: usize = 1;
    /// The record's row, if rows arrive by token.
    pub const ROW: usize = 2;
    /// Where the targets start.
    pub const TARGETS: usize = 3;
}

/// The u64 words of a rank's report, which its host reads while the device runs.
pub mod report {
    /// 0, or the flag of the failure.
    pub const FAILURE: usize = 0;
    /// The rounds of the latest step; 0 if it needed too many.
    pub const ROUNDS: usize = 1;
    /// The steps that needed too many rounds, times 2³², plus the last one's peak.
    pub const OVERFLOW: usize = 2;
    /// The highest peak so far: rows for one rank, or for one expert of a masked layout.
    pub const HIGH_WATER: usize = 3;
    /// Where the ticks spent waiting for each peer start.
    pub const WAITS: usize = 4;
}

/// In a flag, marks `culprit · 4 + phase` instead of an epoch. It is above every epoch.
pub const FAILED: u64 = 1 << 63;
/// In place of the phase: the culprit's placement is not rank 0's.
pub const MISPLACED: u64 = 3;
/// Bytes that a backend has for its own state, zero at first.
pub const STATE_BYTES: usize = 64;
/// Bytes by which the blocks of a launch meet, zero at first.
pub const GATE_BYTES: usize = 16;
/// Bytes that a backend has for each bucket's plan.
pub const BUCKET_BYTES: usize = 20;

/// Where this rank writes for one peer.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Peer {
    /// Our u64 flag there.
    pub flag: u64,
    /// Its [`Signals::all_counts`].
    pub counts: u64,
    /// Headers of records.
    pub headers: u64,
    /// Rows of records, with the stride of our own inbox.
    pub rows: u64,
    /// Scales of records, likewise.
    pub scales: u64,
    /// Its return row `first_return`. Rows have the stride of [`Mailbox::returns`].
    pub returns: u64,
    /// The first return row that we can write.
    pub first_return: u32,
    /// How many we can write.
    pub return_rows: u32,
}

/// What a rank has put in its outbox for one peer.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Cursor {
    /// Records of this round.
    pub records: u32,
    /// Return rows asked for in this step, which is what homes count in.
    pub returns: u32,
    /// The peer's first record in the outbox. Times `padded_returns`, its first return row.
    pub start: u32,
}

/// What never changes about one rank's exchange. Addresses in its parts hold u32
/// unless they say otherwise.
#[derive(Clone, Copy, Debug)]
pub struct RankSetup {
    /// This rank.
    pub rank: usize,
    /// W.
    pub ranks: usize,
    /// S.
    pub slots: usize,
    /// Who has which expert slots.
    pub experts: Split,
    /// How records travel. Only [`Delivery::Direct`] has flags.
    pub delivery: Delivery,
    /// The longest wait.
    pub deadline: Duration,
    /// A [`Peer`] for each rank. The table is ours, so it is trusted.
    pub peers: Address,
    /// A [`Presence`](crate::host::shared::Presence) for each rank, which only a host can check.
    pub presences: Address,
    /// What the experts see.
    pub received: Received,
    /// What rows are numbered by.
    pub buckets: Buckets,
    /// What a record becomes here, and what answers it.
    pub form: RowForm,
    /// How much fits.
    pub limits: Capacities,
    /// What ranks tell each other, and their hosts.
    pub signals: Signals,
    /// The plan of the current step.
    pub plan: PlanTables,
    /// Our own rows of the current step.
    pub sent: SentTables,
    /// What peers write here.
    pub inbox: Mailbox,
}

/// What rows are numbered by.
#[derive(Clone, Copy, Debug)]
pub struct Buckets {
    /// Who has which buckets.
    pub owners: Split,
    /// B.
    pub count: usize,
    /// C, what the local sort counts by: experts, or ranks if rows arrive by token.
    pub counted: usize,
    /// Words that a rank posts: its counts, with a placement its [`stamp`](super::stamp), and at low
    /// latency the number of its tokens.
    pub count_words: usize,
    /// Whether the buckets are slots, among which each expert's rows are shared.
    pub are_slots: bool,
}

/// What a record becomes here, and what answers it.
#[derive(Clone, Copy, Debug)]
pub struct RowForm {
    /// Whether a record is one row here, instead of one for each of its slots.
    pub by_token: bool,
    /// Whether the sender writes a record's first row into the layout, which is then the inbox's rows.
    pub lands_in_layout: bool,
    /// Whether the layout's outputs are the last of [`Mailbox::returns`], so that those of our own
    /// tokens are summed where they lie. Only a host does that, at low latency.
    pub keeps_own_outputs: bool,
    /// Whether a record has one return row, instead of one for each of its slots.
    pub reduces: bool,
    /// Whether rows are multiplied by their weights as they are received.
    pub weighs_input: bool,
    /// Whether outputs count with weight 1 when they are reduced.
    pub weights_applied: bool,
}

/// How much fits.
#[derive(Clone, Copy, Debug)]
pub struct Capacities {
    /// The most tokens that a rank sends.
    pub max_tokens: usize,
    /// Rows in a round: for a rank, or for an expert of a masked layout.
    pub round_rows: usize,
    /// The most rounds of a step.
    pub max_rounds: usize,
    /// With direct delivery, a token's return rows.
    pub token_returns: usize,
    /// Return rows for each record of a padded run; otherwise 1.
    pub padded_returns: usize,
    /// Records that a peer's inbox, or our outbox, holds.
    pub send_records: usize,
}

/// What ranks tell each other, and their hosts.
#[derive(Clone, Copy, Debug)]
pub struct Signals {
    /// u64 \[W\]: each peer's flag.
    pub flags: Address,
    /// [2, W, count_words], by the parity of the step: what each rank sends. Without flags, only half 0.
    pub all_counts: Address,
    /// One word: not 0 while the step has failed.
    pub poison: Address,
    /// u64 \[W\]: the device's copy of the report's waits.
    pub waits: Address,
    /// The [`report`].
    pub report: Address,
}

/// The plan of the current step.
#[derive(Clone, Copy, Debug)]
pub struct PlanTables {
    /// [`STATE_BYTES`].
    pub state: Address,
    /// [`GATE_BYTES`].
    pub gate: Address,
    /// [`BUCKET_BYTES`] for each bucket.
    pub buckets: Address,
    /// A [`Cursor`] for each rank.
    pub cursors: Address,
    /// This rank's buckets' rows in this round.
    pub sizes: Address,
    /// Their first rows, and then the padded total.
    pub starts: Address,
    /// Only at low latency. [W, this rank's buckets]: a bucket's rows from the ranks before each.
    pub earlier: Option<Address>,
}

/// Our own rows of the current step.
#[derive(Clone, Copy, Debug)]
pub struct SentTables {
    /// \[count_words\], from the local sort.
    pub counts: Address,
    /// [C + 1], from the local sort.
    pub offsets: Address,
    /// Our rows for each expert slot. By token it is zero unless they await recording.
    pub slot_counts: Address,
    /// [B + 1]: our rows for the buckets before each.
    pub bucket_offsets: Address,
    /// [T, S], from the local sort. At low latency they count from each bucket's start.
    pub positions: Address,
    /// Only at low latency. [T, S]: each assignment's expert slot, or −1.
    pub slots: Option<Address>,
    /// [T, S]: the return row that the final sum takes for each slot, or −1.
    pub returned: Address,
}

/// Records, and the rows that answer them.
#[derive(Clone, Copy, Debug)]
pub struct Mailbox {
    /// The records' headers: u32 [records, 3 + 2·S], or 3 + 3·S at low latency.
    pub headers: Matrix,
    /// Their rows.
    pub rows: Matrix,
    /// Their scales, if there are any.
    pub scales: Option<Matrix>,
    /// Float: where our tokens' outputs come back.
    pub returns: Matrix,
}

/// One round's rows on their rank. M is the rows of the layout.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    /// How they are arranged. By token it is sorted, with one bucket.
    pub layout: Layout,
    /// [M, columns], of the inbox's type.
    pub input: Matrix,
    /// [M, n], or [n, at least M] if they are transposed.
    pub scales: Option<Matrix>,
    /// Whether the scales are transposed.
    pub column_major: bool,
    /// [M, H] of the returns' type. It may be `input` itself.
    pub output: Matrix,
    /// Each bucket's rows.
    pub counts: Address,
    /// Each bucket's first row, then the padded total.
    pub offsets: Address,
    /// Two words: the padded total, then M.
    pub total: Address,
    /// \[M\]: each row's own number, or [`Self::padding`]. Only by expert.
    pub indices: Option<Address>,
    /// By expert \[M\], and by token [M, S]: local expert ids, or −1.
    pub experts: Address,
    /// f32, of the same shape: weights, or 0.
    pub weights: Address,
    /// Each block's local expert, or −1. Only by expert, and never when masked.
    pub block_experts: Option<Address>,
}

impl Received {
    /// What `indices` holds in padding: as if each row were a token with one slot.
    pub fn padding(&self) -> u32 {
        self.input.rows as u32 | u32::from(self.layout.packed_indices) << 24
    }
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
