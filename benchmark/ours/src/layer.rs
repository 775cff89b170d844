//! A whole layer with the bundled experts, from the gate to the combined output.

use benchmark_contender::{Request, Result, Work};
use moeity::{Forward, GatedMlp, Layer, Layout, MlpWeights, Projection};

use crate::device::{Device, batch};
use crate::stages::spec;

pub fn open(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let (gate_up, down) = (device.input(request, "gate_up")?, device.input(request, "down")?);
    let (gate, pool) = (device.input(request, "gate")?, device.input(request, "input")?);
    let mut output = device.output(request, "output")?;
    let (tokens, hidden, inner) = (output.as_view().rows(), pool.cols(), down.cols());
    let expert = |id| {
        let [gate, up] = [2 * id, 2 * id + 1].map(|index| batch(gate_up, index, inner));
        Ok(MlpWeights::new(gate?, up?, batch(down, id, hidden)?))
    };
    let weights = (0..gate.rows()).map(expert).collect::<Result<Vec<_>>>()?;

    let (stream, shape) = (&device.stream, (pool.dtype(), tokens, hidden));
    let gate = Projection::new(stream.backend(), gate)?;
    let mut layer = Layer::local(stream, &spec(request)?, Layout::sorted(), shape)?;
    let mut mlp = GatedMlp::new(stream, &weights, layer.max_rows()?)?;
    device.repeat(move |stream, pass| {
        let forward = Forward::new(batch(pool, pass, tokens)?, &gate, output.reborrow());
        layer.forward(stream, forward, &mut mlp)
    })
}
