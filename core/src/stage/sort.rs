use super::{Moe, assignments, map_mismatch, slot_shape};
use crate::ops::{ReplicaTable, SortCall};
use crate::{DType, Error, Layout, Record, Replicas, Result, Spec, Status, Stream, View, ViewMut};

/// A layout, and the outputs wanted of it: any mix, each contiguous and i32 or u32.
///
/// An output may be longer than the layout needs, and the rest of it then stays as it is.
#[derive(Debug)]
#[must_use]
pub struct Sort<'a> {
    layout: Layout,
    expert_map: Option<View<'a>>,
    replicas: Option<(&'a Replicas, usize)>,
    record: Option<Record<'a>>,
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
            replicas: None,
            record: None,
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

    /// Sorts by this rank's slots in `layer`, in place of an expert map, where every rank sees every
    /// token. An expert's rows take its replicas in turn, and the first is the next one each call:
    /// so all ranks agree as long as they make the same calls.
    pub fn replicas(self, replicas: &'a Replicas, layer: usize) -> Self {
        Self { replicas: Some((replicas, layer)), ..self }
    }

    /// Adds the rows of this device's experts to a recorder, in the same launches.
    pub fn record(self, record: Record<'a>) -> Self {
        Self { record: Some(record), ..self }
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

    fn replica_table(&self, spec: &Spec, stream: &Stream) -> Result<Option<ReplicaTable>> {
        let Some((replicas, layer)) = self.replicas else {
            let lacks_map = spec.local_experts.is_some() && self.expert_map.is_none();
            return if lacks_map { Err(map_mismatch()) } else { Ok(None) };
        };
        let table = replicas.table(stream, layer, spec.computed_experts())?;
        let own = table.topology.slots_per_rank();
        let reason = match spec.local_experts {
            _ if self.expert_map.is_some() => "take the place of the expert map".into(),
            _ if self.layout.keeps_remote => {
                "do not go with a layout that keeps remote rows".into()
            }
            Some(local) if local == own => return Ok(Some(table)),
            _ => format!("have {own} slots a rank, which must be the spec's local_experts"),
        };
        Err(Error::invalid("replicas", reason))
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
        let replicas = self.replica_table(spec, stream)?;
        if let Some((record, table)) = self.record.zip(replicas) {
            record.check_rank(table.rank, table.topology.ranks())?;
        }
        let slots = replicas.map(|table| table.topology.slots());
        let (rows, buckets) = (layout.rows(spec, tokens)?, layout.experts(spec));
        if self.block_experts.is_some() && layout.block_size().is_none() {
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
        let keys = replicas.map_or(buckets, |table| table.experts);
        let scratch = moe.backend().ops.sort_scratch_bytes(assignments.ids.elements(), keys);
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
            replicas,
            stamp: None,
            record: self.record.map(|record| record.call(stream, spec, slots)).transpose()?,
            scratch: stream.scratch(self.scratch.as_ref(), scratch)?,
            status: Status::address(self.status, stream)?,
        })
    }
}
