//! A whole layer with the bundled experts, from the gate to the combined output.

use benchmark_contender::{Request, Result, Work};
use moeity::MlpWeights;
use moeity_workloads::{WholeLayer, batch};

use crate::device::Device;
use crate::stages::spec;

pub fn open(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let (gate_up, down) = (device.input(request, "gate_up")?, device.input(request, "down")?);
    let (gate, pool) = (device.input(request, "gate")?, device.input(request, "input")?);
    let output = device.output(request, "output")?;
    let (hidden, inner) = (pool.cols(), down.cols());
    let expert = |id| {
        let [gate, up] = [2 * id, 2 * id + 1].map(|index| batch(gate_up, index, inner));
        Ok(MlpWeights::new(gate?, up?, batch(down, id, hidden)?))
    };
    let weights = (0..gate.rows()).map(expert).collect::<Result<Vec<_>>>()?;

    let mut layer = WholeLayer::new(&device.stream, &spec(request)?, gate, &weights, pool, output)?;
    device.repeat(move |stream, number| layer.pass(stream, number))
}
