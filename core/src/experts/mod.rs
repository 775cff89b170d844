//! What runs between permute and combine: an engine's GEMM, or the bundled one.

pub(crate) mod format;
mod matrices;
mod mlp;
mod projection;
mod scales;
mod spec;
pub(crate) mod weight;

pub use format::WeightFormat;
pub use matrices::MlpWeights;
pub use mlp::GatedMlp;
pub use projection::Projection;
pub use spec::{Activation, MlpSpec, Precision};
pub use weight::Weight;

use self::scales::RowScales;
use crate::limits::{MAX_ROWS, at_most, positive};
use crate::ops::GatherCall;
use crate::{DType, Layout, Result, Stream, View, ViewMut};

/// The experts of one device. Closures of the same signature implement it.
pub trait Experts {
    /// Queues the work that turns each expert's input rows into its output rows.
    fn run(&mut self, stream: &Stream, batch: ExpertBatch<'_>) -> Result<()>;

    /// Whether [`Self::run`] can read each row's input from the unpermuted tokens, as
    /// [`ExpertBatch::gather`] describes. A layer may then skip copying its tokens into expert order.
    fn can_gather(&self) -> bool {
        false
    }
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

/// Where each row of a batch finds its input among tokens that were not permuted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gather<'a> {
    /// Each row's position in the flattened `[tokens, ids_per_token]` ids, so that its token is
    /// `indices[row] / ids_per_token`. The input of a row of padding is zeros.
    pub indices: View<'a>,
    /// The number of expert ids that each token has.
    pub ids_per_token: usize,
    /// Each row's f32 weight, for a spec with [`weight_on_input`](crate::Spec::weight_on_input()).
    /// It multiplies the token, and the product is rounded to the token's type.
    pub weights: Option<View<'a>>,
}

impl<'a> Gather<'a> {
    /// Gathers by the [`indices`](crate::Sort::indices) that a sort has written, in any layout but aiter's.
    pub fn new(indices: View<'a>, ids_per_token: usize) -> Self {
        Self { indices, ids_per_token, weights: None }
    }

    fn call(&self, stream: &Stream, rows: usize) -> Result<GatherCall> {
        positive("ids_per_token", self.ids_per_token)?;
        at_most("ids_per_token", self.ids_per_token, MAX_ROWS)?;
        let weights = self.weights.map(|it| stream.prefix("weights", it, &[DType::F32], rows));
        Ok(GatherCall {
            indices: stream.prefix("indices", self.indices, DType::WORDS, rows)?.address,
            ids_per_token: self.ids_per_token,
            weights: weights.transpose()?.map(|weights| weights.address),
        })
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
    scales: Option<RowScales<'a>>,
    gather: Option<Gather<'a>>,
    output: ViewMut<'a>,
    index: RowIndex<'a>,
}

impl<'a> ExpertBatch<'a> {
    /// A batch whose outputs go elsewhere.
    pub fn new(input: View<'a>, output: ViewMut<'a>, index: RowIndex<'a>) -> Self {
        Self { input: Some(input), scales: None, gather: None, output, index }
    }

    /// A batch whose outputs replace its inputs.
    pub fn in_place(rows: ViewMut<'a>, index: RowIndex<'a>) -> Self {
        Self { input: None, scales: None, gather: None, output: rows, index }
    }

    /// A batch whose input is the `tokens` themselves, for experts that [can gather](Experts::can_gather).
    pub fn gathered(
        tokens: View<'a>,
        gather: Gather<'a>,
        output: ViewMut<'a>,
        index: RowIndex<'a>,
    ) -> Self {
        Self { gather: Some(gather), ..Self::new(tokens, output, index) }
    }

    /// Which input row each output row is computed from. It is `None` if the input is in expert order
    /// already, so that output row i comes from input row i.
    pub fn gather(&self) -> Option<Gather<'a>> {
        self.gather
    }

    /// Adds the scales of quantised input rows. The bundled experts take them in a row-major
    /// [`ScaleLayout`](crate::ScaleLayout).
    pub fn with_scales(self, scales: View<'a>) -> Self {
        Self { scales: Some(RowScales { view: scales, is_column_major: false }), ..self }
    }

    /// Like [`Self::with_scales`], for transposed scales: `[scales of a row, at least the rows]`.
    pub fn with_scales_column_major(self, scales: View<'a>) -> Self {
        Self { scales: Some(RowScales { view: scales, is_column_major: true }), ..self }
    }

    /// The scales of the input rows, if they are quantised.
    pub fn scales(&self) -> Option<View<'a>> {
        self.scales.map(|scales| scales.view)
    }

    /// The input rows. Padding holds anything, NaN included.
    pub fn input(&self) -> View<'_> {
        self.input.unwrap_or(self.output.view)
    }

    /// Where each row's output goes.
    pub fn output(&mut self) -> ViewMut<'_> {
        self.output.reborrow()
    }

    /// [`Self::input`] and [`Self::output`], borrowed together. The input is `None` if the batch is in
    /// place: read it from the output's rows, and then overwrite them.
    pub fn input_and_output(&mut self) -> (Option<View<'_>>, ViewMut<'_>) {
        (self.input, self.output.reborrow())
    }

    /// Which rows are whose.
    pub fn index(&self) -> RowIndex<'a> {
        self.index
    }
}
