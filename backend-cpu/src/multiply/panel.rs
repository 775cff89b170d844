//! The products of [`dots`], in the same order, for many input rows.
//!
//! There the arithmetic limits, not the memory. So a few weight rows are widened once, into the
//! first-level cache, and all inputs stream past them from the second.
//!
//! # Safety
//!
//! As for [`dots`].
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::MaybeUninit;

use moeity_core::DType;
use moeity_core::ops::{Address, Matrix};

use super::dots::{self, BLOCK};
use super::{PANEL_ROWS, STRIP};
use crate::simd::{MAX_LANES, Simd, one_at_a_time};

/// Weight rows, and at most so many columns of them, that are widened at a time.
const WEIGHTS: usize = 6;
const COLUMNS: usize = 768;

type Sums = [[f32; MAX_LANES]; WEIGHTS];

#[repr(align(64))]
struct Memory {
    /// In the order of use: by vector of the partial sums, block, half and weight row.
    widened: [MaybeUninit<f32>; WEIGHTS * COLUMNS],
    sums: [MaybeUninit<Sums>; PANEL_ROWS],
}

/// Writes the product of each packed input row with each weight row, of which there is a strip.
#[inline(never)]
pub unsafe fn multiply<S: Simd>(
    simd: S,
    weights: &Matrix,
    inputs: &Matrix,
    products: &mut [[f32; STRIP]],
) {
    simd.run(
        #[inline(always)]
        || {
            let mut memory =
                Memory { widened: [MaybeUninit::uninit(); _], sums: [MaybeUninit::uninit(); _] };
            let (widened, sums) =
                (memory.widened.as_mut_ptr().cast(), memory.sums.as_mut_ptr().cast::<Sums>());
            let cols = weights.cols;
            let each = cols.div_ceil(cols.div_ceil(COLUMNS)).next_multiple_of(BLOCK);
            let steps =
                inputs.rows.div_ceil(S::PANEL_TILE) * cols.div_ceil(BLOCK) * (MAX_LANES / S::LANES);
            let pace = (WEIGHTS * weights.row_bytes()).div_ceil(steps);
            for column in (0..weights.rows).step_by(WEIGHTS) {
                let mut ahead = weights.row(column + WEIGHTS);
                for start in (0..cols).step_by(each) {
                    let len = each.min(cols - start);
                    let rows: [_; WEIGHTS] = dots::rows_from(weights, column, start);
                    widen(simd, rows, weights.dtype, len, widened);
                    let is_last = start + len == cols;
                    for row in (0..inputs.rows).step_by(S::PANEL_TILE) {
                        let tile = Tile {
                            widened,
                            inputs: inputs.row(row).pointer::<f32>().add(dots::place::<S>(
                                inputs.stride,
                                start,
                                0,
                                0,
                            )),
                            stride: inputs.stride,
                            blocks: len.div_ceil(BLOCK),
                            sums: sums.add(row),
                            is_first: start == 0,
                            pace,
                        };
                        let height = S::PANEL_TILE.min(inputs.rows - row);
                        match height {
                            1 => tile.add::<S, 1>(simd, &mut ahead),
                            2 => tile.add::<S, 2>(simd, &mut ahead),
                            3 if S::PANEL_TILE >= 3 => tile.add::<S, 3>(simd, &mut ahead),
                            4 if S::PANEL_TILE >= 4 => tile.add::<S, 4>(simd, &mut ahead),
                            _ => unreachable!("no instruction set's tile is higher"),
                        }
                        for row in (row..row + height).filter(|_| is_last) {
                            products[row][column..][..WEIGHTS]
                                .copy_from_slice(&simd.fold_each(&*sums.add(row)));
                        }
                    }
                }
            }
        },
    );
}

/// Widens `cols` columns of each row, and zeros up to a whole block.
#[inline(always)]
unsafe fn widen<S: Simd>(
    simd: S,
    rows: [Address; WEIGHTS],
    dtype: DType,
    cols: usize,
    to: *mut f32,
) {
    let (whole, blocks) = (cols / BLOCK, cols.div_ceil(BLOCK));
    match dtype {
        DType::BF16 => widen_blocks(simd, rows, DType::BF16, whole, (to, blocks)),
        DType::F16 => widen_blocks(simd, rows, DType::F16, whole, (to, blocks)),
        _ => widen_blocks(simd, rows, DType::F32, whole, (to, blocks)),
    }
    if whole < blocks {
        let padded = dots::padded_ends(rows, dtype, cols);
        let rows = padded.each_ref().map(|row| Address::of(row.as_ptr()));
        widen_blocks(simd, rows, dtype, 1, (to.add(whole * 2 * WEIGHTS * S::LANES), blocks));
    }
}

#[inline(always)]
unsafe fn widen_blocks<S: Simd>(
    simd: S,
    rows: [Address; WEIGHTS],
    dtype: DType,
    count: usize,
    (to, blocks): (*mut f32, usize),
) {
    for block in 0..count {
        one_at_a_time();
        for part in 0..MAX_LANES / S::LANES {
            let to = to.add((part * blocks + block) * 2 * WEIGHTS * S::LANES);
            for (weight, row) in rows.into_iter().enumerate() {
                let first = dots::load_weights(simd, row, dtype, block * BLOCK, part, 0);
                let second = dots::load_weights(simd, row, dtype, block * BLOCK, part, 1);
                simd.store_f32(to.add(weight * S::LANES), first);
                simd.store_f32(to.add((WEIGHTS + weight) * S::LANES), second);
            }
        }
    }
}

struct Tile {
    widened: *const f32,
    inputs: *const f32,
    stride: usize,
    blocks: usize,
    sums: *mut Sums,
    /// Whether the sums start from zero.
    is_first: bool,
    /// The next weight rows come from memory meanwhile, so many bytes with each block.
    pace: usize,
}

impl Tile {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant bounds keep the arrays in registers")]
    unsafe fn add<S: Simd, const INPUTS: usize>(&self, simd: S, ahead: &mut Address) {
        let mut weights = self.widened;
        for part in 0..MAX_LANES / S::LANES {
            let lane = part * S::LANES;
            let place =
                |input, weight| self.sums.add(input).cast::<f32>().add(weight * MAX_LANES + lane);
            let mut held = [[simd.splat(0.0); WEIGHTS]; INPUTS];
            if !self.is_first {
                for input in 0..INPUTS {
                    for weight in 0..WEIGHTS {
                        held[input][weight] = simd.load_f32(place(input, weight));
                    }
                }
            }
            let mut inputs = self.inputs.add(dots::place::<S>(self.stride, 0, part, 0));
            for _ in 0..self.blocks {
                simd.prefetch(ahead.pointer());
                *ahead = ahead.offset(self.pace);
                for _half in 0..2 {
                    let mut x = [simd.splat(0.0); INPUTS];
                    for input in 0..INPUTS {
                        x[input] = simd.load_f32(inputs.add(input * self.stride));
                    }
                    for weight in 0..WEIGHTS {
                        let w = simd.load_f32(weights.add(weight * S::LANES));
                        for input in 0..INPUTS {
                            held[input][weight] = simd.fused(w, x[input], held[input][weight]);
                        }
                    }
                    (inputs, weights) = (inputs.add(S::LANES), weights.add(WEIGHTS * S::LANES));
                }
            }
            for input in 0..INPUTS {
                for weight in 0..WEIGHTS {
                    simd.store_f32(place(input, weight), held[input][weight]);
                }
            }
        }
    }
}
