//! The rows of one round, as the experts see them.

use super::Step;
use crate::ops::{Address, Matrix, Received};
use crate::{DType, Error, ExpertBatch, Result, RowIndex, View, ViewMut};

/// Rows that have arrived. Turn them into outputs, and [`Self::send_back`].
#[derive(Debug)]
#[must_use = "the other ranks wait for these rows"]
pub struct Round<'s, 'a> {
    step: &'s mut Step<'a>,
}

impl<'s, 'a> Round<'s, 'a> {
    pub(super) fn new(step: &'s mut Step<'a>) -> Self {
        Self { step }
    }

    /// The rows by expert: within each by source rank, token and the token's order of ids.
    ///
    /// In `indices` each row stands for a token of its own, with one id.
    pub fn batch(&mut self) -> Result<ExpertBatch<'_>> {
        let (place, setup) = (self.step.stream.place(), self.step.exchange().memory.setup);
        if setup.form.by_token {
            return Err(Error::invalid("exchange", "receives by token; use Round::tokens"));
        }
        let Received { layout, input, output, .. } = setup.received;
        let (received, experts) = (&setup.received, setup.buckets.owners.of(setup.rank).len());
        let view = |matrix| View::at(matrix, place);
        let words = |address, len| view(Matrix::dense(address, DType::I32, 1, len));
        let index = RowIndex {
            indices: received.indices.map(|indices| words(indices, input.rows)),
            row_experts: Some(words(received.experts, input.rows)),
            block_experts: received
                .block_experts
                .map(|ids| words(ids, layout.blocks_in(input.rows))),
            row_weights: Some(view(Matrix::dense(received.weights, DType::F32, 1, input.rows))),
            total: Some(words(received.total, 2)),
            ..RowIndex::new(
                layout,
                words(received.counts, experts),
                words(received.offsets, experts + 1),
            )
        };
        let outputs = ViewMut::exclusive(view(output));
        let batch = match input == output {
            true => ExpertBatch::in_place(outputs, index),
            false => ExpertBatch::new(view(input), outputs, index),
        };
        Ok(match received.scales.map(view) {
            Some(scales) if received.column_major => batch.with_scales_column_major(scales),
            Some(scales) => batch.with_scales(scales),
            None => batch,
        })
    }

    /// The rows of an exchange [`by_token`](crate::ExchangeSpec::by_token), by source rank and token.
    pub fn tokens(&mut self) -> Result<TokenBatch<'_>> {
        let (place, setup) = (self.step.stream.place(), self.step.exchange().memory.setup);
        if !setup.form.by_token {
            return Err(Error::invalid("exchange", "receives by expert; use Round::batch"));
        }
        let (received, view) = (&setup.received, |matrix| View::at(matrix, place));
        let slots =
            |at: Address, dtype| view(Matrix::dense(at, dtype, received.input.rows, setup.slots));
        Ok(TokenBatch {
            input: view(received.input),
            output: ViewMut::exclusive(view(received.output)),
            scales: received.scales.map(view),
            ids: slots(received.experts, DType::I32),
            weights: slots(received.weights, DType::F32),
            count: view(Matrix::dense(received.counts, DType::I32, 1, 1)),
        })
    }

    /// Sends the outputs to their tokens' ranks, without waiting for any.
    pub fn send_back(self) -> Result<()> {
        self.step.send_back()
    }
}

/// Tokens that have an expert on this rank. The output may be the input's own memory.
#[derive(Debug)]
pub struct TokenBatch<'a> {
    input: View<'a>,
    output: ViewMut<'a>,
    scales: Option<View<'a>>,
    ids: View<'a>,
    weights: View<'a>,
    count: View<'a>,
}

impl<'a> TokenBatch<'a> {
    /// `[capacity, columns]`. Rows from [`Self::count`] on hold anything.
    pub fn input(&self) -> View<'_> {
        self.input
    }

    /// The input's scales, if it has any.
    pub fn scales(&self) -> Option<View<'a>> {
        self.scales
    }

    /// i32 `[capacity, ids_per_token]`: local expert ids, and −1 for other ranks' experts and unused rows.
    pub fn ids(&self) -> View<'a> {
        self.ids
    }

    /// f32 `[capacity, ids_per_token]`, 0 where the id is −1.
    pub fn weights(&self) -> View<'a> {
        self.weights
    }

    /// The number of tokens: one i32 in the backend's memory.
    pub fn count(&self) -> View<'a> {
        self.count
    }

    /// `[capacity, hidden]`: where each token's weighted sum over this rank's experts goes.
    pub fn output(&mut self) -> ViewMut<'_> {
        self.output.reborrow()
    }

    /// [`Self::input`] and [`Self::output`], borrowed together. The input is `None` if the batch is in
    /// place: read it from the output's rows, and then overwrite them.
    pub fn input_and_output(&mut self) -> (Option<View<'_>>, ViewMut<'_>) {
        let is_apart = self.input.matrix != self.output.view.matrix;
        (is_apart.then_some(self.input), self.output.reborrow())
    }
}
