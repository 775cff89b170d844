//! A whole layer with the bundled experts, from the gate to the combined output.

use std::collections::BTreeSet;

use moeity::{
    Forward, GatedMlp, Layer, Layout, MlpSpec, MlpWeights, Precision, Projection, Result, Spec,
    Stream, View, ViewMut,
};

use crate::batch;

/// Each pass takes other tokens of a pool, so that its weights come from memory, not the cache.
pub struct WholeLayer<'a> {
    layer: Layer,
    gate: Projection<'a>,
    experts: GatedMlp<'a>,
    pool: View<'a>,
    output: ViewMut<'a>,
}

impl<'a> WholeLayer<'a> {
    /// A pass has as many tokens as `output` has rows.
    pub fn new(
        stream: &Stream,
        spec: &Spec,
        gate: View<'a>,
        (experts, precision): (&[MlpWeights<'a>], Precision),
        pool: View<'a>,
        output: ViewMut<'a>,
    ) -> Result<Self> {
        let shape = (pool.dtype(), output.as_view().rows(), pool.cols());
        let gate = Projection::new(stream.backend(), gate)?;
        let gate = if precision == Precision::F32 { gate } else { gate.on_matrix_cores()? };
        let layer = Layer::local(stream, spec, Layout::sorted(), shape)?;
        let experts = GatedMlp::with_spec(
            stream,
            experts,
            MlpSpec::new().precision(precision),
            layer.max_rows()?,
        )?;
        Ok(Self { layer, gate, experts, pool, output })
    }

    /// Queues the pass with this number.
    pub fn pass(&mut self, stream: &Stream, number: usize) -> Result<()> {
        let input = batch(self.pool, number, self.output.as_view().rows())?;
        let forward = Forward::new(input, &self.gate, self.output.reborrow());
        self.layer.forward(stream, forward, &mut self.experts)
    }

    /// Waits for the last pass, and counts the experts that it chose.
    pub fn experts_used(&mut self, stream: &Stream) -> Result<usize> {
        Ok(BTreeSet::from_iter(stream.read::<i32>(self.layer.routes()?.0)?).len())
    }
}
