//! The sizes that follow from a spec. They are the same on every rank and backend.

use super::{ExchangeSpec, Transport};
use crate::limits::{
    MAX_HIDDEN, MAX_PACKED_TOKENS, MAX_RANKS, MAX_ROWS, at_most, hidden_size, positive,
};
use crate::ops::{ALIGNMENT, Delivery, Split, stamp};
use crate::{Arrangement, DType, Error, Layout, Result, Topology};

/// The default capacity is at least this many bytes of rows.
const DEFAULT_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub spec: ExchangeSpec,
    pub slots: usize,
    pub experts: Split,
    pub owners: Split,
    pub buckets: usize,
    pub counted: usize,
    pub count_words: usize,
    pub delivery: Delivery,
    pub reduces: bool,
    pub lands_in_layout: bool,
    pub keeps_own_outputs: bool,
    pub capacity: usize,
    pub round_rows: usize,
    pub worst_case_rounds: usize,
    pub max_rounds: usize,
    pub token_returns: usize,
    pub padded_returns: usize,
    pub inbox_records: usize,
    pub return_rows: usize,
    /// Only a collective transport has these two.
    pub outbox_records: usize,
    pub outbox_returns: usize,
}

impl Geometry {
    pub fn of(spec: &ExchangeSpec) -> Result<Self> {
        let spec = ExchangeSpec { spec: spec.spec.validated()?, ..*spec };
        check_sizes(&spec)?;
        check_options(&spec)?;
        let ExchangeSpec { ranks, max_tokens, by_token, low_latency, .. } = spec;
        let (slots, logical) = (spec.spec.ids_per_token(), spec.spec.computed_experts());
        let experts = spec.expert_slots.unwrap_or(logical);
        // At low latency a replica is chosen before anything is counted.
        let counted = if low_latency { experts } else { logical };
        let (buckets, counted) = if by_token { (ranks, ranks) } else { (experts, counted) };
        let delivery = match spec.transport {
            Transport::Threads | Transport::Processes => Delivery::Direct,
            Transport::Collective => Delivery::Packed,
            Transport::PaddedCollective => Delivery::Padded,
        };

        // Ids may repeat, so all of a token's slots can be on one expert.
        let worst_case = ranks * max_tokens * if by_token { 1 } else { slots };
        let (capacity, round_rows) = match spec.layout.arrangement {
            Arrangement::Masked(max_rows) => {
                (max_rows.saturating_mul(experts.div_ceil(ranks)).min(worst_case), max_rows)
            }
            Arrangement::Blocks(_) => {
                let row_bytes = spec.payload.columns * spec.payload.dtype.size();
                let default = match delivery {
                    Delivery::Padded => worst_case,
                    _ => (2 * max_tokens * slots).max(DEFAULT_BYTES / row_bytes),
                };
                let capacity = spec.capacity.unwrap_or(default).min(worst_case);
                (capacity, capacity)
            }
        };
        let rows = spec.layout.rows_for(capacity, buckets.div_ceil(ranks))?;
        if spec.layout.packed_indices {
            at_most("the number of received rows with packed indices", rows, MAX_PACKED_TOKENS)?;
        }
        let worst_case_rounds = worst_case.div_ceil(round_rows);
        if delivery == Delivery::Padded && worst_case_rounds > 1 && spec.max_rounds.is_none() {
            let reason = "must be set to 1, since a padded collective has one round and this capacity may need more";
            return Err(Error::invalid("max_rounds", reason));
        }
        let max_rounds = spec.max_rounds.unwrap_or(usize::MAX).min(worst_case_rounds);

        let reduces = by_token || spec.pre_reduced;
        let token_ranks = slots.min(ranks);
        // Rounds can part a token's rows on one rank, and each part then has its own sum.
        let token_returns =
            if by_token || reduces && max_rounds == 1 { token_ranks } else { slots };
        let padded_returns = if delivery == Delivery::Padded && !reduces { slots } else { 1 };
        let sorted = max_tokens * if by_token { token_ranks } else { slots };
        let pairs = ranks * max_tokens;
        let (inbox_records, return_rows, outbox_records, outbox_returns) = match delivery {
            _ if low_latency => (pairs, max_tokens * slots, 0, 0),
            Delivery::Direct => (capacity, max_tokens * token_returns, 0, 0),
            Delivery::Packed => (capacity.min(pairs), sorted, sorted, capacity),
            Delivery::Padded => (pairs, pairs * padded_returns, pairs, pairs * padded_returns),
        };
        Ok(Self {
            spec,
            slots,
            experts: Split::new(experts, ranks),
            owners: Split::new(buckets, ranks),
            buckets,
            counted,
            count_words: counted
                + spec.expert_slots.map_or(0, |_| stamp::WORDS)
                + usize::from(low_latency),
            delivery,
            reduces,
            lands_in_layout: false,
            keeps_own_outputs: false,
            capacity,
            round_rows,
            worst_case_rounds,
            max_rounds,
            token_returns,
            padded_returns,
            inbox_records,
            return_rows,
            outbox_records,
            outbox_returns,
        })
    }

