//! Products by AVX-512's dot product of bf16 pairs.
//!
//! Integer formats are decoded and rounded to bf16. E4M3 is exact in bf16, so there the scale
//! multiplies a slab's sum instead.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::arch::x86_64::*;
use std::array::from_fn;
use std::mem::{MaybeUninit, transmute};

use moeity_core::WeightFormat;

use super::coding;
use super::floats::{decoder, weights};
use super::scales::from_e4m3;
use super::walk::{Chunk, Passing, add_steps, parts, walk};
use crate::lanes::x86::Zmm;
use crate::lanes::{Lanes, ROW_BYTES};
use crate::multiply::packing::SLAB_BYTES;
use crate::multiply::{STRIP, Strip};
use crate::simd::x86::Avx512Bf16;

const SLABS: usize = 2;
/// Input rows that pass together, which hides the instruction's latency.
const TOGETHER: usize = 4;

type Steps = [[Zmm; 8]; 2];

pub unsafe fn multiply(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    macro_rules! kernel {
        (|$chunk:ident, $passing:ident| $body:expr) => {
            Avx512Bf16::enabled(
                #[inline(always)]
                || {
                    walk::<Zmm>(
                        strip,
                        products,
                        SLABS,
                        #[inline(always)]
                        |$chunk, $passing| $body,
                    )
                },
            )
        };
    }
    match strip.kind.format {
        WeightFormat::BF16 => kernel!(|chunk, passing| add_bf16(chunk, passing)),
        WeightFormat::Fp8 => kernel!(|chunk, passing| add_fp8(chunk, passing)),
        format => {
            let (decode, mut decoded) = (decoder::<Zmm>(format), [MaybeUninit::uninit(); _]);
            let coding = super::Coding { is_float: false, ..coding(format) };
            kernel!(|chunk, passing| {
                decode(chunk, &mut decoded);
                for slab in 0..SLABS {
                    for first in parts::<Zmm>() {
                        let mut steps = [[Zmm::splat(0); 8]; 2];
                        for (steps, groups) in steps.iter_mut().zip(&decoded[first / 2..][..2]) {
                            for (index, step) in steps.iter_mut().enumerate() {
                                let (groups, word) =
                                    (groups.assume_init_ref(), 4 * slab + index / 2);
                                let low = weights(coding, groups, word, index as u32 % 2);
                                *step = paired(
                                    low,
                                    weights(coding, groups, word, index as u32 % 2 + 2),
                                );
                            }
                        }
                        pass(passing, chunk.index * SLABS + slab, first, &steps);
                    }
                }
            });
        }
    }
}

#[inline(always)]
unsafe fn dot(weights: Zmm, inputs: Zmm, sum: Zmm) -> Zmm {
    let pairs = |vector: Zmm| transmute::<__m512i, __m512bh>(vector.0);
    Zmm::of_floats(_mm512_dpbf16_ps(sum.floats(), pairs(weights), pairs(inputs)))
}

/// Rounds two floats into each lane.
#[inline(always)]
unsafe fn paired(low: Zmm, high: Zmm) -> Zmm {
    let order =
        transmute::<[u16; 32], __m512i>(from_fn(|index| (index / 2 + index % 2 * 16) as u16));
    let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(high.floats(), low.floats()));
    Zmm(_mm512_permutexvar_epi16(order, rounded))
}

#[inline(always)]
unsafe fn pass(passing: &mut Passing, slab: usize, first: usize, steps: &Steps) {
    passing.pass::<Zmm, TOGETHER>(
        (slab, SLAB_BYTES),
        first,
        #[inline(always)]
        |inputs, sums| {
            add_steps(
                steps,
                inputs,
                sums,
                #[inline(always)]
                |a, b, sum| dot(a, b, sum),
            )
        },
    );
}

#[inline(always)]
unsafe fn add_bf16(chunk: &Chunk, passing: &mut Passing) {
    for slab in 0..SLABS {
        for first in parts::<Zmm>() {
            let mut steps = [[Zmm::splat(0); 8]; 2];
            for (vector, steps) in steps.iter_mut().enumerate() {
                let source = chunk.source(first + 2 * vector);
                for (index, step) in steps.iter_mut().enumerate() {
                    *step =
                        Zmm::rows(|row| source.byte(row, slab * SLAB_BYTES + index * ROW_BYTES));
                }
            }
            pass(passing, chunk.index * SLABS + slab, first, &steps);
        }
    }
}

/// The low and the high byte of the bf16 of each E4M3 magnitude.
static E4M3_BYTES: [[u8; 128]; 2] = {
    let (mut planes, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        [_, _, planes[0][code], planes[1][code]] = from_e4m3(code as u8).to_le_bytes();
        code += 1;
    }
    planes
};

#[inline(always)]
unsafe fn e4m3_bytes(codes: Zmm, plane: usize) -> Zmm {
    let table = E4M3_BYTES[plane].as_ptr().cast::<__m512i>();
    Zmm(_mm512_permutex2var_epi8(table.read_unaligned(), codes.0, table.add(1).read_unaligned()))
}

#[inline(always)]
unsafe fn add_fp8(chunk: &Chunk, passing: &mut Passing) {
    const EVEN: u32 = 0x00ff_00ff;
    for slab in 0..SLABS {
        for first in parts::<Zmm>() {
            let (mut steps, mut scales) = ([[Zmm::splat(0); 8]; 2], [Zmm::splat(0); 2]);
            for (vector, steps) in steps.iter_mut().enumerate() {
                let source = chunk.source(first + 2 * vector);
                scales[vector] = source.scales(0);
                let words: [Zmm; 4] = source.pieces(|group| 32 * group + 16 * slab);
                for (index, codes) in words.into_iter().enumerate() {
                    let low = e4m3_bytes(codes, 0);
                    let high = e4m3_bytes(codes, 1) | codes.masked(0x8080_8080);
                    steps[2 * index] = low.masked(EVEN) | (high << 8).masked(!EVEN);
                    steps[2 * index + 1] = (low >> 8).masked(EVEN) | high.masked(!EVEN);
                }
            }
            passing.pass::<Zmm, TOGETHER>(
                (chunk.index * SLABS + slab, SLAB_BYTES),
                first,
                #[inline(always)]
                |inputs, sums| {
                    let unscaled = &mut [[Zmm::splat(0); 2]; TOGETHER][..sums.len()];
                    add_steps(
                        &steps,
                        inputs,
                        unscaled,
                        #[inline(always)]
                        |a, b, sum| dot(a, b, sum),
                    );
                    for (sums, unscaled) in sums.iter_mut().zip(unscaled) {
                        for vector in 0..2 {
                            sums[vector] =
                                unscaled[vector].float_fused(scales[vector], sums[vector]);
                        }
                    }
                },
            );
        }
    }
}
