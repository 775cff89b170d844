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
    pub(super) rows: View<'a>,
    pub(super) scales: Option<View<'a>>,
    ids: View<'a>,
    weights: View<'a>,
    status: Option<&'a Status>,
    replicas: Option<(&'a Replicas, usize)>,
    pub(super) record: Option<Record<'a>>,
    pub(super) may_wait: bool,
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
        let (spec, payload, tokens) = (&geometry.spec, geometry.spec.payload, self.rows.rows());
        at_most("the number of tokens in a dispatch (max_tokens)", tokens, spec.max_tokens)?;
        let quantizes = payload.quantized_as.is_some();
        let dtypes = if quantizes { DType::FLOATS } else { &[payload.dtype] };
        let scales = match (self.scales, payload.scales.filter(|_| !quantizes)) {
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
        let shape = [tokens, geometry.slots];
        Ok(Outgoing {
            rows: stream.matrix("rows", self.rows, dtypes, [tokens, payload.columns])?,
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
        dispatch: &Dispatch<'_>,
        geometry: &Geometry,
        memory: &Memory,
        stream: &Stream,
    ) -> Result<CombineCall> {
        let (spec, setup) = (&geometry.spec.spec, &memory.setup);
        let ours = |matrix| View::at(matrix, stream.place());
        let returned =
            Matrix::dense(setup.sent.returned, DType::I32, dispatch.rows.rows(), setup.slots);
        let Dispatch { ids, weights, .. } = *dispatch;
        let mut combine =
            Combine::permuted(ours(setup.inbox.returns), ours(returned), ids, weights, self.output);
        if spec.identity_experts > 0 {
            combine = combine.identity_input(self.identity.unwrap_or(dispatch.rows));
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
