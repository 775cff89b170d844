//! Routing, and moving rows.

use moeity::DType::{BF16, F32, I32, U8};
use moeity::{Buffer, Combine, Layout, Moe, Permute, RouteInput, Router, Sort, Spec};
use moeity_workloads::{Routing, SortOutputs, models};

use super::timing::{Repeats, Timing};
use super::{Bench, limits};
use crate::failure::Result;

/// Ids, weights, positions and the sort's scratch.
fn routes(bench: Bench<'_>, moe: &Moe, tokens: usize) -> Result<(Buffer, [moeity::Shape; 4])> {
    let slots = moe.spec().ids_per_token();
    let shapes = [
        (I32, tokens, slots),
        (F32, tokens, slots),
        (I32, tokens, slots),
        (U8, 1, moe.sort_scratch_bytes(tokens)),
    ];
    Ok((Buffer::new(bench.stream, Buffer::bytes_for(&shapes))?, shapes))
}

pub fn routing(bench: Bench<'_>) -> Result<Vec<Timing>> {
    let (deepseek, qwen) = (models::deepseek_v3(), models::qwen3());
    let (stream, many) = (bench.stream, bench.size(4096, 32));
    let mut results = Vec::new();
    for (model, spec, tokens, sorts) in [
        ("DeepSeek-V3", deepseek, many, false),
        ("Qwen3", qwen, many, false),
        ("Qwen3", qwen, 1, true),
        ("Qwen3", qwen, 16, true),
        ("Qwen3", qwen, many, true),
    ] {
        let name = format!(
            "route{} {tokens} x {}, {model}",
            if sorts { " and sort" } else { "" },
            spec.experts
        );
        if !bench.wants(&name) {
            continue;
        }
        let (moe, experts) = (Moe::plan(stream.backend(), &spec)?, spec.experts);
        let (logits, bias) =
            (bench.random(1, tokens * experts, 4.0)?, bench.random(2, experts, 0.05)?);
        let logits = logits.view(BF16, tokens, experts)?;
        let bias = (spec == deepseek).then_some(bias.view(BF16, 1, experts)?);
        let (mut memory, shapes) = routes(bench, &moe, tokens)?;
        let [ids, weights, positions, scratch] = memory.split(shapes)?;
        let sort = sorts.then_some((SortOutputs::Positions(positions), scratch));
        let mut routing = Routing { moe, bias, ids, weights, sort };
        let work = || routing.pass(stream, logits);
        let repeats = Repeats { host: (8192 / tokens).min(1000), device: 250 };
        // SAFETY: the closure borrows the plan and every buffer.
        results.push(bench.measure(name, unsafe { bench.sampler(repeats, work) }?, None)?);
    }
    Ok(results)
}

pub fn rows(bench: Bench<'_>) -> Result<Vec<Timing>> {
    let (stream, tokens, hidden) = (bench.stream, bench.size(4096, 16), bench.size(7168, 512));
    let [permute, unpermute] =
        ["permute", "unpermute"].map(|stage| format!("{stage} {tokens} x {hidden} bf16, top-8"));
    if !bench.wants(&unpermute) {
        return Ok(Vec::new());
    }
    let moe = Moe::plan(stream.backend(), &Spec::new(256, 8).router(Router::softmax()))?;
    let (logits, (mut memory, shapes)) =
        (bench.random(1, tokens * 256, 4.0)?, routes(bench, &moe, tokens)?);
    let [mut ids, mut weights, mut positions, scratch] = memory.split(shapes)?;
    let sort = Sort::new(Layout::sorted()).positions(positions.reborrow()).scratch(scratch);
    moe.route_and_sort(
        stream,
        &RouteInput::new(logits.view(BF16, tokens, 256)?),
        ids.reborrow(),
        weights.reborrow(),
        sort,
    )?;
    let (ids, weights, positions) = (ids.into_view(), weights.into_view(), positions.into_view());

    let mut batch = bench.random(2, tokens * hidden, 1.0)?;
    let mut expanded = bench.random(3, 8 * tokens * hidden, 1.0)?;
    let mut limit = if bench.is_host() {
        limits::copy(bench, "a copy of the expanded rows", expanded.bytes())
    } else {
        // A copy reads and writes each byte, so the ratio is that of the two rates.
        limits::copy(
            bench,
            "a copy that moves as many bytes",
            (batch.bytes() + expanded.bytes()) / 2,
        )
    }?;
    let mut batch = batch.view_mut(BF16, tokens, hidden)?;
    let mut expanded = expanded.view_mut(BF16, 8 * tokens, hidden)?;
    let (repeats, mut results) = (Repeats { host: 1, device: 16 }, Vec::new());
    if bench.wants(&permute) {
        let work =
            || moe.permute(stream, Permute::new(batch.as_view(), positions, expanded.reborrow()));
        // SAFETY: the closure borrows the plan and every buffer.
        let ours = unsafe { bench.sampler(repeats, work) }?;
        results.push(bench.measure(permute, ours, Some(&mut limit))?);
    }
    let work = || {
        let rows = expanded.as_view();
        moe.combine(stream, Combine::permuted(rows, positions, ids, weights, batch.reborrow()))
    };
    // SAFETY: the closure borrows the plan and every buffer.
    let ours = unsafe { bench.sampler(repeats, work) }?;
    results.push(bench.measure(unpermute, ours, Some(&mut limit))?);
    Ok(results)
}
