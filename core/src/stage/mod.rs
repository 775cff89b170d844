//! The local stages: their arguments, checked once for every backend.

pub(crate) mod check;
mod combine;
mod permute;
mod route;
mod sort;

pub use combine::{Combine, Shared};
pub use permute::{Permute, ScaleLayout};
pub use route::RouteInput;
pub use sort::Sort;

use crate::limits::{MAX_ROWS, at_most};
use crate::ops::{Assignments, KernelSet};
use crate::{Backend, DType, Error, Result, Spec, Stream, View, ViewMut};

/// The stages of one model's MoE layers on one backend.
///
/// A plan is immutable and has no token limit, so one serves every layer, batch and thread. Each
/// stage works alone, queues its work on the caller's stream and writes the caller's views. None
/// allocates, compiles or waits.
#[derive(Clone, Debug)]
pub struct Moe {
    backend: Backend,
    spec: Spec,
}

impl Moe {
    /// Checks `spec` and loads every kernel that its stages can launch.
    pub fn plan(backend: &Backend, spec: &Spec) -> Result<Self> {
        let spec = spec.validated()?;
        let (logits, experts) = (spec.router.map(|_| spec.logits()), spec.computed_experts());
        backend.ops.prepare(KernelSet::Tokens { logits, experts })?;
        Ok(Self { backend: backend.clone(), spec })
    }

    /// The backend of the plan.
    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// What was planned.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Chooses each token's experts. `ids` (i32, u32 or i64) and `weights` (f32) are contiguous
    /// `[tokens, ids_per_token]`.
    pub fn route(
        &self,
        stream: &Stream,
        input: &RouteInput<'_>,
        ids: ViewMut<'_>,
        weights: ViewMut<'_>,
    ) -> Result<()> {
        stream.serves(&self.backend)?;
        let call = input.call(&self.spec, stream, ids.view, weights.view)?;
        if call.logits.rows == 0 {
            return Ok(());
        }
        // SAFETY: the call was checked against this stream, and its outputs are exclusive.
        unsafe { self.backend.ops.route(stream.raw, &call) }
    }

    /// Bytes of [`Sort::scratch`] that are enough for up to `tokens` tokens.
    pub fn sort_scratch_bytes(&self, tokens: usize) -> usize {
        let assignments = tokens.saturating_mul(self.spec.ids_per_token()).min(MAX_ROWS);
        let experts = self.spec.computed_experts();
        check::scratch_bytes(self.backend.ops.sort_scratch_bytes(assignments, experts))
    }

    /// Counts and sorts `ids`, from any router, by expert. `weights` are needed only for
    /// [`Sort::row_weights`].
    pub fn sort(
        &self,
        stream: &Stream,
        ids: View<'_>,
        weights: Option<View<'_>>,
        sort: Sort<'_>,
    ) -> Result<()> {
        stream.serves(&self.backend)?;
        let call = sort.call(self, stream, ids, weights)?;
        // SAFETY: the call was checked against this stream, and its outputs are exclusive.
        unsafe { self.backend.ops.sort(stream.raw, &call) }
    }

    /// [`Self::route`] and then [`Self::sort`], in one launch for up to 16 tokens.
    pub fn route_and_sort(
        &self,
        stream: &Stream,
        input: &RouteInput<'_>,
        ids: ViewMut<'_>,
        weights: ViewMut<'_>,
        sort: Sort<'_>,
    ) -> Result<()> {
        stream.serves(&self.backend)?;
        let route = input.call(&self.spec, stream, ids.view, weights.view)?;
        let sort = sort.call(self, stream, ids.view, Some(weights.view))?;
        // SAFETY: both calls were checked against this stream, and their outputs are exclusive.
        unsafe {
            match route.logits.rows {
                0 => self.backend.ops.sort(stream.raw, &sort),
                _ => self.backend.ops.route_and_sort(stream.raw, &route, &sort),
            }
        }
    }

    /// Copies each token to its rows of a layout.
    pub fn permute(&self, stream: &Stream, permute: Permute<'_>) -> Result<()> {
        stream.serves(&self.backend)?;
        let call = permute.call(&self.spec, stream)?;
        if call.input.rows == 0 {
            return Ok(());
        }
        // SAFETY: the call was checked against this stream, and its outputs are exclusive.
        unsafe { self.backend.ops.permute(stream.raw, &call) }
    }

    /// Sums each token's expert outputs by their weights, in f32 and in the order of its ids.
    pub fn combine(&self, stream: &Stream, combine: Combine<'_>) -> Result<()> {
        stream.serves(&self.backend)?;
        let call = combine.call(&self.spec, stream)?;
        if call.output.rows == 0 {
            return Ok(());
        }
        // SAFETY: the call was checked against this stream, and its output is exclusive.
        unsafe { self.backend.ops.combine(stream.raw, &call) }
    }
}

/// The shape of a batch's ids, weights and positions.
pub(crate) fn slot_shape(spec: &Spec, tokens: usize) -> Result<[usize; 2]> {
    let assignments = tokens.saturating_mul(spec.ids_per_token());
    at_most("the number of assignments (tokens × top_k)", assignments, MAX_ROWS)?;
    Ok([tokens, spec.ids_per_token()])
}

fn map_mismatch() -> Error {
    Error::invalid("expert_map", "must be given if, and only if, the spec has local_experts")
}

pub(crate) fn assignments(
    spec: &Spec,
    stream: &Stream,
    ids: View<'_>,
    tokens: usize,
    map: Option<View<'_>>,
) -> Result<Assignments> {
    if map.is_some() && spec.local_experts.is_none() {
        return Err(map_mismatch());
    }
    let experts = spec.computed_experts();
    Ok(Assignments {
        ids: stream.dense("ids", ids, DType::IDS, slot_shape(spec, tokens)?)?,
        experts,
        identity_experts: spec.identity_experts,
        map: map.map(|map| stream.vector("expert_map", map, DType::IDS, experts)).transpose()?,
        local_experts: map.and(spec.local_experts).unwrap_or(experts),
    })
}
