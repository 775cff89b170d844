//! Products of integer codes with inputs that were quantised to bytes.
//!
//! A group's sum is an exact integer. Its product with both scales goes to the partial sum of the
//! group's lane, by fused multiply-add.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::{MaybeUninit, offset_of};

use super::coding;
use super::floats::decoder;
use super::formats::{Coding, Format, Groups, with_format};
use super::walk::{chunk_bytes, walk};
use crate::lanes::{Lanes, ROW_BYTES};
use crate::multiply::packing::ByteSlab;
use crate::multiply::{STRIP, Strip};

const BYTES: usize = size_of::<ByteSlab>();
/// Input rows that pass together.
const TOGETHER: usize = 2;

pub unsafe fn multiply<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    with_format!(strip.kind.format, F => in_format::<L, F>(strip, products));
}

/// The same products from one loop for all formats, which is slower but quick to compile.
pub unsafe fn multiply_plainly<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    let (decode, coding) = (decoder::<L>(strip.kind.format), coding(strip.kind.format));
    let mut decoded = [MaybeUninit::uninit(); _];
    walk::<L>(strip, products, |chunk, passing| {
        decode(chunk, &mut decoded);
        for first in passing.parts::<L>() {
            let held =
                [0, L::HELD - 1].map(|vector| decoded[first / L::ROWS + vector].assume_init());
            let add = |inputs, sums: &mut [[L; 2]]| add(coding, &held, inputs, sums);
            passing.pass::<L, 1>((chunk.index, BYTES), first, add);
        }
    });
}

unsafe fn in_format<L: Lanes, F: Format>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    if const { F::CODING.is_float } {
        unreachable!("only integer formats take int8");
    }
    L::run(
        #[inline(always)]
        || {
            walk::<L>(
                strip,
                products,
                #[inline(always)]
                |chunk, passing| {
                    for first in passing.parts::<L>() {
                        passing.prefetch::<L>(
                            chunk.source(first),
                            0,
                            const { chunk_bytes(F::FORMAT) },
                        );
                        let mut held = [F::decode::<L>(chunk.source(first)); 2];
                        if L::HELD == 2 {
                            passing.prefetch::<L>(
                                chunk.source(first + L::ROWS),
                                0,
                                const { chunk_bytes(F::FORMAT) },
                            );
                            held[1] = F::decode(chunk.source(first + L::ROWS));
                        }
                        passing.pass::<L, TOGETHER>(
                            (chunk.index, BYTES),
                            first,
                            #[inline(always)]
                            |inputs, sums| add(F::CODING, &held, inputs, sums),
                        );
                    }
                },
            );
        },
    );
}

#[inline(always)]
unsafe fn add<L: Lanes>(
    coding: Coding,
    held: &[Groups<L>; 2],
    inputs: *const u8,
    sums: &mut [[L; 2]],
) {
    let scales = inputs.add(offset_of!(ByteSlab, scales));
    let corrections = inputs.add(offset_of!(ByteSlab, corrections));
    let (halves, steps) = if coding.has_halves { (2, 4) } else { (1, 8) };
    for half in 0..halves {
        let exact = &mut [[L::splat(0); 2]; TOGETHER][..sums.len()];
        for (row, exact) in exact.iter_mut().enumerate().filter(|_| coding.offset != 0) {
            *exact = [L::repeated(corrections.add(row * BYTES + half * ROW_BYTES)); 2];
        }
        let codes =
            [&held[0].codes[half * steps..][..steps], &held[1].codes[half * steps..][..steps]];
        L::dots(exact, (codes, coding.largest), (inputs.add(half * steps * ROW_BYTES), BYTES));
        for (row, (sums, exact)) in sums.iter_mut().zip(exact).enumerate() {
            for vector in 0..L::HELD {
                let (groups, sum) = (&held[vector], &mut sums[vector]);
                if coding.has_minimums {
                    let total = L::repeated(corrections.add(row * BYTES + ROW_BYTES));
                    *sum = groups.minimums.float_fused(total, *sum);
                }
                let scale = groups.scales[half].float_product(L::repeated(scales.add(row * BYTES)));
                *sum = exact[vector].to_float().float_fused(scale, *sum);
            }
        }
    }
}
