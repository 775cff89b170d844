//! The stages, each alone.

use benchmark_contender::{Request, Result, Work};
use moeity::{Combine, Layout, Moe, Permute, RouteInput, Router, Sort, Spec, ViewMut};

use crate::device::{Device, batch};

/// The request's model, with its router.
pub fn spec(request: &Request) -> Result<Spec> {
    let router = match request.text("model")? {
        "DeepSeek-V3" => Router::sigmoid().groups(8, 4).renormalize_with(1e-20, 0.0).scale(2.5),
        "Qwen3" => Router::softmax().renormalize(),
        model => return Err(format!("there is no model called `{model}`").into()),
    };
    Ok(Spec::new(request.number("experts")?, request.number("top_k")?).router(router))
}

/// What a sort writes.
struct Sorted([ViewMut<'static>; 3]);

impl Sorted {
    fn new(device: &mut Device, request: &Request, moe: &Moe, tokens: usize) -> Result<Self> {
        let scratch = device.scratch(moe.sort_scratch_bytes(tokens))?;
        Ok(Self([device.output(request, "counts")?, device.output(request, "indices")?, scratch]))
    }

    fn sort(&mut self) -> Sort<'_> {
        let [counts, indices, scratch] = self.0.each_mut().map(ViewMut::reborrow);
        Sort::new(Layout::sorted()).counts(counts).indices(indices).scratch(scratch)
    }
}

/// Routes, and sorts too if there are `counts` to write.
pub fn route(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let moe = Moe::plan(device.stream.backend(), &spec(request)?)?;
    let (tokens, logits) = (request.tensor("ids")?.rows, device.input(request, "logits")?);
    let bias = request.has("bias").then(|| device.input(request, "bias")).transpose()?;
    let mut ids = device.output(request, "ids")?;
    let mut weights = device.output(request, "weights")?;
    let sorted = request.has("counts").then(|| Sorted::new(&mut device, request, &moe, tokens));
    let mut sorted = sorted.transpose()?;
    device.repeat(move |stream, pass| {
        let input = RouteInput::new(batch(logits, pass, tokens)?);
        let input = bias.into_iter().fold(input, RouteInput::bias);
        let (ids, weights) = (ids.reborrow(), weights.reborrow());
        match &mut sorted {
            Some(sorted) => moe.route_and_sort(stream, &input, ids, weights, sorted.sort()),
            None => moe.route(stream, &input, ids, weights),
        }
    })
}

pub fn sort(mut device: Device, request: &Request) -> Result<Box<dyn Work>> {
    let moe = Moe::plan(device.stream.backend(), &spec(request)?)?;
    let ids = device.input(request, "ids")?;
    let mut sorted = Sorted::new(&mut device, request, &moe, ids.rows())?;
    device.repeat(move |stream, _| moe.sort(stream, ids, None, sorted.sort()))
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
