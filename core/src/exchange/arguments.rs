//! What a caller brings to a step, and its checks.

use super::geometry::Geometry;
use super::memory::Memory;
use crate::limits::at_most;
use crate::ops::{Address, Assignments, CombineCall, LayerTables, Matrix};
use crate::stage::assignments;
use crate::{
    Combine, DType, Error, Record, Replicas, Result, Shared, Status, Stream, View, ViewMut,
};

/// The arguments of [`Exchange::dispatch`](crate::Exchange::dispatch).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dispatch<'a> {
    rows: View<'a>,
    scales: Option<View<'a>>,
    ids: View<'a>,
    weights: View<'a>,
    status: Option<&'a Status>,
    replicas: Option<(&'a Replicas, usize)>,
    record: Option<Record<'a>>,
    may_wait: bool,
}

/// A dispatch that a backend may trust.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outgoing {
    pub assignments: Assignments,
    pub weights: Address,
    pub rows: Matrix,
    pub scales: Option<Matrix>,
    pub status: Option<Address>,
    pub layer: LayerTables,
    pub may_wait: bool,
}

impl Outgoing {
    /// Another payload for the same ids, which is not recorded again.
    pub fn with_payload(
        self,
        geometry: &Geometry,
        stream: &Stream,
        rows: View<'_>,
        scales: Option<View<'_>>,
    ) -> Result<Self> {
        let (rows, scales) = checked_payload(geometry, stream, rows, scales, self.rows.rows)?;
        Ok(Self { rows, scales, layer: LayerTables { record: None, ..self.layer }, ..self })
    }
}

fn checked_payload(
    geometry: &Geometry,
    stream: &Stream,
    rows: View<'_>,
    scales: Option<View<'_>>,
    tokens: usize,
) -> Result<(Matrix, Option<Matrix>)> {
    let payload = geometry.spec.payload;
    let quantizes = payload.quantized_as.is_some();
    let dtypes = if quantizes { DType::FLOATS } else { &[payload.dtype] };
    let scales = match (scales, payload.scales.filter(|_| !quantizes)) {
        (None, None) => None,
        (Some(view), Some((dtype, columns))) => {
            Some(stream.matrix("scales", view, &[dtype], [tokens, columns])?)
        }
        _ => {
            return Err(Error::invalid(
                "scales",
                "must be given if, and only if, the spec has them",
            ));
        }
    };
    Ok((stream.matrix("rows", rows, dtypes, [tokens, payload.columns])?, scales))
}

impl<'a> Dispatch<'a> {
    /// Sends `rows`, one for each token, to the experts that `ids` name. `ids` (i32, u32 or i64,
    /// from any router) and `weights` (f32) are contiguous `[tokens, ids_per_token]`.
    pub fn new(rows: View<'a>, ids: View<'a>, weights: View<'a>) -> Self {
        Self {
            rows,
            scales: None,
            ids,
            weights,
            status: None,
            replicas: None,
            record: None,
            may_wait: true,
        }
    }

