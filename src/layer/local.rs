//! A pass on one device.

use moeity_core::limits::MAX_HIDDEN;
use moeity_core::sizes::at_most;
use moeity_core::{
    Buffer, Combine, DType, Error, Experts, Layout, Moe, Permute, Result, Shape, Sort, Stream,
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
        let TokenViews { mut ids, mut weights, logits, shared, shared_gate, dense } = views;
        let routing = pass.routing(stream, logits)?;
        // The shares are all-reduced, which would count an identity expert on every device.
        if moe.spec().local_experts.is_some() && moe.spec().identity_experts > 0 {
            return Err(Error::invalid("local_experts", "and identity experts need Moe::combine"));
        }
        let (layout, input) = (self.layout, pass.input);
        let shape = (input.dtype(), input.rows(), input.cols());
        let mut sorted = SortViews::split(&mut self.workspace, moe, layout, shape)?;
        let sort = pass.expert_map.into_iter().fold(sorted.sort(layout), Sort::expert_map);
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

        let gathers = experts.can_gather() && !layout.packed_indices;
        pass.spans.enter(stream, Stage::Dispatch)?;
        if !gathers {
            let permute = Permute::new(input, sorted.positions.as_view(), sorted.rows.reborrow());
            moe.permute(stream, permute.weights(weights))?;
        }
        pass.reached(Stage::Dispatch)?;
        let shared = pass.run_shared(stream, dense, shared, shared_gate)?;

        let all = (layout, layout.experts(moe.spec()));
        let batch = sorted.batch(moe.spec(), all, gathers.then_some(input))?;
        pass.spans.enter_experts(stream, batch.index().counts)?;
        experts.run(stream, batch)?;
        pass.reached(Stage::Experts)?;

        pass.spans.enter(stream, Stage::Combine)?;
        let combine = Combine::permuted(
            sorted.rows.into_view(),
            sorted.positions.into_view(),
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
