//! A pass on one device.

use moeity_core::limits::MAX_HIDDEN;
use moeity_core::sizes::at_most;
use moeity_core::{
    Buffer, Combine, DType, Error, ExpertBatch, Experts, Layout, Moe, Permute, Result, RouteInput,
    RowIndex, Shape, Sort, Stream, ViewMut,
};

use super::{Forward, Stage};

#[derive(Debug)]
pub struct Local {
    pub layout: Layout,
    workspace: Buffer,
}

impl Local {
    pub fn new(stream: &Stream, moe: &Moe, layout: Layout, largest: Shape) -> Result<Self> {
        let (dtype, _, hidden) = largest;
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            return Err(Error::DType {
                argument: "largest",
                found: dtype,
                expected: "f32 or f16 or bf16".into(),
            });
        }
        at_most("the hidden size", hidden, MAX_HIDDEN)?;
        let bytes = Buffer::bytes_for(&shapes(moe, layout, largest)?);
        Ok(Self { layout, workspace: Buffer::new(stream, bytes)? })
    }

    pub fn forward(
        &mut self,
        stream: &Stream,
        moe: &Moe,
        pass: &mut Forward<'_, '_>,
        routing: &RouteInput<'_>,
        [mut ids, mut weights, shared, gate]: [ViewMut<'_>; 4],
        experts: &mut dyn Experts,
    ) -> Result<()> {
        // The shares are all-reduced, which would count an identity expert on every device.
        if moe.spec().local_experts.is_some() && moe.spec().identity_experts > 0 {
            return Err(Error::invalid("local_experts", "and identity experts need Moe::combine"));
        }
        let (layout, input) = (self.layout, pass.input);
        let [
            mut rows,
            mut positions,
            mut counts,
            mut offsets,
            mut indices,
            mut row_experts,
            mut blocks,
            mut row_weights,
            mut total,
            scratch,
        ] = self.workspace.split(shapes(
            moe,
            layout,
            (input.dtype(), input.rows(), input.cols()),
        )?)?;
        let has_blocks = layout.block_size().is_some();
        let sort = Sort::new(layout)
            .positions(positions.reborrow())
            .counts(counts.reborrow())
            .offsets(offsets.reborrow())
            .indices(indices.reborrow())
            .row_experts(row_experts.reborrow())
            .row_weights(row_weights.reborrow())
            .total(total.reborrow())
            .scratch(scratch);
        let sort =
            has_blocks.then(|| blocks.reborrow()).into_iter().fold(sort, Sort::block_experts);
        let sort = pass.expert_map.into_iter().fold(sort, Sort::expert_map);
        let sort =
            pass.replicas.into_iter().fold(sort, |sort, (all, layer)| sort.replicas(all, layer));
        let sort = pass.record.into_iter().fold(sort, Sort::record);
        let sort = pass.status.into_iter().fold(sort, Sort::status);
        moe.route_and_sort(stream, routing, ids.reborrow(), weights.reborrow(), sort)?;
        pass.reached(Stage::Route)?;

        let (ids, weights, positions) =
            (ids.into_view(), weights.into_view(), positions.into_view());
        pass.spans.enter(stream, Stage::Dispatch)?;
        moe.permute(stream, Permute::new(input, positions, rows.reborrow()).weights(weights))?;
        pass.reached(Stage::Dispatch)?;
        let shared = pass.run_shared(stream, shared, gate)?;

        let mut index = RowIndex::new(layout, counts.into_view(), offsets.into_view());
        index.indices = Some(indices.into_view());
        index.row_experts = Some(row_experts.into_view());
        index.block_experts = has_blocks.then(|| blocks.into_view());
        index.row_weights = Some(row_weights.into_view());
        index.total = Some(total.into_view());
        pass.spans.enter_experts(stream, index.counts)?;
        experts.run(stream, ExpertBatch::in_place(rows.reborrow(), index))?;
        pass.reached(Stage::Experts)?;

        pass.spans.enter(stream, Stage::Combine)?;
        let combine =
            Combine::permuted(rows.into_view(), positions, ids, weights, pass.output.reborrow());
        let combine = match pass.expert_map {
            Some(map) => combine.expert_map(map),
            None if pass.replicas.is_some() => combine.replicated(),
            None => combine.identity_input(input),
        };
        moe.combine(stream, shared.into_iter().fold(combine, Combine::shared))?;
        pass.reached(Stage::Combine)
    }
}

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
