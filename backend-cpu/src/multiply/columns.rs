//! Products with weights that are stored as [K, N]. Each is one chain of fused multiply-adds along K.

use moeity_core::DType;
use moeity_core::ops::Matrix;

use super::{STRIP, Strip};
use crate::rows;
use crate::simd::{LINE, Simd};

/// Stored rows that are widened at a time, into the first-level cache.
const DEPTH: usize = 32;

#[repr(align(64))]
struct Widened([[f32; STRIP]; DEPTH]);

/// Adds the product of each row of `inputs` with each output of the strip to `products`.
///
/// # Safety
///
/// The strip is valid, and `inputs` are as many rows of f32 as there are `products`.
#[inline(never)]
pub unsafe fn multiply<S: Simd>(
    simd: S,
    strip: &Strip<'_>,
    inputs: &Matrix,
    products: &mut [[f32; STRIP]],
) {
    let (kind, len) = (strip.kind, strip.outputs.len());
    let dtype = kind.format.float_type().unwrap_or(DType::F32);
    let (first, span) = (kind.stored_row(strip.outputs.start), (len - 1) * kind.row_step + 1);
    let at = |depth: usize| strip.entry.codes.row(depth).offset(first * dtype.size());
    simd.run(
        #[inline(always)]
        // SAFETY: the caller's promise covers the strip's part of each stored row, and the inputs.
        || unsafe {
            let Widened(widened) = &mut Widened([[0.0; _]; _]);
            let mut both = [[0.0; 2]; STRIP];
            for start in (0..strip.cols).step_by(DEPTH) {
                let widened = &mut widened[..DEPTH.min(strip.cols - start)];
                for (depth, to) in (start..).zip(widened.iter_mut()) {
                    for line in (0..span * dtype.size() + LINE).step_by(LINE) {
                        simd.prefetch(at(depth + DEPTH).offset(line).pointer());
                    }
                    if kind.row_step == 1 {
                        rows::widen(simd, at(depth), dtype, &mut to[..len]);
                    } else {
                        rows::widen(simd, at(depth), dtype, &mut both.as_flattened_mut()[..span]);
                        to.iter_mut().zip(&both).for_each(|(to, pair)| *to = pair[0]);
                    }
                }
                for (row, products) in products.iter_mut().enumerate() {
                    let input = inputs.row(row).offset(4 * start).slice::<f32>(widened.len());
                    let mut sums = [simd.splat(0.0); STRIP / 4];
                    let sums = &mut sums[..STRIP / S::LANES];
                    for (index, sum) in sums.iter_mut().enumerate() {
                        *sum = simd.load_f32(products.as_ptr().add(index * S::LANES));
                    }
                    for (&input, weights) in input.iter().zip(&*widened) {
                        for (index, sum) in sums.iter_mut().enumerate() {
                            let weights = simd.load_f32(weights.as_ptr().add(index * S::LANES));
                            *sum = simd.fused(weights, simd.splat(input), *sum);
                        }
                    }
                    for (index, &sum) in sums.iter().enumerate() {
                        simd.store_f32(products.as_mut_ptr().add(index * S::LANES), sum);
                    }
                }
            }
        },
    );
}
