//! What the profiler adds to a 16-token layer on the CPU:
//! `cargo bench -p moeity-workloads --bench profiler`.
//!
//! The cases take turns pass by pass, so that a noisy machine slows them alike.

use std::time::Instant;

use moeity::backend::Cpu;
use moeity::profile::{Options, Profiler, Window};
use moeity::*;

const TOKENS: usize = 16;
const PASSES: usize = 1000;

fn main() -> Result<()> {
    println!("experts  top  hidden  inner   layer (us)      off       on");
    measure(8, 2, 64, 32)?;
    measure(8, 2, 128, 64)?;
    measure(8, 2, 512, 256)?;
    measure(32, 8, 256, 128)
}

fn measure(experts: usize, top_k: usize, hidden: usize, inner: usize) -> Result<()> {
    let stream = &Cpu::new().threads(1).backend()?.stream()?;
    let spec = moeity_workloads::models::like_qwen3(experts, top_k);
    let mut layer = Layer::local(stream, &spec, Layout::sorted(), (DType::BF16, TOKENS, hidden))?;
    let mut random = fastrand::Rng::with_seed(1);
    let size = inner * hidden;
    let values: Vec<_> =
        (0..(3 * experts + 2) * size).map(|_| bf16::from_f32(random.f32() - 0.5)).collect();
    let matrix =
        |index: usize, rows, cols| View::new(&values[index * size..][..rows * cols], rows, cols);
    let (input, gate) = (
        matrix(0, TOKENS, hidden)?,
        Projection::new(stream.backend(), matrix(1, experts, hidden)?)?,
    );
    let expert = |first| {
        Ok(MlpWeights::new(
            matrix(first, inner, hidden)?,
            matrix(first + 1, inner, hidden)?,
            matrix(first + 2, hidden, inner)?,
        ))
    };
    let weights = (2..).step_by(3).take(experts).map(expert).collect::<Result<Vec<_>>>()?;
    let mut mlp = GatedMlp::new(stream, &weights, layer.max_rows()?)?;
    let mut output = vec![bf16::ZERO; TOKENS * hidden];

    let options = Options::new().ignore_environment();
    let (off, on) = (Profiler::new(stream, options.clone())?, Profiler::new(stream, options)?);
    on.control().start(Window::new())?;
    let mut times = [const { Vec::new() }; 3];
    for pass in 0..3 * PASSES {
        let profiler = [None, Some(&off), Some(&on)][pass % 3];
        let start = Instant::now();
        let mut forward = Forward::new(input, &gate, ViewMut::new(&mut output, TOKENS, hidden)?);
        if let Some(profiler) = profiler {
            profiler.begin_step(stream, PassKind::Decode)?;
            forward = forward.profile(profiler, 0);
        }
        layer.forward(stream, forward, &mut mlp)?;
        profiler.map_or(Ok(()), |profiler| profiler.end_step(stream))?;
        times[pass % 3].push(start.elapsed().as_secs_f64());
    }
    let trace = on.collect(stream)?;
    assert_eq!((trace.steps.len(), trace.lost), (PASSES, 0));

    // Noise only adds time, so the fastest tenth is the steadiest.
    let [us, off, on] =
        times.map(|mut times| 1e6 * *times.select_nth_unstable_by(PASSES / 10, f64::total_cmp).1);
    let [off, on] = [off, on].map(|time| 100.0 * (time / us - 1.0));
    println!("{experts:>7} {top_k:>4} {hidden:>7} {inner:>6} {us:>12.1} {off:>+7.2}% {on:>+7.2}%");
    Ok(())
}
