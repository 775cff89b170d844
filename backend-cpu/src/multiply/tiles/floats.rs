//! Products of quantised weights, decoded exactly, with f32 inputs, by fused multiply-add.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::MaybeUninit;

use moeity_core::WeightFormat;

use super::formats::{Coding, Format, Groups, with_format};
use super::walk::{Chunk, chunk_bytes, walk};
use super::{TILE, coding, fp8};
use crate::lanes::Lanes;
use crate::multiply::{STRIP, Strip};

/// Each vector of a tile's chunk.
pub type Decoded<L> = [MaybeUninit<Groups<L>>; TILE];

/// It is called by its address, so that one copy of each kernel serves all formats.
pub fn decoder<L: Lanes>(format: WeightFormat) -> unsafe fn(&Chunk, &mut Decoded<L>) {
    with_format!(format, F => decode::<L, F>)
}

unsafe fn decode<L: Lanes, F: Format>(chunk: &Chunk, decoded: &mut Decoded<L>) {
    L::run(
        #[inline(always)]
        || {
            for (vector, groups) in decoded[..TILE / L::ROWS].iter_mut().enumerate() {
                crate::simd::one_at_a_time();
                let groups = groups.write(F::decode(chunk.source(vector * L::ROWS)));
                if F::CODING.is_float {
                    groups.scales = [groups.scales[0] | fp8::nans(groups.codes); 2];
                }
            }
        },
    );
}

/// The weights of one byte of `groups.codes[index]`.
#[inline(always)]
unsafe fn weights<L: Lanes>(coding: Coding, groups: &Groups<L>, index: usize, byte: u32) -> L {
    let (codes, scales) = (groups.codes[index], groups.scales[index / 4]);
    if coding.is_float {
        return fp8::unlifted(codes, byte).float_product(L::splat(fp8::LIFT)).float_product(scales);
    }
    let integers = (codes >> (8 * byte)).masked(255).plus(-i32::from(coding.offset));
    integers.to_float().float_fused(scales, groups.minimums ^ L::splat(1 << 31))
}

pub unsafe fn multiply<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    let (decode, coding) = (decoder::<L>(strip.kind.format), coding(strip.kind.format));
    let bytes = chunk_bytes(strip.kind.format);
    L::run(
        #[inline(always)]
        || {
            // FP8 has a kernel of its own.
            let coding = Coding { is_float: false, ..coding };
            let mut decoded: Decoded<L> = [MaybeUninit::uninit(); _];
            walk::<L>(
                strip,
                products,
                #[inline(always)]
                |chunk, passing| {
                    decode(chunk, &mut decoded);
                    passing.pass_floats::<L>(
                        (chunk, bytes),
                        #[inline(always)]
                        |vector, index, byte| {
                            weights(
                                coding,
                                decoded.get_unchecked(vector).assume_init_ref(),
                                index,
                                byte,
                            )
                        },
                    );
                },
            );
        },
    );
}

/// Eight weights of each group, from its column 8 · `slab` on.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub unsafe fn steps<L: Lanes>(
    coding: Coding,
    held: &[MaybeUninit<Groups<L>>],
    slab: usize,
) -> [[L; 8]; 2] {
    // Each branch knows the kind of code.
    match coding.is_float {
        true => steps_of(Coding { is_float: true, ..coding }, held, slab),
        false => steps_of(Coding { is_float: false, ..coding }, held, slab),
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn steps_of<L: Lanes>(
    coding: Coding,
    held: &[MaybeUninit<Groups<L>>],
    slab: usize,
) -> [[L; 8]; 2] {
    let mut steps = [[L::splat(0); 8]; 2];
    for (steps, groups) in steps.iter_mut().zip(held) {
        for (index, step) in steps.iter_mut().enumerate() {
            *step =
                weights(coding, groups.assume_init_ref(), 2 * slab + index / 4, index as u32 % 4);
        }
    }
    steps
}
