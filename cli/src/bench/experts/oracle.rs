//! Holds what was timed to the CPU's f32 result, so that a wrong kernel cannot pass for a fast one.

use moeity::backend::Cpu;
use moeity::{GatedMlp, Result, Stream, View, ViewMut, bf16};

use super::weights::Expert;

/// The rows that are checked.
const SAMPLE: usize = 16;

/// The largest relative error among rows of `output`, from its first to its last.
///
/// All experts are copies of one and a token's weights add up to 1. So a row of the experts and one
/// of the layer are both that expert's output for the row of `input` that `token` names.
pub fn error(
    stream: &Stream,
    expert: &Expert,
    input: View<'_>,
    output: View<'_>,
    token: impl Fn(usize) -> usize,
) -> Result<f64> {
    let (host, hidden) = (Cpu::new().threads(1).backend()?.stream()?, input.cols());
    let memory = expert.copies(&host, 1)?;
    let mut mlp = GatedMlp::new(&host, &expert.weights(&memory)?, SAMPLE)?;
    let read = |view: View<'_>, row| stream.read::<bf16>(view.slice_rows(row..row + 1)?);
    let (mut tokens, mut found) = (Vec::new(), Vec::new());
    for row in (0..SAMPLE).map(|index| index * (output.rows() - 1) / (SAMPLE - 1)) {
        tokens.extend(read(input, token(row))?);
        found.extend(read(output, row)?);
    }
    let mut expected = vec![0.0_f32; found.len()];
    let tokens = View::new(&tokens, SAMPLE, hidden)?;
    mlp.run_dense(&host, tokens, ViewMut::new(&mut expected, SAMPLE, hidden)?)?;
    let rows = found.chunks(hidden).zip(expected.chunks(hidden));
    Ok(rows.map(|(found, expected)| distance(found, expected)).fold(0.0, f64::max))
}

/// Infinite in place of NaN, which a maximum would pass over.
fn distance(found: &[bf16], expected: &[f32]) -> f64 {
    let pairs = found.iter().zip(expected).map(|(a, &b)| (a.to_f64(), f64::from(b)));
    let (off, size) =
        pairs.fold((0.0, 0.0), |(off, size), (a, b)| (off + (a - b).powi(2), size + b * b));
    let distance = (off / size).sqrt();
    if distance.is_nan() { f64::INFINITY } else { distance }
}
