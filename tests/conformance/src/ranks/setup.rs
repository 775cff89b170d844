//! An exchange's settings, and seeded batches for it.

use std::ops::Range;

use fastrand::Rng;
use moeity_core::{DType, ExchangeSpec, Layout, ScaleLayout, Shape, Spec, Transport};

use crate::calls::Optional;
use crate::context::Context;
use crate::tensor::Tensor;
use crate::values::{Holes, IDS, Skew, Values, pick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Exact,
    PreReduced,
    ByToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload {
    Plain,
    Quantized(DType, ScaleLayout),
    /// Bytes, with scales of this type and number, column-major or not.
    Opaque(usize, Option<(DType, usize, bool)>),
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub spec: Spec,
    pub ranks: usize,
    pub max_tokens: usize,
    pub hidden: usize,
    pub dtype: DType,
    pub form: Form,
    pub payload: Payload,
    pub layout: Layout,
    pub capacity: Option<usize>,
    pub max_rounds: Option<usize>,
    pub weights_applied: bool,
    pub transport: Transport,
    pub low_latency: bool,
    /// With a placement, the slots that a rank has beyond the fewest.
    pub spare_slots: Option<usize>,
    pub records: bool,
    pub seed: u64,
}

/// One rank's tokens, and what their experts make of them.
#[derive(Clone, Debug)]
pub struct Batch {
    pub rows: Tensor,
    pub scales: Option<Tensor>,
    pub ids: Tensor,
    pub weights: Tensor,
    /// `[tokens · slots, hidden]`. By token, a rank returns the row of its first slot.
    pub outputs: Tensor,
    pub identity: Tensor,
    pub shared: Tensor,
}

impl Setup {
    pub fn new(
        context: &Context,
        spec: Spec,
        ranks: usize,
        max_tokens: usize,
        hidden: usize,
    ) -> Self {
        Self {
            spec,
            ranks,
            max_tokens,
            hidden,
            dtype: DType::BF16,
            form: Form::Exact,
            payload: Payload::Plain,
            layout: Layout::sorted(),
            capacity: None,
            max_rounds: None,
            weights_applied: false,
            transport: Transport::Threads,
            low_latency: context.low_latency,
            spare_slots: None,
            records: false,
            seed: 1,
        }
    }

    pub fn exchange(&self) -> ExchangeSpec {
        let spec =
            ExchangeSpec::new(&self.spec, self.ranks, self.max_tokens, self.hidden, self.dtype)
                .layout(self.layout)
                .transport(self.transport)
                .with(self.spare_slots.map(|_| self.expert_slots()), ExchangeSpec::expert_slots)
                .with(self.capacity, ExchangeSpec::capacity)
                .with(self.max_rounds, ExchangeSpec::max_rounds);
        let spec = if self.weights_applied { spec.weights_applied() } else { spec };
        let spec = if self.low_latency { spec.low_latency() } else { spec };
        let spec = match self.form {
            Form::Exact => spec,
            Form::PreReduced => spec.pre_reduced(),
            Form::ByToken => spec.by_token(),
        };
        match self.payload {
            Payload::Plain => spec,
            Payload::Quantized(dtype, scales) => spec.quantize(dtype, scales),
            Payload::Opaque(bytes, scales) => {
                spec.payload(DType::U8, bytes).with(scales, |spec, scales| match scales {
                    (dtype, columns, true) => spec.scales_column_major(dtype, columns),
                    (dtype, columns, false) => spec.scales(dtype, columns),
                })
            }
        }
    }

    /// The threads' transport, and a collective if the protocol has one.
    pub fn transports(&self) -> Vec<Transport> {
        let collective = (!self.low_latency).then_some(Transport::Collective);
        [Transport::Threads].into_iter().chain(collective).collect()
    }

    pub fn has_column_major_scales(&self) -> bool {
        match self.payload {
            Payload::Quantized(_, scales) => scales.is_column_major(),
            other => matches!(other, Payload::Opaque(_, Some((_, _, true)))),
        }
    }

    pub fn expert_slots(&self) -> usize {
        let experts = self.spec.computed_experts();
        self.spare_slots
            .map_or(experts, |spare| (experts.div_ceil(self.ranks) + spare) * self.ranks)
    }

    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        let size = |rank| (self.expert_slots() + self.ranks - 1 - rank) / self.ranks;
        let first = (0..rank).map(size).sum();
        first..first + size(rank)
    }

    pub fn batch(&self, rng: &mut Rng, ids: Tensor) -> Batch {
        let (tokens, values) =
            (ids.rows, pick(rng, &[Values::Normal, Values::Normal, Values::Hostile]));
        let mut tensor = |shape: Shape| values.tensor(rng, shape);
        let floats = (self.dtype, tokens, self.hidden);
        let (rows, scales) = match self.payload {
            Payload::Opaque(bytes, scales) => ((DType::U8, tokens, bytes), scales),
            _ => (floats, None),
        };
        Batch {
            rows: tensor(rows),
            scales: scales.map(|(dtype, columns, _)| tensor((dtype, tokens, columns))),
            weights: tensor((DType::F32, tokens, ids.cols)),
            outputs: tensor((self.dtype, ids.len(), self.hidden)),
            identity: tensor(floats),
            shared: tensor(floats),
            ids,
        }
    }

    /// A batch for each rank, whose ids `id(rank, token, slot)` gives.
    pub fn step_of(
        &self,
        rng: &mut Rng,
        tokens: &[usize],
        id: impl Fn(usize, usize, usize) -> i64,
    ) -> Vec<Batch> {
        let ids = |rank| {
            Tensor::from_integers((DType::I32, tokens[rank], self.spec.ids_per_token()), |t, s| {
                id(rank, t, s)
            })
        };
        (0..self.ranks).map(|rank| self.batch(rng, ids(rank))).collect()
    }

    /// A batch for each rank, of uneven sizes. All ranks favour the same experts.
    pub fn step(&self, rng: &mut Rng, skew: Skew, holes: Holes) -> Vec<Batch> {
        let shape = (pick(rng, IDS), self.ranks * self.max_tokens, self.spec.ids_per_token());
        let ids =
            skew.ids(rng, shape, self.spec.computed_experts() + self.spec.identity_experts, holes);
        let batch = |rank| {
            let some = rng.usize(..=self.max_tokens);
            let tokens = pick(rng, &[0, self.max_tokens, self.max_tokens, some, some]);
            self.batch(rng, ids.select((rank * self.max_tokens..).take(tokens)))
        };
        (0..self.ranks).map(batch).collect()
    }
}
