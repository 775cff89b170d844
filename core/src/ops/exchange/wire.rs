//! The words and tables that ranks, kernels and hosts read of one another.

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
    /// Its [`Signals::all_counts`](super::Signals::all_counts).
    pub counts: u64,
    /// Headers of records.
    pub headers: u64,
    /// Rows of records, with the stride of our own inbox.
    pub rows: u64,
    /// Scales of records, likewise.
    pub scales: u64,
    /// Its return row `first_return`. Rows have the stride of [`Mailbox::returns`](super::Mailbox::returns).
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