    /// The same on a backend whose peer memory `is_cached`, or is not.
    pub fn in_cached_memory(self, is_cached: bool) -> Self {
        let knows_places = self.delivery == Delivery::Direct && !self.spec.low_latency;
        Self { lands_in_layout: is_cached && knows_places, ..self }
    }

    /// The same on a host, where copies are all that a small step costs. A later round would overwrite
    /// the outputs, and the layout must start aligned, on a row after the last return.
    pub fn on_host(self, is_host: bool) -> Self {
        let ExchangeSpec { low_latency, hidden, dtype, .. } = self.spec;
        let stay = !self.reduces
            && self.max_rounds == 1
            && (hidden * dtype.size()).is_multiple_of(ALIGNMENT);
        Self { keeps_own_outputs: is_host && low_latency && stay, ..self }
    }

    /// Rows of a rank's layout. No rank has more than rank 0.
    pub fn batch_rows(&self, rank: usize) -> usize {
        self.spec.layout.rows_for(self.capacity, self.owners.of(rank).len()).unwrap_or(0)
    }

    /// Whether the experts' outputs replace their inputs.
    pub fn is_in_place(&self) -> bool {
        let ExchangeSpec { payload, dtype, hidden, .. } = self.spec;
        (payload.dtype, payload.columns) == (dtype, hidden)
    }

    /// Whether the receiver multiplies rows by their weights. By token, the engine does.
    pub fn weighs_on_arrival(&self) -> bool {
        self.spec.spec.weight_on_input && !self.spec.by_token && !self.weighs_before_quantizing()
    }

    pub fn weighs_before_quantizing(&self) -> bool {
        let ExchangeSpec { spec, by_token, payload, .. } = self.spec;
        spec.weight_on_input && !by_token && payload.quantized_as.is_some() && self.slots == 1
    }
}

fn check_sizes(spec: &ExchangeSpec) -> Result<()> {
    positive("ranks", spec.ranks)?;
    at_most("the number of ranks", spec.ranks, MAX_RANKS)?;
    if let Some(slots) = spec.expert_slots {
        Topology::new(spec.ranks, slots)?.check_room(spec.spec.computed_experts())?;
    }
    positive("max_tokens", spec.max_tokens)?;
    let all = spec.max_tokens.saturating_mul(spec.ranks * spec.spec.ids_per_token());
    at_most("the number of assignments (ranks × max_tokens × top_k)", all, MAX_ROWS)?;
    hidden_size(spec.hidden)?;
    positive("payload columns", spec.payload.columns)?;
    at_most("the number of columns in a payload", spec.payload.columns, MAX_HIDDEN)?;
    if let Some((_, columns)) = spec.payload.scales {
        positive("scale columns", columns)?;
        at_most("the number of scales in a row", columns, MAX_HIDDEN)?;
    }
    positive("capacity", spec.capacity.unwrap_or(1))?;
    positive("max_rounds", spec.max_rounds.unwrap_or(1))?;
    spec.layout.rows_for(0, 0)?;
    let check_dtype = |argument, found, allowed: &[DType], expected: &str| {
        let error = || Error::DType { argument, found, expected: expected.into() };
        if allowed.contains(&found) { Ok(()) } else { Err(error()) }
    };
    if spec.payload.quantized_as.is_some() {
        check_dtype("quantize", spec.payload.dtype, DType::FP8, "e4m3fn or e4m3fnuz")?;
    }
    check_dtype("dtype", spec.dtype, DType::FLOATS, "f32 or f16 or bf16")
}

fn check_options(exchange: &ExchangeSpec) -> Result<()> {
    let &ExchangeSpec { spec, layout, payload, by_token, .. } = exchange;
    let is_masked = matches!(layout.arrangement, Arrangement::Masked(_));
    let can_weigh = DType::FLOATS.contains(&payload.dtype) && payload.scales.is_none()
        || payload.quantized_as.is_some() && spec.ids_per_token() == 1;
    let conflicts = [
        (spec.local_experts.is_some(), "spec", "has local_experts, but an exchange places them"),
        (layout.keeps_remote, "layout", "keeps remote rows, but a rank receives only its own"),
        (by_token && layout != Layout::sorted(), "layout", "does not apply to rows by token"),
        (
            is_masked && exchange.capacity.is_some(),
            "capacity",
            "does not apply to a masked layout, whose max_rows sets the rounds",
        ),
        (
            spec.weight_on_input && !by_token && !can_weigh,
            "payload",
            "must be float, or quantised here with top_k 1, for weights to multiply it",
        ),
        (
            exchange.transport == Transport::PaddedCollective && exchange.max_rounds > Some(1),
            "max_rounds",
            "must be 1 with a padded collective",
        ),
        (
            exchange.low_latency
                && !matches!(exchange.transport, Transport::Threads | Transport::Processes),
            "low_latency",
            "needs peer memory, so the transport is threads or processes; across hosts, a padded collective suits decoding",
        ),
        (exchange.deadline.is_zero(), "deadline", "must not be zero"),
    ];
    match conflicts.into_iter().find(|conflict| conflict.0) {
        Some((_, argument, reason)) => Err(Error::invalid(argument, reason)),
        None => Ok(()),
    }
}
