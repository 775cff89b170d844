use super::{Moe, assignments, slot_shape};
use crate::ops::SortCall;
use crate::{Arrangement, DType, Error, Layout, Result, Status, Stream, View, ViewMut};

/// A layout, and the outputs wanted of it: any mix, each contiguous and i32 or u32.
///
/// An output may be longer than the layout needs, and the rest of it then stays as it is.
#[derive(Debug)]
pub struct Sort<'a> {
    layout: Layout,
    expert_map: Option<View<'a>>,
    indices: Option<ViewMut<'a>>,
    positions: Option<ViewMut<'a>>,
    offsets: Option<ViewMut<'a>>,
    counts: Option<ViewMut<'a>>,
    row_experts: Option<ViewMut<'a>>,
    block_experts: Option<ViewMut<'a>>,
    row_weights: Option<ViewMut<'a>>,
    total: Option<ViewMut<'a>>,
    scratch: Option<ViewMut<'a>>,
    status: Option<&'a Status>,
}

impl<'a> Sort<'a> {
    /// Sorts into `layout`, with no output yet.
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            expert_map: None,
            indices: None,
            positions: None,
            offsets: None,
            counts: None,
            row_experts: None,
            block_experts: None,
            row_weights: None,
            total: None,
            scratch: None,
            status: None,
        }
    }

    /// Each expert's id on this device, or −1; for a spec with [`local_experts`].
    ///
    /// [`local_experts`]: crate::Spec::local_experts()
    pub fn expert_map(self, map: View<'a>) -> Self {
        Self { expert_map: Some(map), ..self }
    }

    /// Writes each row's assignment; padding names the first token past the batch.
    /// [`Layout::rows`] entries.
    pub fn indices(self, indices: ViewMut<'a>) -> Self {
        Self { indices: Some(indices), ..self }
    }

    /// Writes the inverse: each assignment's row, or −1 if it has none. One entry for each id.
    pub fn positions(self, positions: ViewMut<'a>) -> Self {
        Self { positions: Some(positions), ..self }
    }

    /// Writes each expert's first row, then the padded total. [`Layout::experts`] + 1 entries.
    pub fn offsets(self, offsets: ViewMut<'a>) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// Writes each expert's number of rows, without padding. [`Layout::experts`] entries.
    pub fn counts(self, counts: ViewMut<'a>) -> Self {
        Self { counts: Some(counts), ..self }
    }

    /// Writes each row's local expert, −1 for padding. [`Layout::rows`] entries.
    pub fn row_experts(self, experts: ViewMut<'a>) -> Self {
        Self { row_experts: Some(experts), ..self }
    }

    /// Writes each block's local expert, −1 past the total. [`Layout::blocks`] entries.
    pub fn block_experts(self, experts: ViewMut<'a>) -> Self {
        Self { block_experts: Some(experts), ..self }
    }

    /// Writes each row's weight as f32, 0 for padding. [`Layout::rows`] entries.
    pub fn row_weights(self, weights: ViewMut<'a>) -> Self {
        Self { row_weights: Some(weights), ..self }
    }

    /// Writes the number of rows in use, padding included, and then the number of tokens if there
    /// is a second entry.
    pub fn total(self, total: ViewMut<'a>) -> Self {
        Self { total: Some(total), ..self }
    }

    /// Lends [`Moe::sort_scratch_bytes`] bytes, of any type and content.
    pub fn scratch(self, scratch: ViewMut<'a>) -> Self {
        Self { scratch: Some(scratch), ..self }
    }

    /// Notes ids out of range, and overflow of a masked layout, in `status`.
    pub fn status(self, status: &'a Status) -> Self {
        Self { status: Some(status), ..self }
    }

    pub(crate) fn call(
        &self,
        moe: &Moe,
        stream: &Stream,
        ids: View<'_>,
        weights: Option<View<'_>>,
    ) -> Result<SortCall> {
        let (spec, layout, tokens) = (moe.spec(), self.layout, ids.rows());
        let assignments = assignments(spec, stream, ids, tokens, self.expert_map)?;
        let (rows, buckets) = (layout.rows(spec, tokens)?, layout.experts(spec));
        if self.block_experts.is_some() && matches!(layout.arrangement, Arrangement::Masked(_)) {
            return Err(Error::invalid("block_experts", "do not exist in a masked layout"));
        }
        if self.row_weights.is_some() && weights.is_none() {
            return Err(Error::invalid("weights", "are needed to write row_weights"));
        }
        let shape = slot_shape(spec, tokens)?;
        let weights = weights.map(|view| stream.dense("weights", view, &[DType::F32], shape));
        let output = |argument, view: &Option<ViewMut<'_>>, dtypes, len| {
            view.as_ref().map(|view| stream.prefix(argument, view.view, dtypes, len)).transpose()
        };
        let words = |argument, view, len| -> Result<_> {
            Ok(output(argument, view, DType::WORDS, len)?.map(|matrix| matrix.address))
        };
        let totals = self.total.as_ref().map_or(1, |total| total.view.matrix.elements());
        let scratch = moe.backend().ops.sort_scratch_bytes(assignments.ids.elements(), buckets);
        Ok(SortCall {
            assignments,
            weights: weights.transpose()?.map(|weights| weights.address),
            layout,
            buckets,
            rows,
            indices: words("indices", &self.indices, rows)?,
            positions: words("positions", &self.positions, assignments.ids.elements())?,
            offsets: words("offsets", &self.offsets, buckets + 1)?,
            counts: words("counts", &self.counts, buckets)?,
            row_experts: words("row_experts", &self.row_experts, rows)?,
            block_experts: words("block_experts", &self.block_experts, layout.blocks_in(rows))?,
            row_weights: output("row_weights", &self.row_weights, &[DType::F32], rows)?
                .map(|weights| weights.address),
            total: output("total", &self.total, DType::WORDS, totals.clamp(1, 2))?,
            scratch: stream.scratch(self.scratch.as_ref(), scratch)?,
            status: Status::address(self.status, stream)?,
        })
    }
}
