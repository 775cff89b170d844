//! Products of FP8 weights, decoded exactly, with f32 inputs, by fused multiply-add.
//!
//! A group's 32 bytes are one vector as they lie, so each lane takes four columns of every group.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use super::TILE;
use super::passing::Passing;
use super::walk::{Chunk, Source, walk};
use crate::lanes::{LANES, Lanes, ROW_BYTES};
use crate::multiply::packing::CHUNK;
use crate::multiply::{STRIP, Strip};

/// In f32's fields an E4M3 is too small by the difference of the exponents' biases.
pub const LIFT: u32 = (127 + 120) << 23;

pub unsafe fn multiply<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    L::run(
        #[inline(always)]
        || {
            let mut factors = [[0.0; LANES]; TILE];
            walk::<L>(
                strip,
                products,
                #[inline(always)]
                |chunk, passing| add::<L>(chunk, passing, &mut factors),
            );
        },
    );
}

/// `factors` is scratch for what multiplies each group of each row.
#[inline(always)]
unsafe fn add<L: Lanes>(chunk: &Chunk, passing: &mut Passing, factors: &mut [[f32; LANES]; TILE]) {
    // The scales take the lift, which gives the same bits with one product less, unless they overflow.
    let height = passing.height;
    write_factors::<L>(chunk, &mut factors[..height], LIFT);
    let overflows = factors.as_flattened().iter().fold(false, |any, it| any | it.is_infinite());
    if overflows {
        write_factors::<L>(chunk, &mut factors[..height], 1.0_f32.to_bits());
    }
    macro_rules! pass {
        (|$small:ident| $lifted:expr) => {
            passing.pass_floats::<L>(
                (chunk, CHUNK),
                #[inline(always)]
                |vector, group, byte| {
                    let $small = unlifted::<L>(codes(chunk.source(vector * L::ROWS), group), byte);
                    let factor =
                        |row| factors.as_ptr().add(vector * L::ROWS + row).cast::<f32>().add(group);
                    $lifted.float_product(L::words(|row| factor(row).cast()))
                },
            )
        };
    }
    match overflows {
        false => pass!(|small| small),
        true => pass!(|small| small.float_product(L::splat(LIFT))),
    }
}

/// Writes each row's scales times the bits `lift`, and some NaN if its codes have one.
#[inline(always)]
unsafe fn write_factors<L: Lanes>(chunk: &Chunk, factors: &mut [[f32; LANES]], lift: u32) {
    for (vector, factors) in factors.chunks_exact_mut(L::ROWS).enumerate() {
        let (source, mut words) = (chunk.source(vector * L::ROWS), [L::splat(0); LANES]);
        for (group, word) in words.iter_mut().enumerate() {
            *word = codes(source, group);
        }
        let scales = source.scales::<L>(0).float_product(L::splat(lift));
        factors.as_mut_ptr().cast::<L>().write_unaligned(scales | nans(words));
    }
}

#[inline(always)]
unsafe fn codes<L: Lanes>(source: Source<'_>, group: usize) -> L {
    L::rows(|row| source.byte(row, group * ROW_BYTES))
}

/// One byte of each lane as an f32, which [`LIFT`] makes its value. It takes NaN for 480.
#[inline(always)]
pub fn unlifted<L: Lanes>(codes: L, byte: u32) -> L {
    (codes << (24 - 8 * byte)).signed_shr(4).masked(0x87f0_0000)
}

/// All bits, which are a NaN, in each lane where some byte is E4M3's NaN.
#[inline(always)]
pub unsafe fn nans<L: Lanes>(words: [L; 8]) -> L {
    let mut carries = L::splat(0);
    for codes in words {
        carries = carries | codes.masked(0x7f7f_7f7f).plus(0x0101_0101);
    }
    let halves = carries | carries << 16;
    (halves | halves << 8).signed_shr(31)
}
