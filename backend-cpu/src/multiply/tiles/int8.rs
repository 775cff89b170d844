//! Products of integer codes with inputs that were quantised to bytes.
//!
//! A group's sum is an exact integer. Its product with both scales goes to the partial sum of the
//! group's lane, by fused multiply-add.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::mem::offset_of;

use super::formats::{Coding, Format, Groups, with_format};
use super::walk::{parts, walk};
use crate::lanes::{Lanes, ROW_BYTES};
use crate::multiply::packing::ByteSlab;
use crate::multiply::{STRIP, Strip};

pub unsafe fn multiply<L: Lanes>(strip: &Strip<'_>, products: &mut [[f32; STRIP]]) {
    with_format!(strip.kind.format, F => in_format::<L, F>(strip, products));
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
                1,
                #[inline(always)]
                |chunk, passing| {
                    for first in parts::<L>() {
                        let mut held = [F::decode::<L>(chunk.source(first)); 2];
                        if L::HELD == 2 {
                            held[1] = F::decode(chunk.source(first + L::ROWS));
                        }
                        passing.pass::<L, 1>(
                            (chunk.index, size_of::<ByteSlab>()),
                            first,
                            #[inline(always)]
                            |inputs, sums| {
                                for (sum, groups) in sums[0][..L::HELD].iter_mut().zip(&held) {
                                    *sum = add(F::CODING, groups, inputs, *sum);
                                }
                            },
                        );
                    }
                },
            );
        },
    );
}

#[inline(always)]
unsafe fn add<L: Lanes>(coding: Coding, groups: &Groups<L>, inputs: *const u8, mut sum: L) -> L {
    let scales = L::repeated(inputs.add(offset_of!(ByteSlab, scales)));
    let corrections = inputs.add(offset_of!(ByteSlab, corrections));
    let (halves, steps) = if coding.has_halves { (2, 4) } else { (1, 8) };
    for half in 0..halves {
        let start = match coding.offset {
            0 => L::splat(0),
            _ => L::repeated(corrections.add(half * ROW_BYTES)),
        };
        let codes = &groups.codes[half * steps..][..steps];
        let exact = L::dot(start, codes, coding.largest, inputs.add(half * steps * ROW_BYTES));
        sum = exact.to_float().float_fused(groups.scales[half].float_product(scales), sum);
    }
    if coding.has_minimums {
        sum = groups.minimums.float_fused(L::repeated(corrections.add(ROW_BYTES)), sum);
    }
    sum
}
