//! A whole layer of Qwen3-30B-A3B's shape, with the bundled experts.

use moeity::DType::{BF16, U8};
use moeity::{Buffer, MlpWeights};
use moeity_workloads::{WholeLayer, models};

use super::timing::{Repeats, Timing};
use super::{Bench, limits};
use crate::failure::Result;

const TOP_K: usize = 8;
/// The tokens that the passes take in turn.
const POOL: usize = 512;

pub fn layers(bench: Bench<'_>) -> Result<Vec<Timing>> {
    let (stream, experts, hidden, inner) =
        (bench.stream, bench.size(128, 16), bench.size(2048, 64), bench.size(768, 8));
    let name =
        |tokens| format!("layer {tokens} x {hidden}, top-{TOP_K} of {experts} x {inner}, bf16");
    let mut batches = vec![1, 16, bench.size(POOL, 20)];
    batches.retain(|&tokens| bench.wants(&name(tokens)));
    if batches.is_empty() {
        return Ok(Vec::new());
    }

    let bound = (3.0 / hidden as f32).sqrt();
    let (memory, gate) = (
        bench.random(1, 3 * experts * hidden * inner, bound)?,
        bench.random(2, experts * hidden, bound)?,
    );
    let matrices = memory.view(BF16, 3 * experts, hidden * inner)?;
    let matrix =
        |index, rows, cols| matrices.slice_rows(index..index + 1)?.reshape(BF16, rows, cols);
    let expert = |id| {
        Ok(MlpWeights::new(
            matrix(3 * id, inner, hidden)?,
            matrix(3 * id + 1, inner, hidden)?,
            matrix(3 * id + 2, hidden, inner)?,
        ))
    };
    let weights = (0..experts).map(expert).collect::<Result<Vec<_>>>()?;
    let gate = gate.view(BF16, experts, hidden)?;
    let (pool, mut output) =
        (bench.random(3, POOL * hidden, 1.7)?, Buffer::new(stream, 2 * POOL * hidden)?);
    let (spec, pool) = (models::like_qwen3(experts, TOP_K), pool.view(BF16, POOL, hidden)?);

    let mut results = Vec::new();
    for tokens in batches {
        let output = output.view_mut(BF16, tokens, hidden)?;
        let mut layer =
            WholeLayer::new(stream, &spec, gate, (&weights, moeity::Precision::F32), pool, output)?;
        // The share of all weights that a pass reads, estimated from the first few.
        let (passes, mut used) = (bench.size(16, 1).min(POOL / tokens), 0);
        for number in 0..passes {
            layer.pass(stream, number)?;
            used += layer.experts_used(stream)?;
        }
        let share = used as f64 / (passes * experts) as f64;
        let mut limit = if tokens > 16 {
            limits::arithmetic(bench, tokens * hidden * (experts + 3 * TOP_K * inner))
        } else if bench.is_host() {
            let bytes = memory.view(U8, 1, memory.bytes())?.host_row(0)?;
            Some(limits::read(bench, "reading the weights in use", bytes).times(share))
        } else {
            let name = "a copy that moves as many bytes as the weights in use";
            Some(limits::copy(bench, name, memory.bytes() / 2)?.times(share))
        };
        let repeats = Repeats { host: (16 / tokens).max(1), device: (64 / tokens).max(1) };
        let mut numbers = passes..;
        let work = || layer.pass(stream, numbers.next().unwrap_or(0));
        // SAFETY: the closure borrows the layer, the experts and every buffer.
        let ours = unsafe { bench.sampler(repeats, work) }?;
        results.push(bench.measure(name(tokens), ours, limit.as_mut())?);
    }
    Ok(results)
}
