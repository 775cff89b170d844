//! Products by AVX-512's dot product of bf16 pairs.
//!
//! Quantised weights are decoded and rounded to bf16. E4M3 is exact in bf16, so where a whole slab
//! has one scale, that multiplies the slab's sum instead.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::arch::x86_64::*;
use std::array::from_fn;
use std::mem::{MaybeUninit, transmute};

use super::floats::{self, Decoded, decoder};
use super::passing::{Passing, add_steps};
use super::scales::from_e4m3;
use super::walk::{Chunk, chunk_bytes, walk};
use super::{Coding, coding};
use crate::lanes::x86::Zmm;
use crate::lanes::{Lanes, ROW_BYTES};
use crate::multiply::packing::{Packing, SLAB_BYTES};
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
                        #[inline(always)]
                        |$chunk, $passing| $body,
                    )
                },
            )
        };
    }
    match strip.packing {
        Packing::Pairs { is_unpacked: false } => kernel!(|chunk, passing| add_bf16(chunk, passing)),
        Packing::Pairs { is_unpacked: true } => kernel!(|chunk, passing| add_fp8(chunk, passing)),
        _ => {
            let (format, mut decoded) = (strip.kind.format, [MaybeUninit::uninit(); _]);
            let (decode, coding) = (decoder::<Zmm>(format), coding(format));
            kernel!(|chunk, passing| {
                decode(chunk, &mut decoded);
                add_decoded(chunk, passing, (&decoded, coding), chunk_bytes(format));
            });
        }
    }
}

#[inline(always)]
unsafe fn add_decoded(
    chunk: &Chunk,
    passing: &mut Passing,
    (decoded, coding): (&Decoded<Zmm>, Coding),
    chunk_bytes: usize,
) {
    for slab in 0..SLABS {
        for first in passing.parts::<Zmm>() {
            for row in [first, first + 2] {
                passing.prefetch::<Zmm>(chunk.source(row), slab, chunk_bytes.div_ceil(SLABS));
            }
            let mut steps = [[Zmm::splat(0); 8]; 2];
            for half in 0..2 {
                let floats = floats::steps(coding, &decoded[first / 2..][..2], 2 * slab + half);
                for (steps, floats) in steps.iter_mut().zip(&floats) {
                    for index in 0..4 {
                        steps[4 * half + index] = paired(floats[2 * index], floats[2 * index + 1]);
                    }
                }
            }
            pass(passing, chunk.index * SLABS + slab, first, &steps);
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
        for first in passing.parts::<Zmm>() {
            let mut steps = [[Zmm::splat(0); 8]; 2];
            for (vector, steps) in steps.iter_mut().enumerate() {
                let source = chunk.source(first + 2 * vector);
                passing.prefetch::<Zmm>(source, slab, SLAB_BYTES);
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
    const CODES: usize = SLAB_BYTES / 2;
    for slab in 0..SLABS {
        for first in passing.parts::<Zmm>() {
            let (mut steps, mut scales) = ([[Zmm::splat(0); 8]; 2], [Zmm::splat(0); 2]);
            for (vector, steps) in steps.iter_mut().enumerate() {
                let source = chunk.source(first + 2 * vector);
                passing.prefetch::<Zmm>(source, slab, CODES);
                scales[vector] = source.scale(4 * slab);
                for index in 0..4 {
                    let codes = Zmm::rows(|row| source.byte(row, slab * CODES + index * ROW_BYTES));
                    let low = e4m3_bytes(codes, 0);
                    let high = e4m3_bytes(codes, 1) | codes.masked(0x8080_8080);
                    steps[2 * index] = Zmm(_mm512_unpacklo_epi8(low.0, high.0));
                    steps[2 * index + 1] = Zmm(_mm512_unpackhi_epi8(low.0, high.0));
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
