//! A small seeded model, in host memory.

#![allow(dead_code, reason = "each test binary uses a part")]

use moeity::{
    Endpoint, ExchangeSpec, Forward, GatedMlp, Layer, MlpWeights, Projection, Recorder, Replicas,
    Result, Router, Spec, Stream, View, ViewMut,
};

pub const EXPERTS: usize = 8;
pub const HIDDEN: usize = 256;
pub const TOKENS: usize = 96;
const INNER: usize = 64;

pub fn spec() -> Spec {
    Spec::new(EXPERTS, 3).router(Router::sigmoid().renormalize())
}

pub struct Model(Vec<f32>);

/// One device's share of it.
pub struct Block<'w> {
    pub input: View<'w>,
    pub gate: Projection<'w>,
    pub experts: GatedMlp<'w>,
    pub shared: GatedMlp<'w>,
    pub recorder: Option<Recorder>,
    pub replicas: Option<Replicas>,
}

impl Model {
    pub fn new() -> Self {
        let mut rng = fastrand::Rng::with_seed(5);
        Self((0..3 * (EXPERTS + 2) * INNER * HIDDEN).map(|_| (rng.f32() - 0.5) / 2.0).collect())
    }

    pub fn block(
        &self,
        stream: &Stream,
        experts: impl Iterator<Item = usize>,
        max_rows: usize,
    ) -> Block<'_> {
        let matrix = |index: usize, rows, cols| {
            View::new(&self.0[index * INNER * HIDDEN..][..rows * cols], rows, cols).unwrap()
        };
        let expert = |id| {
            MlpWeights::new(
                matrix(3 * id, INNER, HIDDEN),
                matrix(3 * id + 1, INNER, HIDDEN),
                matrix(3 * id + 2, HIDDEN, INNER),
            )
        };
        Block {
            input: matrix(3 * EXPERTS + 3, TOKENS, HIDDEN),
            gate: Projection::new(stream.backend(), matrix(3 * EXPERTS + 5, EXPERTS, HIDDEN))
                .unwrap(),
            experts: GatedMlp::new(stream, &Vec::from_iter(experts.map(expert)), max_rows).unwrap(),
            shared: GatedMlp::new(stream, &[expert(EXPERTS)], TOKENS).unwrap(),
            recorder: None,
            replicas: None,
        }
    }
}

impl Block<'_> {
    /// Runs as many tokens as `output` has room for.
    pub fn pass(&mut self, stream: &Stream, layer: &mut Layer, output: &mut [f32]) -> Result<()> {
        let tokens = output.len() / HIDDEN;
        let forward = Forward::new(
            self.input.slice_rows(0..tokens)?,
            &self.gate,
            ViewMut::new(output, tokens, HIDDEN)?,
        );
        let forward =
            self.recorder.iter().fold(forward, |it, recorder| it.record(recorder.layer(0)));
        let forward = self.replicas.iter().fold(forward, |it, all| it.replicas(all, 0));
        layer.forward(stream, forward.shared(&mut self.shared), &mut self.experts)
    }
}

/// A layer for each stream, as threads of this process.
pub fn parallel(streams: &[Stream], spec: &ExchangeSpec) -> Vec<Layer> {
    let endpoints: Vec<_> = streams
        .iter()
        .enumerate()
        .map(|(rank, stream)| Endpoint::new(stream, spec, rank).unwrap())
        .collect();
    let addresses: Vec<_> = endpoints.iter().map(|endpoint| endpoint.address().to_vec()).collect();
    let layer = |(endpoint, stream): (Endpoint, _)| {
        Layer::parallel(stream, endpoint.connect(&addresses).unwrap()).unwrap()
    };
    endpoints.into_iter().zip(streams).map(layer).collect()
}
