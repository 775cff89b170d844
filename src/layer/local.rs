//! A pass on one device.

use moeity_core::limits::MAX_HIDDEN;
use moeity_core::sizes::at_most;
use moeity_core::{
    Buffer, Combine, DType, Error, ExpertBatch, Experts, Gather, Layout, Moe, Permute, Result,
    RowIndex, Shape, Sort, Stream,
};

use super::forward::{Forward, Routing, Stage};
use super::workspace::{SortViews, TokenViews};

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
        let bytes = SortViews::bytes(moe, layout, largest)?;
        Ok(Self { layout, workspace: Buffer::new(stream, bytes)? })
    }

    pub fn forward(
        &mut self,
        stream: &Stream,
        moe: &Moe,
        pass: &mut Forward<'_, '_>,
        views: TokenViews<'_>,
        experts: &mut dyn Experts,
    ) -> Result<()> {
        let TokenViews { mut ids, mut weights, logits, shared, shared_gate } = views;
        let routing = pass.routing(stream, logits)?;
        // The shares are all-reduced, which would count an identity expert on every device.
        if moe.spec().local_experts.is_some() && moe.spec().identity_experts > 0 {
            return Err(Error::invalid("local_experts", "and identity experts need Moe::combine"));
        }
        let (layout, input) = (self.layout, pass.input);
        let shape = (input.dtype(), input.rows(), input.cols());
        let mut sorted = SortViews::split(&mut self.workspace, moe, layout, shape)?;
        let has_blocks = layout.block_size().is_some();
        let sort = Sort::new(layout)
            .positions(sorted.positions.reborrow())
            .counts(sorted.counts.reborrow())
            .offsets(sorted.offsets.reborrow())
            .indices(sorted.indices.reborrow())
            .row_experts(sorted.row_experts.reborrow())
            .row_weights(sorted.row_weights.reborrow())
            .total(sorted.total.reborrow())
            .scratch(sorted.scratch);
        let sort = has_blocks
            .then(|| sorted.block_experts.reborrow())
            .into_iter()
            .fold(sort, Sort::block_experts);
        let sort = pass.expert_map.into_iter().fold(sort, Sort::expert_map);
        let sort =
            pass.replicas.into_iter().fold(sort, |sort, (all, layer)| sort.replicas(all, layer));
        let sort = pass.record.into_iter().fold(sort, Sort::record);
        let sort = pass.status.into_iter().fold(sort, Sort::status);
        let (ids, weights) = match routing {
            Routing::Given(ids, weights) => {
                moe.sort(stream, ids, Some(weights), sort)?;
                (ids, weights)
            }
            Routing::Ours(routing) => {
                moe.route_and_sort(stream, &routing, ids.reborrow(), weights.reborrow(), sort)?;
                (ids.into_view(), weights.into_view())
            }
        };
        pass.reached(Stage::Route)?;

        let positions = sorted.positions.into_view();
        let gathers = experts.can_gather() && !layout.packed_indices;
        pass.spans.enter(stream, Stage::Dispatch)?;
        if !gathers {
            let permute = Permute::new(input, positions, sorted.rows.reborrow());
            moe.permute(stream, permute.weights(weights))?;
        }
        pass.reached(Stage::Dispatch)?;
        let shared = pass.run_shared(stream, shared, shared_gate)?;

        let mut index =
            RowIndex::new(layout, sorted.counts.into_view(), sorted.offsets.into_view());
        let mut gather = Gather::new(sorted.indices.into_view(), moe.spec().ids_per_token());
        index.indices = Some(gather.indices);
        index.row_experts = Some(sorted.row_experts.into_view());
        index.block_experts = has_blocks.then(|| sorted.block_experts.into_view());
        index.row_weights = Some(sorted.row_weights.into_view());
        index.total = Some(sorted.total.into_view());
        pass.spans.enter_experts(stream, index.counts)?;
        gather.weights = index.row_weights.filter(|_| moe.spec().weight_on_input);
        let batch = match gathers {
            true => ExpertBatch::gathered(input, gather, sorted.rows.reborrow(), index),
            false => ExpertBatch::in_place(sorted.rows.reborrow(), index),
        };
        experts.run(stream, batch)?;
        pass.reached(Stage::Experts)?;

        pass.spans.enter(stream, Stage::Combine)?;
        let combine = Combine::permuted(
            sorted.rows.into_view(),
            positions,
            ids,
            weights,
            pass.output.reborrow(),
        );
        let combine = match pass.expert_map {
            Some(map) => combine.expert_map(map),
            None if pass.replicas.is_some() => combine.replicated(),
            None => combine.identity_input(input),
        };
        moe.combine(stream, shared.into_iter().fold(combine, Combine::shared))?;
        pass.reached(Stage::Combine)
    }
}
