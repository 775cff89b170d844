//! The sizes and the buffers of one rank's exchange, which are fixed at set-up.

use std::ops::Range;
use std::time::Duration;

use super::Delivery;
use crate::Layout;
use crate::ops::{Address, Matrix};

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
    /// A [`Peer`](super::Peer) for each rank. The table is ours, so it is trusted.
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
    /// Words that a rank posts: its counts, with a placement its [`stamp`](crate::ops::stamp), and at low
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
    /// The [`report`](super::report).
    pub report: Address,
}

/// The plan of the current step.
#[derive(Clone, Copy, Debug)]
pub struct PlanTables {
    /// [`STATE_BYTES`](super::STATE_BYTES).
    pub state: Address,
    /// [`GATE_BYTES`](super::GATE_BYTES).
    pub gate: Address,
    /// [`BUCKET_BYTES`](super::BUCKET_BYTES) for each bucket.
    pub buckets: Address,
    /// A [`Cursor`](super::Cursor) for each rank.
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
