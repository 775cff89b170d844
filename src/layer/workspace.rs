//! How a pass divides the layer's buffers.

use moeity_core::{Buffer, DType, Layout, Moe, Result, Shape, Spec, ViewMut};

/// What every layer keeps for each token.
pub struct TokenViews<'a> {
    pub ids: ViewMut<'a>,
    pub weights: ViewMut<'a>,
    pub logits: ViewMut<'a>,
    /// The shared expert's output.
    pub shared: ViewMut<'a>,
    pub shared_gate: ViewMut<'a>,
}

impl<'a> TokenViews<'a> {
    pub fn bytes(spec: &Spec, input: Shape) -> usize {
        Buffer::bytes_for(&Self::shapes(spec, input))
    }

    pub fn split(buffer: &'a mut Buffer, spec: &Spec, input: Shape) -> Result<Self> {
        let [ids, weights, logits, shared, shared_gate] =
            buffer.split(Self::shapes(spec, input))?;
        Ok(Self { ids, weights, logits, shared, shared_gate })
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
