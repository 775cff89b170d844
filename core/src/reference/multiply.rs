use half::{bf16, f16};

use super::decode::Decoder;
use super::{Cells, Reference};
use crate::fp8::{Format, GROUP};
use crate::math::int8_scale;
use crate::ops::{
    Address, MlpCall, MlpEntry, MlpShape, Multiplying, ProjectCall, RawStream, SCALE_GROUP,
};
use crate::{DType, Precision, Result};

impl Multiplying for Reference {
    unsafe fn project(&self, _: RawStream, call: &ProjectCall) -> Result<()> {
        // SAFETY: the caller vouches for every matrix of the call.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        let (input, weight, output) = (cells(call.input), cells(call.weight), cells(call.output));
        for token in 0..output.rows() {
            for col in 0..output.cols() {
                let bias = call.bias.map_or(0.0, |bias| cells(bias).float(0, col));
                output.set_float(token, col, dot(input, token, weight, col) + bias);
            }
        }
        Ok(())
    }

    fn mlp_scratch_bytes(&self, shape: &MlpShape, _: usize) -> usize {
        (2 * shape.hidden + shape.intermediate) * size_of::<f32>()
    }

    unsafe fn gated_mlp(&self, _: RawStream, call: &MlpCall) -> Result<()> {
        let MlpShape { experts, hidden, intermediate, activation, .. } = call.shape;
        // SAFETY: the caller vouches for the table, the scratch and the output.
        let (table, scratch, output) = unsafe {
            let scratch = call.scratch.slice_mut::<f32>(2 * hidden + intermediate);
            (call.table.slice::<MlpEntry>(experts), scratch, Cells::of(call.output))
        };
        let (inner, inputs) = scratch.split_at_mut(intermediate);
        let (for_gate, for_up) = inputs.split_at_mut(hidden);
        for (expert, entry) in table.iter().enumerate() {
            let (start, count) = call.segments.map_or((0, output.rows()), |segments| {
                // SAFETY: the caller vouches for one word of each for every expert.
                let word = |at: Address| unsafe { at.slice::<u32>(experts) }[expert];
                (word(segments.offsets) as usize, word(segments.counts) as usize)
            });
            // SAFETY: the table is trusted, and the loops below keep to the shape.
            let decoder = |kind, index: usize| unsafe { Decoder::new(kind, entry[index]) };
            let gate = call.shape.gate.map(|(kind, precision)| (decoder(kind, 0), precision));
            let (up, down) = (decoder(call.shape.up.0, 1), decoder(call.shape.down.0, 2));
            for row in (start..output.rows()).take(count) {
                // SAFETY: the caller's promise, and the output has that row.
                unsafe { fetch(call, row, for_up) };
                if let Some((_, precision)) = gate {
                    for_gate.copy_from_slice(for_up);
                    round(for_gate, precision);
                }
                round(for_up, call.shape.up.1);
                for (i, inner) in inner.iter_mut().enumerate() {
                    let up = product(&up, i, for_up);
                    *inner = match &gate {
                        Some((gate, _)) => {
                            activation.of_gate(product(gate, i, for_gate)) * activation.of_up(up)
                        }
                        None => activation.of_gate(up),
                    };
                }
                round(inner, call.shape.down.1);
                for col in 0..hidden {
                    output.set_float(row, col, product(&down, col, inner));
                }
            }
        }
        Ok(())
    }
}

/// Reads the input of a row.
///
/// # Safety
///
/// The call is valid, and its output has that row.
unsafe fn fetch(call: &MlpCall, row: usize, to: &mut [f32]) {
    // SAFETY: the caller's promise covers the input, and a word for each row in the gather.
    let (input, token, weight) = unsafe {
        let word = |at: Address| at.slice::<u32>(call.output.rows)[row];
        let token = call.gather.map_or(row, |it| word(it.indices) as usize / it.ids_per_token);
        let weight = call.gather.and_then(|it| it.weights).map(|at| f32::from_bits(word(at)));
        (Cells::of(call.input), token, weight)
    };
    if token >= input.rows() {
        return to.fill(0.0);
    }
    for (col, to) in to.iter_mut().enumerate() {
        *to = match Format::of(call.input.dtype).zip(call.scales) {
            Some((format, scales)) => {
                // SAFETY: the caller's promise covers a scale for each group of the input.
                let scale = unsafe { scales.get(token, col / GROUP) };
                format.decode(input.integer(token, col) as u8) * scale
            }
            None => input.float(token, col) * weight.unwrap_or(1.0),
        };
    }
    match call.input.dtype {
        DType::BF16 => round(to, Precision::BF16),
        DType::F16 => round(to, Precision::F16),
        _ => {}
    }
}

fn round(row: &mut [f32], precision: Precision) {
    for group in row.chunks_mut(SCALE_GROUP) {
        let largest = group.iter().map(|x| x.abs()).max_by(f32::total_cmp);
        let (scale, inverse) = int8_scale(largest.unwrap_or(0.0));
        for x in group {
            *x = match precision {
                Precision::F32 => *x,
                Precision::BF16 => bf16::from_f32(*x).to_f32(),
                Precision::F16 => f16::from_f32(*x).to_f32(),
                Precision::Int8 => (*x * inverse).round_ties_even() * scale,
            };
        }
    }
}

fn product(weights: &Decoder, output: usize, input: &[f32]) -> f32 {
    let terms = input.iter().enumerate().map(|(col, x)| x * weights.value(output, col));
    terms.chain(weights.bias(output)).fold(0.0, |sum, term| sum + term)
}

fn dot(a: Cells, a_row: usize, b: Cells, b_row: usize) -> f32 {
    (0..a.cols()).fold(0.0, |sum, col| sum + a.float(a_row, col) * b.float(b_row, col))
}
