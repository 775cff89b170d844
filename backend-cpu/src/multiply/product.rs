//! One strip of one projection, by whichever kernel its inputs were packed for.

use std::ops::Range;

use moeity_core::ops::{Address, Matrix, WeightEntry, WeightKind};
use moeity_core::{Activation, DType};

use super::dots::{self, Sums};
use super::packing::{Packed, Packing};
use super::{STRIP, Strip, columns, panel};
use crate::simd::Simd;
use crate::{Tuned, rows};

/// Up to so many rows, widening their weights first costs more than it saves.
const FEW_ROWS: usize = 6;

/// Writes each packed row's product with each of `outputs`, and its bias, over the zeros in `products`.
///
/// # Safety
///
/// The entry is of that kind and has those outputs. There are `products` for each of their [`runs`] and
/// each row of `inputs`.
#[inline(never)]
pub unsafe fn multiply<S: Simd>(
    cpu: &Tuned<S>,
    (kind, entry): (&WeightKind, &WeightEntry),
    outputs: Range<usize>,
    inputs: &Packed,
    products: &mut [[f32; STRIP]],
) {
    let (simd, Packed { packing, cols, address, rows: tokens, .. }) = (cpu.simd, *inputs);
    let strip = |outputs| Strip { kind, entry, outputs, cols, packing, inputs: address, tokens };
    if !matches!(packing, Packing::Dots(_) | Packing::Plain) {
        // SAFETY: the caller's promise.
        unsafe { cpu.tiles.multiply(&strip(outputs.clone()), products) };
    }
    for (outputs, products) in runs(outputs).zip(products.chunks_mut(tokens)) {
        let strip = strip(outputs);
        // SAFETY: the caller's promise.
        unsafe {
            match packing {
                Packing::Dots(dtype) => of_floats(simd, &strip, dtype, &inputs.matrix(), products),
                Packing::Plain => columns::multiply(simd, &strip, &inputs.matrix(), products),
                _ => {}
            }
            add_bias(&strip, products);
        }
    }
}

/// Cuts outputs into runs of [`STRIP`].
pub fn runs(outputs: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    outputs.clone().step_by(STRIP).map(move |start| start..outputs.end.min(start + STRIP))
}

/// The strip is valid, and is one run.
unsafe fn of_floats<S: Simd>(
    simd: S,
    strip: &Strip<'_>,
    dtype: DType,
    inputs: &Matrix,
    products: &mut [[f32; STRIP]],
) {
    let (kind, codes) = (strip.kind, strip.entry.codes);
    let first = codes.row(kind.stored_row(strip.outputs.start));
    let weights = Matrix {
        stride: codes.stride as usize * kind.row_step / dtype.size(),
        ..Matrix::dense(first, dtype, strip.outputs.len(), strip.cols)
    };
    if inputs.rows > FEW_ROWS {
        // SAFETY: the caller's promise.
        return unsafe { panel::multiply(simd, &weights, inputs, products) };
    }
    simd.run(
        #[inline(always)]
        // SAFETY: the caller's promise.
        || unsafe { few_rows(simd, &weights, inputs, products) },
    );
}

/// The strip is valid, and is one run.
unsafe fn add_bias(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    let Strip { kind, entry, outputs, .. } = strip;
    let Some(dtype) = kind.bias_type else { return };
    let mut bias = [0.0; STRIP];
    for (bias, output) in bias.iter_mut().zip(outputs.clone()) {
        // SAFETY: the caller's promise covers the bias of each output.
        *bias = unsafe { rows::float(Address(entry.bias), dtype, kind.stored_row(output)) };
    }
    for products in products {
        products.iter_mut().zip(&bias).for_each(|(product, bias)| *product += bias);
    }
}

/// A tile's rows lie far apart, so that each continues a long stream of memory. The hardware's
/// prefetcher keeps more lines on their way than a core's own loads can.
#[inline(always)]
unsafe fn few_rows<S: Simd>(simd: S, all: &Matrix, packed: &Matrix, products: &mut [[f32; STRIP]]) {
    let (width, height) = S::TILE;
    let gap = all.rows.div_ceil(width);
    for column in 0..gap {
        let (address, rows) = (all.row(column), (all.rows - column).div_ceil(gap));
        let weights = Matrix { address, stride: gap * all.stride, rows, ..*all };
        for (tile, products) in products.chunks_mut(height).enumerate() {
            let inputs =
                Matrix { address: packed.row(tile * height), rows: products.len(), ..*packed };
            let mut sums = Sums::ZERO;
            // SAFETY: these are rows of the caller's matrices.
            unsafe { dots::accumulate(simd, &weights, 0, 0..weights.cols, &inputs, &mut sums) };
            for (products, sums) in products.iter_mut().zip(&sums.0) {
                let totals = simd.fold_each(sums);
                for weight in 0..width {
                    products[column + weight * gap] = totals[weight];
                }
            }
        }
    }
}

/// Turns `gates` into inner values. Without `ups` there is no gate, and they are the up products.
pub fn activate<S: Simd>(simd: S, activation: Activation, gates: &mut [f32], ups: Option<&[f32]>) {
    #[inline(always)]
    fn apply(activation: Activation, gates: &mut [f32], ups: Option<&[f32]>) {
        for gate in gates.iter_mut() {
            *gate = activation.of_gate(*gate);
        }
        for (gate, &up) in gates.iter_mut().zip(ups.unwrap_or_default()) {
            *gate *= activation.of_up(up);
        }
    }
    // A loop is vectorised only if it knows its variant.
    macro_rules! each_variant {
        ($($variant:ident $({ $($field:ident),* })?),*) => {
            match activation {
                $(Activation::$variant $({ $($field),* })? => {
                    apply(Activation::$variant $({ $($field),* })?, gates, ups)
                })*
                other => unreachable!("{other:?} is not listed"),
            }
        };
    }
    simd.run(
        #[inline(always)]
        || {
            each_variant!(
                Silu,
                GeluTanh,
                Relu,
                ReluSquared,
                ClampedSilu { limit },
                CappedSilu { limit },
                SwigluOai { alpha, limit },
                Situ { gate_cap, up_cap }
            )
        },
    );
}
