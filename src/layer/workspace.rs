//! How a pass divides the layer's buffers.

use moeity_core::{
    Buffer, DType, ExpertBatch, Gather, Layout, Moe, Result, RowIndex, Shape, Sort, Spec, View,
    ViewMut,
};

/// What every layer keeps for each token.
pub struct TokenViews<'a> {
    pub ids: ViewMut<'a>,
    pub weights: ViewMut<'a>,
    pub logits: ViewMut<'a>,
    /// The shared expert's output.
    pub shared: ViewMut<'a>,
    pub shared_gate: ViewMut<'a>,
    /// The index of the tokens as the rows of one expert.
    pub dense: RowIndex<'a>,
}

impl<'a> TokenViews<'a> {
    pub fn bytes(spec: &Spec, input: Shape) -> usize {
        Buffer::bytes_for(&Self::shapes(spec, input))
    }

    pub fn split(
        buffer: &'a mut Buffer,
        dense: &'a Buffer,
        spec: &Spec,
        input: Shape,
    ) -> Result<Self> {
        let [ids, weights, logits, shared, shared_gate] =
            buffer.split(Self::shapes(spec, input))?;
        let words = dense.view(DType::I32, input.1 + 1, 3)?.slice_rows(input.1..input.1 + 1)?;
        let mut dense =
            RowIndex::new(Layout::sorted(), words.slice_cols(1..2)?, words.slice_cols(0..2)?);
        dense.total = Some(words.slice_cols(1..3)?);
        Ok(Self { ids, weights, logits, shared, shared_gate, dense })
    }

    fn shapes(spec: &Spec, (dtype, tokens, hidden): Shape) -> [Shape; 5] {
        let [ids, weights] = [DType::I32, DType::F32].map(|it| (it, tokens, spec.ids_per_token()));
        let logits = (DType::F32, tokens, spec.logits());
        let (shared, shared_gate) = ((dtype, tokens, hidden), (DType::F32, tokens, 1));
        [ids, weights, logits, shared, shared_gate]
    }
}

/// The permuted rows of a pass on one device, and the outputs of its [`Sort`](moeity_core::Sort).
pub struct SortViews<'a> {
    pub rows: ViewMut<'a>,
    pub positions: ViewMut<'a>,
    pub counts: ViewMut<'a>,
    pub offsets: ViewMut<'a>,
    pub indices: ViewMut<'a>,
    pub row_experts: ViewMut<'a>,
    pub block_experts: ViewMut<'a>,
    pub row_weights: ViewMut<'a>,
    pub total: ViewMut<'a>,
    pub scratch: ViewMut<'a>,
}

impl<'a> SortViews<'a> {
    pub fn bytes(moe: &Moe, layout: Layout, input: Shape) -> Result<usize> {
        Ok(Buffer::bytes_for(&Self::shapes(moe, layout, input)?))
    }

    pub fn split(buffer: &'a mut Buffer, moe: &Moe, layout: Layout, input: Shape) -> Result<Self> {
        let [
            rows,
            positions,
            counts,
            offsets,
            indices,
            row_experts,
            block_experts,
            row_weights,
            total,
            scratch,
        ] = buffer.split(Self::shapes(moe, layout, input)?)?;
        Ok(Self {
            rows,
            positions,
            counts,
            offsets,
            indices,
            row_experts,
            block_experts,
            row_weights,
            total,
            scratch,
        })
    }

    /// The sort that writes all of these.
    pub fn sort(&mut self, layout: Layout) -> Sort<'_> {
        let sort = Sort::new(layout)
            .positions(self.positions.reborrow())
            .counts(self.counts.reborrow())
            .offsets(self.offsets.reborrow())
            .indices(self.indices.reborrow())
            .row_experts(self.row_experts.reborrow())
            .row_weights(self.row_weights.reborrow())
            .total(self.total.reborrow())
            .scratch(self.scratch.reborrow());
        match layout.block_size() {
            Some(_) => sort.block_experts(self.block_experts.reborrow()),
            None => sort,
        }
    }

    /// The sorted rows of the first `experts` experts. They are to be gathered from `tokens`, or else
    /// have been permuted.
    pub fn batch<'b>(
        &'b mut self,
        spec: &Spec,
        (layout, experts): (Layout, usize),
        tokens: Option<View<'b>>,
    ) -> Result<ExpertBatch<'b>> {
        let (counts, offsets) = (self.counts.as_view(), self.offsets.as_view());
        let mut index = RowIndex::new(
            layout,
            counts.slice_cols(0..experts)?,
            offsets.slice_cols(0..experts + 1)?,
        );
        let mut gather = Gather::new(self.indices.as_view(), spec.ids_per_token());
        index.indices = Some(gather.indices);
        index.row_experts = Some(self.row_experts.as_view());
        index.block_experts = layout.block_size().map(|_| self.block_experts.as_view());
        index.row_weights = Some(self.row_weights.as_view());
        index.total = Some(self.total.as_view());
        gather.weights = index.row_weights.filter(|_| spec.weight_on_input);
        Ok(match tokens {
            Some(tokens) => ExpertBatch::gathered(tokens, gather, self.rows.reborrow(), index),
            None => ExpertBatch::in_place(self.rows.reborrow(), index),
        })
    }

    /// In the order of the fields.
    fn shapes(moe: &Moe, layout: Layout, (dtype, tokens, hidden): Shape) -> Result<[Shape; 10]> {
        let (spec, words) = (moe.spec(), |len| (DType::I32, 1, len));
        let (rows, experts) = (layout.rows(spec, tokens)?, layout.experts(spec));
        Ok([
            (dtype, rows, hidden),
            (DType::I32, tokens, spec.ids_per_token()),
            words(experts),
            words(experts + 1),
            words(rows),
            words(rows),
            words(layout.blocks(spec, tokens)?),
            (DType::F32, 1, rows),
            words(2),
            (DType::U8, 1, moe.sort_scratch_bytes(tokens)),
        ])
    }
}
