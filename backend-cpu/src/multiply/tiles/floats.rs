//! Products of quantised weights, decoded exactly, with f32 inputs, by fused multiply-add.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::MaybeUninit;

use moeity_core::WeightFormat;

use super::formats::{Coding, Format, Groups, with_format};
use super::passing::add_steps;
use super::walk::{Chunk, chunk_bytes, walk};
use super::{TILE, coding};
use crate::lanes::Lanes;
use crate::multiply::packing::SLAB_BYTES;
use crate::multiply::{STRIP, Strip};

const SLABS: usize = 4;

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
                    spread_nans(groups);
                }
            }
        },
    );
}

/// Gives a group that holds E4M3's NaN a scale of NaN, since [`weights`] takes that code for 480.
#[inline(always)]
unsafe fn spread_nans<L: Lanes>(groups: &mut Groups<L>) {
    let mut carries = L::splat(0);
    for codes in groups.codes {
        carries = carries | codes.masked(0x7f7f_7f7f).plus(0x0101_0101);
    }
    let any = (carries | carries << 8 | carries << 16 | carries << 24).signed_shr(31);
    groups.scales = [groups.scales[0] | any; 2];
}

/// The weights of one byte of `groups.codes[index]`.
#[inline(always)]
unsafe fn weights<L: Lanes>(coding: Coding, groups: &Groups<L>, index: usize, byte: u32) -> L {
    let (codes, scales) = (groups.codes[index], groups.scales[index / 4]);
    if coding.is_float {
        // In f32's fields an E4M3 is too small by the difference of the exponents' biases.
        let small = (codes << (24 - 8 * byte)).signed_shr(4).masked(0x87f0_0000);
        return small.float_product(L::splat((127 + 120) << 23)).float_product(scales);
    }
    let integers = (codes >> (8 * byte)).masked(255).plus(-i32::from(coding.offset));
    integers.to_float().float_fused(scales, groups.minimums ^ L::splat(1 << 31))
}

pub unsafe fn multiply<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    let (decode, coding) = (decoder::<L>(strip.kind.format), coding(strip.kind.format));
    let slab_bytes = chunk_bytes(strip.kind.format).div_ceil(SLABS);
    L::run(
        #[inline(always)]
        || {
            let mut decoded = [MaybeUninit::uninit(); _];
            walk::<L>(
                strip,
                products,
                #[inline(always)]
                |chunk, passing| {
                    decode(chunk, &mut decoded);
                    for slab in 0..SLABS {
                        for first in passing.parts::<L>() {
                            for vector in 0..L::HELD {
                                passing.prefetch::<L>(
                                    chunk.source(first + vector * L::ROWS),
                                    slab,
                                    slab_bytes,
                                );
                            }
                            let held = &decoded[first / L::ROWS..][..L::HELD];
                            let steps = steps(coding, held, slab);
                            passing.pass::<L, 4>(
                                (chunk.index * SLABS + slab, SLAB_BYTES),
                                first,
                                #[inline(always)]
                                |inputs, sums| add_steps(&steps, inputs, sums, L::float_fused),
                            );
                        }
                    }
                },
            );
        },
    );
}

/// Eight weights of each group, from its column 8 · `slab` on.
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
