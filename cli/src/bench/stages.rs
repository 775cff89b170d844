//! Routing, and moving rows.

use std::cell::RefCell;

use moeity::DType::{BF16, F32, I32, U8};
use moeity::{Buffer, Combine, Layout, Moe, Permute, RouteInput, Router, Sort, Spec};

use super::{Bench, limits};
use crate::failure::Result;

/// Ids, weights, positions and the sort's scratch.
fn routes(bench: &Bench<'_>, moe: &Moe, tokens: usize) -> Result<(Buffer, [moeity::Shape; 4])> {
    let slots = moe.spec().ids_per_token();
    let shapes = [
        (I32, tokens, slots),
        (F32, tokens, slots),
        (I32, tokens, slots),
        (U8, 1, moe.sort_scratch_bytes(tokens)),
    ];
    Ok((Buffer::new(bench.stream, Buffer::bytes_for(&shapes))?, shapes))
}

pub fn routing(bench: &mut Bench<'_>) -> Result<()> {
    let deepseek = Spec::new(256, 8)
        .router(Router::sigmoid().groups(8, 4).renormalize_with(1e-20, 0.0).scale(2.5));
    let qwen = Spec::new(128, 8).router(Router::softmax().renormalize());
    let (stream, many) = (bench.stream, bench.size(4096, 32));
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
        let input = RouteInput::new(logits.view(BF16, tokens, experts)?);
        let input = if spec == deepseek { input.bias(bias.view(BF16, 1, experts)?) } else { input };
        let (mut memory, shapes) = routes(bench, &moe, tokens)?;
        let [mut ids, mut weights, mut positions, mut scratch] = memory.split(shapes)?;
        let mut work = || {
            let (ids, weights) = (ids.reborrow(), weights.reborrow());
            let sort = Sort::new(Layout::sorted())
                .positions(positions.reborrow())
                .scratch(scratch.reborrow());
            if sorts {
                moe.route_and_sort(stream, &input, ids, weights, sort)
            } else {
                moe.route(stream, &input, ids, weights)
            }
        };
        bench.measure(name, (8192 / tokens).min(1000), &mut work, None)?;
    }
    Ok(())
}

pub fn rows(bench: &mut Bench<'_>) -> Result<()> {
    let (stream, tokens, hidden) = (bench.stream, bench.size(4096, 16), bench.size(7168, 512));
    let [permute, unpermute] =
        ["permute", "unpermute"].map(|stage| format!("{stage} {tokens} x {hidden} bf16, top-8"));
    if !bench.wants(&unpermute) {
        return Ok(());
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

    let (mut batch, other) =
        (bench.random(2, tokens * hidden, 1.0)?, bench.random(3, 8 * tokens * hidden, 1.0)?);
    let mut expanded = bench.random(4, 8 * tokens * hidden, 1.0)?;
    let (mut batch, expanded) = (
        batch.view_mut(BF16, tokens, hidden)?,
        RefCell::new(expanded.view_mut(BF16, 8 * tokens, hidden)?),
    );
    let mut copy = || {
        limits::copy(
            stream,
            other.view(BF16, 8 * tokens, hidden)?,
            expanded.borrow_mut().reborrow(),
        )
    };
    let limit = "a copy of the expanded rows";
    if bench.wants(&permute) {
        let mut work = || {
            moe.permute(
                stream,
                Permute::new(batch.as_view(), positions, expanded.borrow_mut().reborrow()),
            )
        };
        bench.measure(permute, 1, &mut work, Some((limit, &mut copy)))?;
    }
    let mut work = || {
        moe.combine(
            stream,
            Combine::permuted(
                expanded.borrow().as_view(),
                positions,
                ids,
                weights,
                batch.reborrow(),
            ),
        )
    };
    bench.measure(unpermute, 1, &mut work, Some((limit, &mut copy)))
}
