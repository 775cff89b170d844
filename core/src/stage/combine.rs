use super::{assignments, slot_shape};
use crate::limits::{MAX_ROWS, at_most, hidden_size};
use crate::ops::CombineCall;
use crate::{DType, Error, Result, Spec, Status, Stream, View, ViewMut};

/// A shared expert's output, to be added after the routed ones.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Shared<'a> {
    rows: View<'a>,
    gate: Option<View<'a>>,
}

impl<'a> Shared<'a> {
    /// Adds `rows`, `[tokens, hidden]`, as they are.
    pub fn new(rows: View<'a>) -> Self {
        Self { rows, gate: None }
    }

    /// Weighs each token's row by the sigmoid of its entry of `logits` (Qwen).
    pub fn gate(self, logits: View<'a>) -> Self {
        Self { gate: Some(logits), ..self }
    }
}

/// The arguments of [`Moe::combine`](crate::Moe::combine). Each matrix of rows is f32, f16 or bf16,
/// whatever the others are.
#[derive(Debug)]
#[must_use]
pub struct Combine<'a> {
    rows: View<'a>,
    ids: View<'a>,
    weights: View<'a>,
    output: ViewMut<'a>,
    positions: Option<View<'a>>,
    weights_applied: bool,
    is_replicated: bool,
    expert_map: Option<View<'a>>,
    identity: Option<View<'a>>,
    shared: Option<Shared<'a>>,
    status: Option<&'a Status>,
}

impl<'a> Combine<'a> {
    /// Sums `rows`, which has one for each of `ids` and in their order, into `output`.
    pub fn by_assignment(
        rows: View<'a>,
        ids: View<'a>,
        weights: View<'a>,
        output: ViewMut<'a>,
    ) -> Self {
        Self {
            rows,
            ids,
            weights,
            output,
            positions: None,
            weights_applied: false,
            is_replicated: false,
            expert_map: None,
            identity: None,
            shared: None,
            status: None,
        }
    }

    /// Sums the `rows` of a layout, found by the sort's `positions`, into `output`.
    pub fn permuted(
        rows: View<'a>,
        positions: View<'a>,
        ids: View<'a>,
        weights: View<'a>,
        output: ViewMut<'a>,
    ) -> Self {
        Self { positions: Some(positions), ..Self::by_assignment(rows, ids, weights, output) }
    }

    /// Adds the rows as they are, because the GEMM has applied the weights.
    pub fn weights_applied(self) -> Self {
        Self { weights_applied: true, ..self }
    }

    /// Skips the ids of other devices' experts; the same map as in [`Sort::expert_map`].
    ///
    /// [`Sort::expert_map`]: crate::Sort::expert_map
    pub fn expert_map(self, map: View<'a>) -> Self {
        Self { expert_map: Some(map), ..self }
    }

    /// Takes the place of the expert map after [`Sort::replicas`](crate::Sort::replicas), whose
    /// positions already skip other devices' rows.
    pub fn replicated(self) -> Self {
        Self { is_replicated: true, ..self }
    }

    /// The layer's input, which identity experts return. Where outputs are all-reduced, exactly
    /// one rank passes it.
    pub fn identity_input(self, input: View<'a>) -> Self {
        Self { identity: Some(input), ..self }
    }

    /// Adds a shared expert's output in the same pass.
    pub fn shared(self, shared: Shared<'a>) -> Self {
        Self { shared: Some(shared), ..self }
    }

    /// Notes ids and positions out of range in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(crate) fn call(&self, spec: &Spec, stream: &Stream) -> Result<CombineCall> {
        let (tokens, hidden) = (self.ids.rows(), self.rows.cols());
        hidden_size(hidden)?;
        let shape = slot_shape(spec, tokens)?;
        let rows = if self.positions.is_some() { self.rows.rows() } else { shape[0] * shape[1] };
        at_most("the number of rows", rows, MAX_ROWS)?;
        if spec.identity_experts > 0 && spec.local_experts.is_none() && self.identity.is_none() {
            let reason = "is needed, since the spec has identity experts";
            return Err(Error::invalid("identity_input", reason));
        }
        if self.is_replicated && self.positions.is_none() {
            return Err(Error::invalid("positions", "are needed after a sort that chose replicas"));
        } else if spec.local_experts.is_some() && self.expert_map.is_none() && !self.is_replicated {
            return Err(super::map_mismatch());
        }
        let per_token =
            |argument, view| stream.matrix(argument, view, DType::FLOATS, [tokens, hidden]);
        let positions =
            self.positions.map(|view| stream.dense("positions", view, DType::WORDS, shape));
        let gate = self.shared.and_then(|shared| shared.gate);
        let gate = gate.map(|view| stream.vector("shared gate", view, DType::FLOATS, tokens));
        Ok(CombineCall {
            assignments: assignments(spec, stream, self.ids, tokens, self.expert_map)?,
            weights: stream.dense("weights", self.weights, &[DType::F32], shape)?.address,
            weights_applied: self.weights_applied || spec.weight_on_input,
            rows: stream.matrix("rows", self.rows, DType::FLOATS, [rows, hidden])?,
            positions: positions.transpose()?.map(|positions| positions.address),
            identity: self.identity.map(|view| per_token("identity_input", view)).transpose()?,
            shared: self.shared.map(|shared| per_token("shared", shared.rows)).transpose()?,
            shared_gate: gate.transpose()?,
            output: per_token("output", self.output.view)?,
            poison: None,
            status: Status::address(self.status, stream)?,
        })
    }
}
