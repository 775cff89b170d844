//! Scales and zero points that are stored apart from their codes, widened to one form.
//!
//! # Safety
//!
//! As for [the tiles](super).
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use std::ops::Range;

use moeity_core::ops::{Address, SCALE_GROUP, WeightEntry, WeightKind};
use moeity_core::{DType, WeightFormat};

use super::TILE;
use crate::lanes::LANES;
use crate::multiply::Strip;
use crate::rows;
use crate::simd::Simd;

/// The groups of a row that are widened at a time.
pub const GROUPS: usize = 8 * LANES;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct RowScales {
    /// Of each group's first half, and for NVFP4 of its second.
    pub scales: [[f32; GROUPS]; 2],
    /// For INT4: in each byte, what brings a group's zero point up to 15.
    pub lifts: [u32; GROUPS],
}

impl RowScales {
    /// Right as it is for the zero points of symmetric INT4.
    pub const NEW: Self = Self { scales: [[0.0; _]; _], lifts: [lift(8); _] };

    /// Reads the scales of a stored `row` for `cols`, which start on a chunk. The rest of the last
    /// chunk gets zeros.
    #[inline(always)]
    unsafe fn read<S: Simd>(
        &mut self,
        simd: S,
        (kind, entry): (&WeightKind, &WeightEntry),
        row: usize,
        cols: Range<usize>,
    ) {
        let (first, count) = (cols.start / SCALE_GROUP, cols.len().div_ceil(SCALE_GROUP));
        let from = entry.scales.row(row / kind.block[0]);
        if !cols.len().is_multiple_of(LANES * SCALE_GROUP) {
            for half in &mut self.scales {
                half[(count - 1) / LANES * LANES..][..LANES].fill(0.0);
            }
        }
        let [scales, second] = &mut self.scales;
        let (scales, each) = (&mut scales[..count], kind.block[1].div_ceil(SCALE_GROUP));
        match (kind.format, kind.scale_type) {
            (WeightFormat::Mxfp4, _) => {
                for (scale, &exponent) in scales.iter_mut().zip(from.offset(first).slice(count)) {
                    *scale = power_of_two(exponent, 1);
                }
            }
            (WeightFormat::Nvfp4, _) => {
                let scale = |code| from_e4m3(code) * entry.factor / entry.divisor * 0.5;
                let (pairs, last) = from.offset(2 * first).slice(cols.len() / 16).as_chunks();
                for ((scale_0, scale_1), &[low, high]) in scales.iter_mut().zip(second).zip(pairs) {
                    (*scale_0, *scale_1) = (scale(low), scale(high));
                }
                if let &[code] = last {
                    scales[count - 1] = scale(code);
                }
            }
            (_, Some(dtype)) if each == 1 && dtype != DType::U8 => {
                rows::widen(simd, from.offset(first * dtype.size()), dtype, scales);
            }
            (_, dtype) => spread(scales, first, each, |index| match dtype {
                Some(DType::U8) | None => {
                    power_of_two(from.offset(index).pointer::<u8>().read(), 0)
                }
                Some(dtype) => rows::float(from, dtype, index),
            }),
        }
        if kind.has_zero_points {
            let words: Address = entry.zero_points.row(row / 8);
            let zero_point = |index| words.pointer::<u32>().add(index).read() >> (row % 8 * 4) & 15;
            spread(&mut self.lifts[..count], first, each, |index| lift(zero_point(index)));
        }
    }
}

/// Reads the scales of a tile's stored `rows` for `cols`, and returns where each row's are.
#[inline(never)]
pub unsafe fn read_tile<S: Simd>(
    simd: S,
    strip: &Strip<'_>,
    rows: &[usize; TILE],
    cols: Range<usize>,
    to: &mut [RowScales; TILE],
) -> [*const RowScales; TILE] {
    let (kind, entry) = (strip.kind, strip.entry);
    let count = if rows[0] / kind.block[0] == rows[TILE - 1] / kind.block[0] { 1 } else { TILE };
    simd.run(
        #[inline(always)]
        || {
            for (to, &row) in to[..count].iter_mut().zip(rows) {
                to.read(simd, (kind, entry), row, cols.clone());
            }
        },
    );
    std::array::from_fn(|row| &raw const to[row.min(count - 1)])
}

const fn lift(zero_point: u32) -> u32 {
    (15 - zero_point) * 0x0101_0101
}

/// Fills the groups from `first` on with values that each serve `each` groups.
#[inline(always)]
fn spread<T: Copy>(groups: &mut [T], first: usize, each: usize, value: impl Fn(usize) -> T) {
    // Blocks of 128 are the usual ones, and `first` is a multiple of 8.
    if let (4, (fours, [])) = (each, groups.as_chunks_mut::<4>()) {
        return (first / 4..).zip(fours).for_each(|(index, four)| *four = [value(index); 4]);
    } else if each == 1 {
        return (first..).zip(groups).for_each(|(index, group)| *group = value(index));
    }
    for index in first / each..(first + groups.len()).div_ceil(each) {
        let end = groups.len().min((index + 1) * each - first);
        groups[(index * each).saturating_sub(first)..end].fill(value(index));
    }
}

/// A UE8M0, which is 2^(exponent − 127) or NaN, halved `less` times: 0 or 1.
#[inline(always)]
fn power_of_two(exponent: u8, less: u32) -> f32 {
    match u32::from(exponent) {
        255 => f32::NAN,
        exponent if exponent > less => f32::from_bits((exponent - less) << 23),
        subnormal => f32::from_bits(1 << (22 + subnormal - less)),
    }
}

#[inline(always)]
pub const fn from_e4m3(code: u8) -> f32 {
    let (sign, bits) = ((code as u32 & 0x80) << 24, code as u32 & 0x7f);
    let normal = f32::from_bits((bits << 20) + (120 << 23));
    let magnitude = if bits < 8 { bits as f32 / 512.0 } else { normal };
    f32::from_bits(if bits == 0x7f { f32::NAN } else { magnitude }.to_bits() | sign)
}