    /// The scales of rows that are quantised already: `[tokens, columns]`, as the spec says.
    pub fn scales(self, scales: View<'a>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Shares each expert's rows among its slots in `layer`, for an exchange with
    /// [`expert_slots`](crate::ExchangeSpec::expert_slots). Every rank has the same placement, or all
    /// get [`Error::PlacementMismatch`].
    pub fn replicas(self, replicas: &'a Replicas, layer: usize) -> Self {
        Self { replicas: Some((replicas, layer)), ..self }
    }

    /// Adds this rank's tokens to a recorder, in the same launches. A step that is refused, or that
    /// reuses [`Routes`](crate::Routes), adds nothing.
    pub fn record(self, record: Record<'a>) -> Self {
        Self { record: Some(record), ..self }
    }

    /// Notes ids out of range in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Queues `max_rounds` rounds instead of asking the device how many are needed, as a captured
    /// step does. Unused ones are empty.
    pub fn without_host_wait(self) -> Self {
        Self { may_wait: false, ..self }
    }

    fn layer(&self, geometry: &Geometry, rank: usize, stream: &Stream) -> Result<LayerTables> {
        let (spec, experts) = (&geometry.spec, geometry.spec.spec.computed_experts());
        let replicas =
            self.replicas.map(|(all, layer)| all.table(stream, layer, experts)).transpose()?;
        if replicas.is_some() != spec.expert_slots.is_some() {
            let reason = "must be given if, and only if, the exchange has expert_slots";
            return Err(Error::invalid("replicas", reason));
        }
        let found = replicas.map(|it| [it.rank, it.topology.ranks(), it.topology.slots()]);
        if let Some((found, slots)) = found.zip(spec.expert_slots)
            && found != [rank, spec.ranks, slots]
        {
            let reason = format!(
                "have [rank, ranks, slots] = {found:?}, not {:?}",
                [rank, spec.ranks, slots]
            );
            return Err(Error::invalid("replicas", reason));
        }
        let record = self.record.map(|record| {
            record.check_rank(rank, spec.ranks)?;
            record.call(stream, &spec.spec, spec.expert_slots)
        });
        Ok(LayerTables { replicas, record: record.transpose()?, tokens: self.rows.rows() })
    }

    pub(super) fn checked(
        &self,
        geometry: &Geometry,
        rank: usize,
        stream: &Stream,
    ) -> Result<Outgoing> {
        let (spec, tokens) = (&geometry.spec, self.rows.rows());
        at_most("the number of tokens in a dispatch (max_tokens)", tokens, spec.max_tokens)?;
        let (rows, scales) = checked_payload(geometry, stream, self.rows, self.scales, tokens)?;
        let shape = [tokens, geometry.slots];
        Ok(Outgoing {
            rows,
            may_wait: self.may_wait,
            assignments: assignments(&spec.spec, stream, self.ids, tokens, None)?,
            weights: stream.dense("weights", self.weights, &[DType::F32], shape)?.address,
            scales,
            layer: self.layer(geometry, rank, stream)?,
            status: Status::address(self.status, stream)?,
        })
    }
}

/// The arguments of [`Step::combine`](crate::Step::combine). A plain output converts to it.
#[derive(Debug)]
#[must_use]
pub struct CombineInto<'a> {
    output: ViewMut<'a>,
    shared: Option<Shared<'a>>,
    identity: Option<View<'a>>,
}

impl<'a> From<ViewMut<'a>> for CombineInto<'a> {
    fn from(output: ViewMut<'a>) -> Self {
        Self::new(output)
    }
}

impl<'a> CombineInto<'a> {
    /// Writes `output`, `[tokens, hidden]` of f32, f16 or bf16.
    pub fn new(output: ViewMut<'a>) -> Self {
        Self { output, shared: None, identity: None }
    }

    /// Adds a shared expert's output in the same pass.
    pub fn shared(self, shared: Shared<'a>) -> Self {
        Self { shared: Some(shared), ..self }
    }

    /// What identity experts return, if that is not the rows that were dispatched.
    pub fn identity_input(self, input: View<'a>) -> Self {
        Self { identity: Some(input), ..self }
    }

    pub(super) fn call(
        self,
        outgoing: &Outgoing,
        geometry: &Geometry,
        memory: &Memory,
        stream: &Stream,
    ) -> Result<CombineCall> {
        let (spec, setup) = (&geometry.spec.spec, &memory.setup);
        let ours = |matrix| View::at(matrix, stream.place());
        let by_slot = |at, dtype| Matrix::dense(at, dtype, outgoing.rows.rows, setup.slots);
        let returned = by_slot(setup.sent.returned, DType::I32);
        let (ids, weights) =
            (ours(outgoing.assignments.ids), ours(by_slot(outgoing.weights, DType::F32)));
        let mut combine =
            Combine::permuted(ours(setup.inbox.returns), ours(returned), ids, weights, self.output);
        if spec.identity_experts > 0 {
            combine = combine.identity_input(self.identity.unwrap_or(ours(outgoing.rows)));
        }
        if let Some(shared) = self.shared {
            combine = combine.shared(shared);
        }
        let weights_applied = setup.form.reduces || setup.form.weights_applied;
        Ok(CombineCall {
            poison: Some(setup.signals.poison),
            weights_applied,
            ..combine.call(spec, stream)?
        })
    }
}
