//! A whole layer with the bundled experts, from the gate to the combined output.

use benchmark_contender::{Request, Result, Work};
use moeity::{MlpWeights, Precision, Weight, WeightFormat};
use moeity_workloads::WholeLayer;

use crate::device::Device;
use crate::stages::spec;

pub fn open(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let (gate_up, down) =
        (weight(&mut device, request, "gate_up")?, weight(&mut device, request, "down")?);
    let (gate, pool) = (device.input(request, "gate")?, device.input(request, "input")?);
    let output = device.output(request, "output")?;
    let weights = MlpWeights::concatenated(gate_up, down).unstack(gate.rows())?;
    let precision = match request.text("precision")? {
        "f32" => Precision::F32,
        "bf16" => Precision::BF16,
        "int8" => Precision::Int8,
        other => return Err(format!("there is no precision called `{other}`").into()),
    };
    let (spec, experts) = (spec(request)?, (&weights[..], precision));
    let mut layer = WholeLayer::new(&device.stream, &spec, gate, experts, pool, output)?;
    device.repeat(move |stream, number| layer.pass(stream, number))
}

fn weight(device: &mut Device, request: &Request, name: &str) -> Result<Weight<'static>> {
    let codes = device.input(request, name)?;
    let scales = format!("{name}_scales");
    Ok(if request.has("gguf_type") {
        let format = WeightFormat::from_gguf_type(request.number("gguf_type")?.try_into()?);
        Weight::gguf(format.ok_or("moeity has no such GGUF type")?, codes)
    } else if request.has(&scales) {
        Weight::fp8(codes, device.input(request, &scales)?, [128, 128])
    } else {
        Weight::float(codes)
    })
}
