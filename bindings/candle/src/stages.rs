//! Routing, sorting, permuting and combining, for an engine with a GEMM of its own.

use candle_core::{DType, Device, Result, Tensor};
use moeity::{Combine, Layout, Permute, RouteInput, Sort, Spec};

use crate::OrCandle;
use crate::context::{Context, Input, Output, with_last};

/// The stages of one model's MoE layers on one device. Each call returns fresh tensors.
///
/// An id that is out of range is skipped, as `u32::MAX` is.
#[derive(Clone, Debug)]
pub struct Moe {
    moe: moeity::Moe,
    context: Context,
}

/// Which rows are whose: [`moeity::Sort`]'s outputs of the same names, as u32 with `u32::MAX` for none.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sorted {
    /// Each id's row.
    pub positions: Tensor,
    /// Each row's assignment, or padding.
    pub indices: Tensor,
    /// Each row's expert.
    pub row_experts: Tensor,
    /// Each expert's number of rows.
    pub counts: Tensor,
    /// Each expert's first row, then the padded total.
    pub offsets: Tensor,
}

impl Moe {
    /// Checks `spec`, and loads its kernels.
    pub fn new(spec: &Spec, device: &Device) -> Result<Self> {
        let context = Context::new(device)?;
        Ok(Self { moe: moeity::Moe::plan(context.stream.backend(), spec).or_candle()?, context })
    }

    /// Returns each token's expert ids (u32) and weights (f32). `bias` counts only for the choice.
    pub fn route(&self, logits: &Tensor, bias: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (context, shape) = (&self.context, with_last(logits, self.moe.spec().ids_per_token()));
        let (logits, bias) = (
            context.input("logits", logits)?,
            bias.map(|it| context.input("bias", it)).transpose()?,
        );
        let input =
            bias.iter().map(Input::view).fold(RouteInput::new(logits.view()), RouteInput::bias);
        let (mut ids, mut weights) =
            (context.output(DType::U32, &*shape)?, context.output(DType::F32, shape)?);
        self.moe.route(&context.stream, &input, ids.view()?, weights.view()?).or_candle()?;
        Ok((ids.into_tensor(), weights.into_tensor()))
    }

    /// Counts and sorts `ids`, from any router, by expert.
    pub fn sort(&self, ids: &Tensor, layout: Layout) -> Result<Sorted> {
        let (context, spec) = (&self.context, self.moe.spec());
        let words = |len: usize| context.output(DType::U32, len);
        let (mut positions, ids) =
            (context.output(DType::U32, ids.shape())?, context.input("ids", ids)?);
        let (tokens, experts) = (ids.view().rows(), layout.experts(spec));
        let rows = layout.rows(spec, tokens).or_candle()?;
        let [mut indices, mut row_experts, mut counts, mut offsets] =
            [words(rows)?, words(rows)?, words(experts)?, words(experts + 1)?];
        let mut scratch = context.output(DType::U8, self.moe.sort_scratch_bytes(tokens).max(1))?;
        let sort = Sort::new(layout)
            .positions(positions.view()?)
            .indices(indices.view()?)
            .row_experts(row_experts.view()?)
            .counts(counts.view()?)
            .offsets(offsets.view()?)
            .scratch(scratch.view()?);
        self.moe.sort(&context.stream, ids.view(), None, sort).or_candle()?;
        let [positions, indices, row_experts, counts, offsets, _] =
            [positions, indices, row_experts, counts, offsets, scratch].map(Output::into_tensor);
        Ok(Sorted { positions, indices, row_experts, counts, offsets })
    }

    /// Copies each token of `hidden` to its rows, times its weight if the spec has that on the input.
    pub fn permute(&self, hidden: &Tensor, weights: &Tensor, sorted: &Sorted) -> Result<Tensor> {
        let context = &self.context;
        let [input, weights, positions] = [
            context.input("hidden", hidden)?,
            context.input("weights", weights)?,
            context.input("positions", &sorted.positions)?,
        ];
        let mut rows =
            context.output(hidden.dtype(), (sorted.indices.elem_count(), input.view().cols()))?;
        let permute =
            Permute::new(input.view(), positions.view(), rows.view()?).weights(weights.view());
        self.moe.permute(&context.stream, permute).or_candle()?;
        Ok(rows.into_tensor())
    }

    /// Sums each token's `rows` by their weights. Without `sorted`, rows are in the order of `ids`.
    pub fn combine(
        &self,
        rows: &Tensor,
        ids: &Tensor,
        weights: &Tensor,
        sorted: Option<&Sorted>,
    ) -> Result<Tensor> {
        let context = &self.context;
        let [input, slots, weights] = [
            context.input("rows", rows)?,
            context.input("ids", ids)?,
            context.input("weights", weights)?,
        ];
        let positions = sorted.map(|it| context.input("positions", &it.positions)).transpose()?;
        let mut output = context.output(rows.dtype(), with_last(ids, input.view().cols()))?;
        let combine = match &positions {
            Some(at) => Combine::permuted(
                input.view(),
                at.view(),
                slots.view(),
                weights.view(),
                output.view()?,
            ),
            None => {
                Combine::by_assignment(input.view(), slots.view(), weights.view(), output.view()?)
            }
        };
        self.moe.combine(&context.stream, combine).or_candle()?;
        Ok(output.into_tensor())
    }
}
