//! What runs between permute and combine: an engine's GEMM, or the bundled one.

mod mlp;
mod projection;

pub use mlp::{GatedMlp, MlpWeights};
pub use projection::Projection;

use crate::{Layout, Result, Stream, View, ViewMut};

/// The experts of one device. Closures of the same signature implement it.
pub trait Experts {
    /// Queues the work that turns each expert's input rows into its output rows.
    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> Result<()>;
}

impl<F: FnMut(&Stream, ExpertBatch<'_>) -> Result<()>> Experts for F {
    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> Result<()> {
        self(stream, batch)
    }
}

/// Which rows of a batch are whose: the outputs of [`Sort`](crate::Sort) of the same names.
///
/// A layer and an exchange give all of them, but for the block ids of a masked layout.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowIndex<'a> {
    /// How the rows are arranged.
    pub layout: Layout,
    /// Each local expert's number of rows.
    pub counts: View<'a>,
    /// Each local expert's first row, then the padded total.
    pub offsets: View<'a>,
    /// Each row's assignment, or padding.
    pub indices: Option<View<'a>>,
    /// Each row's local expert, or −1.
    pub row_experts: Option<View<'a>>,
    /// Each block's local expert, or −1.
    pub block_experts: Option<View<'a>>,
    /// Each row's routing weight, or 0.
    pub row_weights: Option<View<'a>>,
    /// The padded total, then the number of tokens.
    pub total: Option<View<'a>>,
}

impl<'a> RowIndex<'a> {
    /// An index with only what the bundled experts need.
    pub fn new(layout: Layout, counts: View<'a>, offsets: View<'a>) -> Self {
        Self {
            layout,
            counts,
            offsets,
            indices: None,
            row_experts: None,
            block_experts: None,
            row_weights: None,
            total: None,
        }
    }
}

/// Rows grouped by expert, and the place for their outputs.
///
/// The output may be the input's own memory, which halves a layer's largest buffer. A gated MLP
/// has read its input before its second GEMM writes, so it loses nothing by that.
#[derive(Debug)]
pub struct ExpertBatch<'a> {
    /// `None` if the input is in `output`.
    input: Option<View<'a>>,
    scales: Option<View<'a>>,
    output: ViewMut<'a>,
    index: RowIndex<'a>,
}

impl<'a> ExpertBatch<'a> {
    /// A batch whose outputs go elsewhere.
    pub fn new(input: View<'a>, output: ViewMut<'a>, index: RowIndex<'a>) -> Self {
        Self { input: Some(input), scales: None, output, index }
    }

    /// A batch whose outputs replace its inputs.
    pub fn in_place(rows: ViewMut<'a>, index: RowIndex<'a>) -> Self {
        Self { input: None, scales: None, output: rows, index }
    }

    /// Adds the scales of quantised input rows.
    pub fn with_scales(self, scales: View<'a>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// The scales of the input rows, if they are quantised.
    pub fn scales(&self) -> Option<View<'a>> {
        self.scales
    }

    /// The input rows. Padding holds anything, NaN included.
    pub fn input(&self) -> View<'_> {
        self.input.unwrap_or(self.output.view)
    }

    /// Where each row's output goes.
    pub fn output(&mut self) -> ViewMut<'_> {
        self.output.reborrow()
    }

    /// Which rows are whose.
    pub fn index(&self) -> RowIndex<'a> {
        self.index
    }
}
