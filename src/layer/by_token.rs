//! What a rank does with tokens that arrive whole: it sorts them by expert, and sums their outputs.

use moeity_core::{
    Buffer, Combine, Error, ExchangeSpec, Experts, Layout, Moe, Permute, Result, Stream, TokenBatch,
};

use super::spans::Spans;
use super::workspace::SortViews;

#[derive(Debug)]
pub struct ByToken {
    /// For the model's ids of a token. This rank's experts are its first.
    moe: Moe,
    experts: usize,
    weights_applied: bool,
    pub max_rows: usize,
    workspace: Buffer,
}

impl ByToken {
    pub fn new(stream: &Stream, exchange: &ExchangeSpec, rank: usize) -> Result<Self> {
        if !exchange.has_plain_payload() {
            let reason = "has quantised rows by token, which a layer takes only by expert";
            return Err(Error::invalid("exchange", reason));
        }
        let (mut spec, experts) = (*exchange.model(), exchange.experts_of(rank).len());
        spec.router = None;
        // With replicas a rank may have more slots than the model has experts.
        spec.experts += experts.saturating_sub(spec.computed_experts());
        let moe = Moe::plan(stream.backend(), &spec)?;
        let ((dtype, _, hidden), tokens) = (exchange.largest_batch(), exchange.size()?.batch_rows);
        let bytes = SortViews::bytes(&moe, Layout::sorted(), (dtype, tokens, hidden))?;
        Ok(Self {
            moe,
            experts,
            weights_applied: exchange.has_weights_applied(),
            max_rows: Layout::sorted().rows(&spec, tokens)?,
            workspace: Buffer::new(stream, bytes)?,
        })
    }

    pub fn run(
        &mut self,
        stream: &Stream,
        mut arrived: TokenBatch<'_>,
        spans: &mut Spans<'_>,
        experts: &mut dyn Experts,
    ) -> Result<()> {
        // A GPU's count would cost a wait, so there the unused rows take part, with no ids.
        let live = match stream.backend().info().is_host {
            true => 0..arrived.count().host_row::<i32>(0)?[0] as usize,
            false => 0..arrived.ids().rows(),
        };
        let [ids, weights] =
            [arrived.ids(), arrived.weights()].map(|it| it.slice_rows(live.clone()));
        let (ids, weights, input) = (ids?, weights?, arrived.input().slice_rows(live.clone())?);
        let (moe, layout, shape) =
            (&self.moe, Layout::sorted(), (input.dtype(), input.rows(), input.cols()));
        let mut sorted = SortViews::split(&mut self.workspace, moe, layout, shape)?;
        moe.sort(stream, ids, Some(weights), sorted.sort(layout))?;
        let gathers = experts.can_gather();
        if !gathers {
            let permute = Permute::new(input, sorted.positions.as_view(), sorted.rows.reborrow());
            moe.permute(stream, permute.weights(weights))?;
        }
        let batch = sorted.batch(moe.spec(), (layout, self.experts), gathers.then_some(input))?;
        spans.enter_experts(stream, batch.index().counts)?;
        experts.run(stream, batch)?;

        let (rows, positions) = (sorted.rows.into_view(), sorted.positions.into_view());
        let sum =
            Combine::permuted(rows, positions, ids, weights, arrived.output().slice_rows(live)?);
        moe.combine(stream, if self.weights_applied { sum.weights_applied() } else { sum })
    }
}
