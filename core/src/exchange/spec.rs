use std::time::Duration;

use super::geometry::Geometry;
use super::memory::Memory;
use crate::{DType, Layout, Result, ScaleLayout, Spec};

/// How ranks reach one another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Peer memory, between threads of one process.
    #[default]
    Threads,
    /// Peer memory, between processes of one user on one Linux host.
    Processes,
    /// A [`Communicator`](crate::Communicator), with exact sizes. Each round waits on the host once.
    Collective,
    /// A communicator, with room for `max_tokens` between each pair of ranks. It never waits on the
    /// host, so it can be captured, but it moves the padding too.
    PaddedCollective,
}

/// What all ranks of an exchange agree on. `docs/exchange.md` helps to choose.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct ExchangeSpec {
    pub(super) spec: Spec,
    pub(super) ranks: usize,
    pub(super) max_tokens: usize,
    pub(super) hidden: usize,
    pub(super) dtype: DType,
    pub(super) payload: Payload,
    pub(super) capacity: Option<usize>,
    pub(super) max_rounds: Option<usize>,
    pub(super) layout: Layout,
    pub(super) deadline: Duration,
    pub(super) by_token: bool,
    pub(super) pre_reduced: bool,
    pub(super) weights_applied: bool,
    pub(super) transport: Transport,
    pub(super) low_latency: bool,
    pub(crate) expert_slots: Option<usize>,
}

/// What a token is on its way out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Payload {
    pub dtype: DType,
    pub columns: usize,
    pub scales: Option<(DType, usize)>,
    pub column_major: bool,
    /// Set if dispatch quantises, to the layout in which the scales travel.
    pub quantized_as: Option<ScaleLayout>,
}

/// One rank's memory. [`ExchangeSpec::size`] gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExchangeSize {
    /// The sum of the three parts.
    pub total_bytes: usize,
    /// What peers write: the inbox, and the rows that come back.
    pub peer_bytes: usize,
    /// Counts, indices and staging.
    pub workspace_bytes: usize,
    /// The experts' input rows, and their output rows if those cannot replace them.
    pub expert_row_bytes: usize,
    /// The part of `peer_bytes` that CPUs and NVIDIA GPUs do without, since peers there write
    /// straight into the experts' rows.
    pub uncached_only_bytes: usize,
    /// The most rows that a rank receives in a round.
    pub capacity: usize,
    /// The most rows of a batch, with their padding.
    pub batch_rows: usize,
    /// The rounds of a step in which every token goes to one expert.
    pub worst_case_rounds: usize,
}

impl ExchangeSpec {
    /// `ranks` ranks share the experts of `spec`, and each sends up to `max_tokens` tokens a step.
    /// Tokens and the experts' outputs are `hidden` values of `dtype`: f32, f16 or bf16.
    pub fn new(spec: &Spec, ranks: usize, max_tokens: usize, hidden: usize, dtype: DType) -> Self {
        Self {
            spec: *spec,
            ranks,
            max_tokens,
            hidden,
            dtype,
            payload: Payload::plain(dtype, hidden),
            capacity: None,
            max_rounds: None,
            layout: Layout::sorted(),
            deadline: Duration::from_secs(60),
            by_token: false,
            pre_reduced: false,
            weights_applied: false,
            transport: Transport::Threads,
            low_latency: false,
            expert_slots: None,
        }
    }

    /// The most rows that a rank receives in one round, from all ranks together and before padding.
    /// By default it is twice a rank's own assignments, or 256 MiB of rows if that is more.
    pub fn capacity(self, rows: usize) -> Self {
        Self { capacity: Some(rows), ..self }
    }

    /// Refuses a batch that needs more rounds. A captured step holds this many.
    pub fn max_rounds(self, rounds: usize) -> Self {
        Self { max_rounds: Some(rounds), ..self }
    }

    /// How received rows are arranged; by default [`Layout::sorted`]. In a masked layout `max_rows`
    /// takes the place of the capacity.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The longest that this rank waits for a peer; by default a minute. Ranks may differ in it.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Receives one row for each token that has an expert here, with its local ids and weights.
    /// The engine returns a weighted partial sum for each.
    pub fn by_token(self) -> Self {
        Self { by_token: true, ..self }
    }

    /// Sums a token's outputs on each rank before they travel. That moves fewer bytes, but the
    /// rounding then depends on the placement and on the rounds.
    pub fn pre_reduced(self) -> Self {
        Self { pre_reduced: true, ..self }
    }

    /// Adds the experts' outputs as they are, because the GEMM has applied the weights.
    pub fn weights_applied(self) -> Self {
        Self { weights_applied: true, ..self }
    }

