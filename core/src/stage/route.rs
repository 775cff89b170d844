use super::slot_shape;
use crate::limits::{MAX_ROWS, at_most, positive};
use crate::ops::{GivenIds, RouteCall};
use crate::{DType, Error, Result, Score, Spec, Status, Stream, View};

/// What a router reads. Logits, bias and scales are f32, f16 or bf16; ids are i32, u32 or i64.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RouteInput<'a> {
    logits: View<'a>,
    bias: Option<View<'a>>,
    expert_scales: Option<View<'a>>,
    given: Option<(View<'a>, Option<View<'a>>)>,
    token_count: Option<View<'a>>,
    mask: Option<View<'a>>,
    sequence_length: Option<usize>,
    status: Option<&'a Status>,
}

impl<'a> RouteInput<'a> {
    /// Routes by `logits`, `[tokens, experts]` with any row stride.
    pub fn new(logits: View<'a>) -> Self {
        Self {
            logits,
            bias: None,
            expert_scales: None,
            given: None,
            token_count: None,
            mask: None,
            sequence_length: None,
            status: None,
        }
    }

    /// Adds a value for each expert to its score, for the choice but not for the weight.
    pub fn bias(self, bias: View<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Multiplies each weight by its expert's value (Gemma 4).
    pub fn expert_scales(self, scales: View<'a>) -> Self {
        Self { expert_scales: Some(scales), ..self }
    }

    /// Takes `ids`, `[tokens, top_k]`, instead of choosing, and computes only their weights.
    pub fn given_ids(self, ids: View<'a>) -> Self {
        Self { given: Some((ids, None)), ..self }
    }

    /// Takes each token's ids from the row of `table`, `[vocabulary, top_k]`, that its entry of
    /// `input_ids` names (DeepSeek-V4's hash layers).
    pub fn hashed(self, table: View<'a>, input_ids: View<'a>) -> Self {
        Self { given: Some((table, Some(input_ids))), ..self }
    }

    /// Treats tokens from `count` on as padding. It is one integer in the backend's memory, so a
    /// captured graph follows it.
    pub fn token_count(self, count: View<'a>) -> Self {
        Self { token_count: Some(count), ..self }
    }

    /// Treats tokens whose byte of `mask` is zero as padding.
    pub fn mask(self, mask: View<'a>) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// Starts the expert capacity afresh every `tokens` tokens. By default a batch is one sequence.
    pub fn sequence_length(self, tokens: usize) -> Self {
        Self { sequence_length: Some(tokens), ..self }
    }

    /// Notes given ids that are out of range in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    /// The number of tokens, padding included.
    pub fn tokens(&self) -> usize {
        self.logits.rows()
    }

    pub(super) fn call(
        &self,
        spec: &Spec,
        stream: &Stream,
        ids: View<'_>,
        weights: View<'_>,
    ) -> Result<RouteCall> {
        let router = spec.router.ok_or_else(|| Error::invalid("spec", "has no router"))?;
        if matches!(router.score, Score::SparseMixer { .. })
            && (self.bias.is_some() || self.given.is_some())
        {
            return Err(Error::invalid(
                "router",
                "is sparsemixer, which takes no bias or given ids",
            ));
        }
        let (tokens, experts) = (self.tokens(), spec.logits());
        let shape = slot_shape(spec, tokens)?;
        let sequence_length = self.sequence_length.unwrap_or(usize::MAX);
        positive("sequence_length", sequence_length)?;
        let vector = |argument, view: Option<View<'_>>, dtypes, len| {
            view.map(|view| stream.vector(argument, view, dtypes, len)).transpose()
        };
        Ok(RouteCall {
            router,
            top_k: spec.top_k,
            shared_weight: spec.shared_weight,
            logits: stream.matrix("logits", self.logits, DType::FLOATS, [tokens, experts])?,
            bias: vector("bias", self.bias, DType::FLOATS, experts)?,
            expert_scales: vector("expert_scales", self.expert_scales, DType::FLOATS, experts)?,
            given: self.given_call(spec, stream)?,
            token_count: vector("token_count", self.token_count, DType::IDS, 1)?,
            mask: vector("mask", self.mask, &[DType::U8], tokens)?.map(|mask| mask.address),
            sequence_length: sequence_length.min(tokens),
            ids: stream.dense("ids", ids, DType::IDS, shape)?,
            weights: stream.dense("weights", weights, &[DType::F32], shape)?.address,
            status: Status::address(self.status, stream)?,
        })
    }

    fn given_call(&self, spec: &Spec, stream: &Stream) -> Result<Option<GivenIds>> {
        Ok(match self.given {
            None => None,
            Some((ids, None)) => Some(GivenIds {
                table: stream.dense("given_ids", ids, DType::IDS, [self.tokens(), spec.top_k])?,
                rows: None,
            }),
            Some((table, Some(input_ids))) => {
                at_most("the number of rows in the hash table", table.rows(), MAX_ROWS)?;
                Some(GivenIds {
                    table: stream.dense("table", table, DType::IDS, [table.rows(), spec.top_k])?,
                    rows: Some(stream.vector("input_ids", input_ids, DType::IDS, self.tokens())?),
                })
            }
        })
    }
}
