//! The gate's linear layer. It has no scratch, so inputs are packed on the stack, in pieces.

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::DType;
use moeity_core::ops::{Address, Matrix, ProjectCall};

use super::dots::{self, Sums, TILE_INPUTS};
use crate::simd::Simd;
use crate::{Tuned, filled, rows};

const COLUMNS: usize = 1024;
const OUTPUTS: usize = 48;

/// # Safety
///
/// The call is valid.
pub unsafe fn run<S: Simd>(cpu: &Tuned<S>, call: &ProjectCall) {
    let (tokens, outputs) = (call.input.rows, call.weight.rows);
    let (tiles, strips) = (tokens.div_ceil(S::TILE.1), outputs.div_ceil(OUTPUTS));
    cpu.pool.share(tiles * strips, OUTPUTS * call.weight.row_bytes(), &|items| {
        for item in items {
            let (token, output) = (item % tiles * S::TILE.1, item / tiles * OUTPUTS);
            let (tokens, outputs) =
                (token..tokens.min(token + S::TILE.1), output..outputs.min(output + OUTPUTS));
            // SAFETY: the caller's promise, and each item has its own part of the output.
            cpu.simd.run(
                #[inline(always)]
                || unsafe { part(cpu.simd, call, tokens, outputs) },
            );
        }
    });
}

#[repr(align(64))]
struct Packed([MaybeUninit<f32>; TILE_INPUTS * COLUMNS]);

#[inline(always)]
unsafe fn part<S: Simd>(simd: S, call: &ProjectCall, tokens: Range<usize>, outputs: Range<usize>) {
    let (&ProjectCall { input, weight, .. }, width) = (call, S::TILE.0);
    let (mut memory, mut packed) =
        ([MaybeUninit::uninit(); OUTPUTS / 2], Packed([MaybeUninit::uninit(); _]));
    let sums = filled(&mut memory, outputs.len().div_ceil(width), Sums::ZERO);
    let stride = COLUMNS.min(input.cols.next_multiple_of(2 * dots::BLOCK));
    let packed = Address::of(filled(&mut packed.0, tokens.len() * stride, 0.0).as_mut_ptr());
    let packed = Matrix::dense(packed, DType::F32, tokens.len(), stride);
    // SAFETY: the caller's promise, and `packed` has room for these columns of these tokens.
    unsafe {
        for start in (0..input.cols).step_by(COLUMNS) {
            let columns = start..input.cols.min(start + COLUMNS);
            for (row, token) in tokens.clone().enumerate() {
                let from = input.row(token).offset(start * input.dtype.size());
                dots::pack(
                    simd,
                    (from, input.dtype),
                    (&packed, row),
                    0..columns.len(),
                    weight.dtype,
                );
            }
            for (tile, sums) in sums.iter_mut().enumerate() {
                dots::accumulate(
                    simd,
                    &weight,
                    outputs.start + tile * width,
                    columns.clone(),
                    &packed,
                    sums,
                );
            }
        }
        for (index, output) in outputs.enumerate() {
            let bias = call.bias.map_or(0.0, |bias| rows::float(bias.address, bias.dtype, output));
            for (row, token) in tokens.clone().enumerate() {
                let logit = sums[index / width].product(row, index % width) + bias;
                call.output.row(token).pointer::<f32>().add(output).write(logit);
            }
        }
    }
}