    /// Quantises tokens to the FP8 type `dtype` before they travel. They arrive with their scales.
    pub fn quantize(self, dtype: DType, scales: ScaleLayout) -> Self {
        let by_row =
            if scales.is_ue8m0() { ScaleLayout::Ue8m0RowMajor } else { ScaleLayout::RowMajor };
        let (scale_type, _, columns) = by_row.shape(0, self.hidden);
        let payload = Payload {
            scales: Some((scale_type, columns)),
            column_major: scales.is_column_major(),
            quantized_as: Some(by_row),
            ..Payload::plain(dtype, self.hidden)
        };
        Self { payload, ..self }
    }

    /// Sends tokens as `columns` elements of any type, untouched: FP8 or FP4 of the engine's own.
    pub fn payload(self, dtype: DType, columns: usize) -> Self {
        Self { payload: Payload { dtype, columns, quantized_as: None, ..self.payload }, ..self }
    }

    /// Sends `columns` scales of any type with each token of a [`Self::payload`].
    pub fn scales(self, dtype: DType, columns: usize) -> Self {
        let scales = Some((dtype, columns));
        let payload = Payload { scales, column_major: false, quantized_as: None, ..self.payload };
        Self { payload, ..self }
    }

    /// Like [`Self::scales`], received as `[columns, rows rounded up to 4]`.
    pub fn scales_column_major(self, dtype: DType, columns: usize) -> Self {
        let with_scales = self.scales(dtype, columns);
        Self { payload: Payload { column_major: true, ..with_scales.payload }, ..self }
    }

    /// How ranks reach one another; by default they are threads.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Chooses the low-latency protocol, which suits the small batches of decoding and needs peer memory.
    ///
    /// A rank sends its rows without first waiting for the other ranks' counts, and a step takes four
    /// kernel launches. The price is memory: each rank has room to receive every rank's `max_tokens`.
    pub fn low_latency(self) -> Self {
        Self { low_latency: true, ..self }
    }

    /// Whether the protocol is [`low_latency`](Self::low_latency).
    pub fn is_low_latency(&self) -> bool {
        self.low_latency
    }

    /// Places the experts in `slots` slots on all ranks together. Each dispatch then names its
    /// [`replicas`](crate::Dispatch::replicas), and a rank's local experts are its slots.
    pub fn expert_slots(self, slots: usize) -> Self {
        Self { expert_slots: Some(slots), ..self }
    }

    /// Whether it has [`expert_slots`](Self::expert_slots), so that a placement says where experts are.
    pub fn has_expert_slots(&self) -> bool {
        self.expert_slots.is_some()
    }

    /// The model's spec.
    pub fn model(&self) -> &Spec {
        &self.spec
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// The type, the most tokens and the hidden size of a rank's batch.
    pub fn largest_batch(&self) -> crate::Shape {
        (self.dtype, self.max_tokens, self.hidden)
    }

    /// Whether rows arrive [`by_token`](Self::by_token).
    pub fn is_by_token(&self) -> bool {
        self.by_token
    }

    /// For a layer: whether tokens arrive as they are, with no scales.
    #[doc(hidden)]
    pub fn has_plain_payload(&self) -> bool {
        self.payload == Payload::plain(self.dtype, self.hidden)
    }

    /// For a layer: whether the experts' GEMM applies the weights.
    #[doc(hidden)]
    pub fn has_weights_applied(&self) -> bool {
        self.weights_applied
    }

    /// The experts that `rank` holds: a run of ids. The first ranks take one more if they must.
    /// With a placement these are its slots.
    pub fn experts_of(&self, rank: usize) -> std::ops::Range<usize> {
        let all = self.expert_slots.unwrap_or(self.spec.computed_experts());
        if rank < self.ranks { crate::ops::Split::new(all, self.ranks).of(rank) } else { all..all }
    }

    /// Checks the spec, and says the most that each rank allocates on any backend. It allocates nothing.
    pub fn size(&self) -> Result<ExchangeSize> {
        let geometry = Geometry::of(self)?;
        let bytes = Memory::bytes(&geometry);
        let workspace_bytes = bytes.workspace + bytes.report;
        let cached = Memory::bytes(&geometry.in_cached_memory(true));
        Ok(ExchangeSize {
            uncached_only_bytes: bytes.arena + bytes.rows - cached.arena - cached.rows,
            total_bytes: bytes.arena + workspace_bytes + bytes.rows,
            peer_bytes: bytes.arena,
            workspace_bytes,
            expert_row_bytes: bytes.rows,
            capacity: geometry.capacity,
            batch_rows: geometry.batch_rows(0),
            worst_case_rounds: geometry.worst_case_rounds,
        })
    }
}

impl Payload {
    fn plain(dtype: DType, columns: usize) -> Self {
        Self { dtype, columns, scales: None, column_major: false, quantized_as: None }
    }
}
