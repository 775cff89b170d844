//! The stages, each alone.

use benchmark_contender::{Request, Result, Work};
use moeity::{Combine, Moe, Permute, Spec, ViewMut};
use moeity_workloads::{Routing, SortOutputs, batch, models};

use crate::device::Device;

/// The request's model. Only Qwen3 comes in other sizes.
pub fn spec(request: &Request) -> Result<Spec> {
    match request.text("model")? {
        "DeepSeek-V3" => Ok(models::deepseek_v3()),
        "Qwen3" => Ok(models::like_qwen3(request.number("experts")?, request.number("top_k")?)),
        model => Err(format!("there is no model called `{model}`").into()),
    }
}

/// What a sort writes, and its scratch.
fn sort_outputs(
    device: &mut Device,
    request: &Request,
    scratch_bytes: usize,
) -> Result<(SortOutputs<'static>, ViewMut<'static>)> {
    let (counts, indices) = (device.output(request, "counts")?, device.output(request, "indices")?);
    Ok((SortOutputs::CountsAndIndices(counts, indices), device.scratch(scratch_bytes)?))
}

/// Routes, and sorts too if there are `counts` to write.
pub fn route(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let moe = Moe::plan(device.stream.backend(), &spec(request)?)?;
    let (tokens, logits) = (request.tensor("ids")?.rows, device.input(request, "logits")?);
    let bias = request.has("bias").then(|| device.input(request, "bias")).transpose()?;
    let (ids, weights) = (device.output(request, "ids")?, device.output(request, "weights")?);
    let sort = || sort_outputs(&mut device, request, moe.sort_scratch_bytes(tokens));
    let sort = request.has("counts").then(sort).transpose()?;
    let mut routing = Routing { moe, bias, ids, weights, sort };
    device.repeat(move |stream, pass| routing.pass(stream, batch(logits, pass, tokens)?))
}

pub fn sort(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let moe = Moe::plan(device.stream.backend(), &spec(request)?)?;
    let ids = device.input(request, "ids")?;
    let (mut outputs, mut scratch) =
        sort_outputs(&mut device, request, moe.sort_scratch_bytes(ids.rows()))?;
    device.repeat(move |stream, _| moe.sort(stream, ids, None, outputs.sort(&mut scratch)))
}

/// Permutes into `rows` if there is an `input`, and unpermutes them if there is an `output`.
pub fn move_rows(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let moe = Moe::plan(device.stream.backend(), &spec(request)?)?;
    let (ids, weights) = (device.input(request, "ids")?, device.input(request, "weights")?);
    let positions = device.input(request, "positions")?;
    let mut rows = device.output(request, "rows")?;
    let input = request.has("input").then(|| device.input(request, "input")).transpose()?;
    let mut output = request.has("output").then(|| device.output(request, "output")).transpose()?;
    device.repeat(move |stream, _| {
        if let Some(input) = input {
            moe.permute(stream, Permute::new(input, positions, rows.reborrow()))?;
        }
        if let Some(output) = &mut output {
            let (rows, output) = (rows.as_view(), output.reborrow());
            moe.combine(stream, Combine::permuted(rows, positions, ids, weights, output))?;
        }
        Ok(())
    })
}

/// The driver's own copy, which is the limit on a GPU.
pub fn copy(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let (from, mut to) = (device.input(request, "source")?, device.output(request, "target")?);
    device.repeat(move |stream, _| stream.copy(from, to.reborrow()))
}
