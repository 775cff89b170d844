//! One decoder for each quantised format: from a chunk's bytes to its codes and scales.
//!
//! # Safety
//!
//! As for [the tiles](super). Each row of a [`Source`] has a whole chunk.
#![expect(unsafe_op_in_unsafe_fn, reason = "the module states the one contract")]

use moeity_core::WeightFormat;
use moeity_core::ops::{DOUBLED_E2M1, IQ4_VALUES};

use super::walk::Source;
use crate::lanes::Lanes;

const NIBBLES: u32 = 0x0f0f_0f0f;

/// What the codes of a format mean. A weight is scale · (code − offset) − minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Coding {
    pub offset: u8,
    /// No code is larger. If this is above 127, the offset is 128.
    pub largest: u8,
    /// Whether each eight columns come as the even ones and then the odd, as nibbles of a word do.
    pub is_shuffled: bool,
    /// Whether a group's second half has a scale of its own.
    pub has_halves: bool,
    pub has_minimums: bool,
    /// Whether the codes are E4M3 instead of integers.
    pub is_float: bool,
}

impl Coding {
    const fn new(offset: u8, largest: u8) -> Self {
        let (is_shuffled, has_halves, has_minimums, is_float) = (false, false, false, false);
        Self { offset, largest, is_shuffled, has_halves, has_minimums, is_float }
    }
}

/// A chunk, with a group of 32 columns in each lane.
#[derive(Clone, Copy)]
pub struct Groups<L> {
    /// Four bytes of each group at a time.
    pub codes: [L; 8],
    /// Of each group's first half, and of its second.
    pub scales: [L; 2],
    pub minimums: L,
}

impl<L: Lanes> Groups<L> {
    #[inline(always)]
    unsafe fn new(codes: [L; 8], scales: L) -> Self {
        Self { codes, scales: [scales; 2], minimums: L::splat(0) }
    }
}

pub trait Format {
    const FORMAT: WeightFormat;
    const CODING: Coding;

    unsafe fn decode<L: Lanes>(source: Source<'_>) -> Groups<L>;
}

/// Evaluates `$body` with `$name` as the [`Format`] of a quantised `WeightFormat`.
macro_rules! with_format {
    ($format:expr, $name:ident => $body:expr) => {
        $crate::multiply::tiles::formats::with_format!(
            $format, $name => $body; Fp8 Mxfp4 Nvfp4 Int4 Q4_0 Q8_0 Q4K Q5K Q6K Iq4Nl Iq4Xs GgufMxfp4
        )
    };
    ($format:expr, $name:ident => $body:expr; $($variant:ident)*) => {
        match $format {
            $(moeity_core::WeightFormat::$variant => {
                type $name = $crate::multiply::tiles::formats::$variant;
                $body
            })*
            other => unreachable!("{other} has no decoder"),
        }
    };
}
pub(super) use with_format;

macro_rules! formats {
    ($($name:ident: $coding:expr, |$source:ident| $body:expr;)*) => {$(
        pub struct $name;

        impl Format for $name {
            const FORMAT: WeightFormat = WeightFormat::$name;
            const CODING: Coding = $coding;

            #[inline(always)]
            unsafe fn decode<L: Lanes>($source: Source<'_>) -> Groups<L> {
                $body
            }
        }
    )*};
}

const E2M1: Coding = Coding::new(12, 24);
const SIGNED: Coding = Coding::new(128, 255);
const E2M1_CODES: [u8; 16] = lifted(DOUBLED_E2M1, E2M1.offset);
const IQ4_CODES: [u8; 16] = lifted(IQ4_VALUES, SIGNED.offset);

formats! {
    Fp8: Coding { is_float: true, ..Coding::new(0, 255) }, |source| {
        Groups::new(bytes(source, 32, 0), source.scales(0))
    };
    Mxfp4: Coding { is_shuffled: true, ..E2M1 }, |source| {
        Groups::new(looked_up(neighbouring_nibbles(source), &E2M1_CODES), source.scales(0))
    };
    Nvfp4: Coding { is_shuffled: true, has_halves: true, ..E2M1 }, |source| {
        let codes = looked_up(neighbouring_nibbles(source), &E2M1_CODES);
        Groups { scales: [source.scales(0), source.scales(1)], ..Groups::new(codes, L::splat(0)) }
    };
    Int4: Coding { is_shuffled: true, ..Coding::new(15, 30) }, |source| {
        let (mut codes, lifts) = (low_nibbles(neighbouring_nibbles::<L>(source)), source.lifts::<L>());
        for codes in &mut codes {
            *codes = *codes + lifts;
        }
        Groups::new(codes, source.scales(0))
    };
    Q4_0: Coding::new(8, 15), |source| {
        Groups::new(low_nibbles(distant_nibbles::<L, 18>(source, 2)), heads::<L, 18>(source).half_to_float())
    };
    Q8_0: SIGNED, |source| {
        let mut codes = bytes::<L>(source, 34, 2);
        for codes in &mut codes {
            *codes = *codes ^ L::splat(0x8080_8080);
        }
        Groups::new(codes, heads::<L, 34>(source).half_to_float())
    };
    Iq4Nl: SIGNED, |source| {
        let codes = looked_up(distant_nibbles::<L, 18>(source, 2), &IQ4_CODES);
        Groups::new(codes, heads::<L, 18>(source).half_to_float())
    };
    GgufMxfp4: E2M1, |source| {
        let codes = looked_up(distant_nibbles::<L, 17>(source, 1), &E2M1_CODES);
        // Half the power, in two factors, since it may be subnormal.
        let exponents = heads::<L, 17>(source);
        let (half, odd) = ((exponents >> 1).masked(127).plus(63), exponents.masked(1));
        Groups::new(codes, (half << 23).float_product((half + odd) << 23))
    };
    Iq4Xs: SIGNED, |source| {
        let (head, nibbles) = (source.word::<L>(0), source.word::<L>(4));
        let low = (nibbles >> L::each([0, 4, 8, 12, 16, 20, 24, 28])).masked(15);
        let high = (head >> L::each([12, 14, 16, 18, 20, 22, 24, 26])).masked(0x30);
        let scales = head.half_to_float().float_product((high | low).plus(-32).to_float());
        Groups::new(looked_up(distant_nibbles::<L, 16>(source, 8), &IQ4_CODES), scales)
    };
    Q4K: Coding { has_minimums: true, ..Coding::new(0, 15) }, |source| {
        if !L::TAKES_ANY_BYTE {
            return with_six_bit_scales(source, paired_groups(source, 16, false));
        }
        // High nibbles stay where they are, and their scales make up for it exactly.
        let groups = with_six_bit_scales::<L>(source, paired_groups(source, 16, true));
        let less = L::each([1.0, 0.0625, 1.0, 0.0625, 1.0, 0.0625, 1.0, 0.0625].map(f32::to_bits));
        Groups { scales: [groups.scales[0].float_product(less); 2], ..groups }
    };
    Q5K: Coding { has_minimums: true, ..Coding::new(0, 31) }, |source| {
        let mut codes = paired_groups::<L>(source, 48, false);
        for (index, codes) in codes.iter_mut().enumerate() {
            let tops = source.word::<L>(16 + 4 * index) >> L::each([0, 1, 2, 3, 4, 5, 6, 7]);
            *codes = *codes | (tops << 4).masked(0x1010_1010);
        }
        with_six_bit_scales(source, codes)
    };
    Q6K: Coding { has_halves: true, ..Coding::new(32, 63) }, |source| {
        let mut codes = [L::splat(0); 8];
        for half in 0..2 {
            let nibbles: [L; 4] = source.pieces(|group| group / 4 * 64 + group % 2 * 32 + 16 * half);
            let pairs: [L; 4] = source.pieces(|group| 128 + group / 4 * 32 + 16 * half);
            for index in 0..4 {
                let low = (nibbles[index] >> L::each([0, 0, 4, 4, 0, 0, 4, 4])).masked(NIBBLES);
                let high = pairs[index] >> L::each([0, 2, 4, 6, 0, 2, 4, 6]);
                codes[4 * half + index] = low | (high << 4).masked(0x3030_3030);
            }
        }
        // The pieces end with the scales, so as not to pass the block's end.
        let [.., both]: [L; 4] = source.pieces(|group| 180 + 2 * group);
        let unit = (source.word::<L>(206) >> 16).half_to_float();
        let first = unit.float_product((both << 24).signed_shr(24).to_float());
        let second = unit.float_product((both << 16).signed_shr(24).to_float());
        Groups { scales: [first, second], ..Groups::new(codes, first) }
    };
}

const fn lifted(values: [i8; 16], offset: u8) -> [u8; 16] {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 16 {
        codes[index] = offset.wrapping_add_signed(values[index]);
        index += 1;
    }
    codes
}

/// The first word of each group, for blocks of `SIZE` bytes.
#[inline(always)]
unsafe fn heads<L: Lanes, const SIZE: usize>(source: Source<'_>) -> L {
    source.strided::<L, SIZE>(0)[0]
}

/// 32 bytes from `start` in each block of `size`.
#[inline(always)]
unsafe fn bytes<L: Lanes>(source: Source<'_>, size: usize, start: usize) -> [L; 8] {
    let [a, b, c, d] = source.pieces(|group| group * size + start);
    let [e, f, g, h] = source.pieces(|group| group * size + start + 16);
    [a, b, c, d, e, f, g, h]
}

/// Byte j of 16 holds columns j and j + 16. The codes still have anything in their high nibbles.
#[inline(always)]
unsafe fn distant_nibbles<L: Lanes, const SIZE: usize>(source: Source<'_>, start: usize) -> [L; 8] {
    let [a, b, c, d] = source.strided::<L, SIZE>(start);
    [a, b, c, d, a >> 4, b >> 4, c >> 4, d >> 4]
}

#[inline(always)]
unsafe fn low_nibbles<L: Lanes>(mut codes: [L; 8]) -> [L; 8] {
    for codes in &mut codes {
        *codes = codes.masked(NIBBLES);
    }
    codes
}

/// Byte j holds columns 2j and 2j + 1, so the codes come out [shuffled](Coding::is_shuffled).
#[inline(always)]
unsafe fn neighbouring_nibbles<L: Lanes>(source: Source<'_>) -> [L; 8] {
    let [a, b, c, d, e, f, g, h] = distant_nibbles::<L, 16>(source, 0);
    [a, e, b, f, c, g, d, h]
}

/// Each 32 bytes hold one group in their low nibbles, and the next in the high ones.
#[inline(always)]
unsafe fn paired_groups<L: Lanes>(source: Source<'_>, start: usize, in_place: bool) -> [L; 8] {
    let (mut codes, places) = ([L::splat(0); 8], [0, 4, 0, 4, 0, 4, 0, 4]);
    let shifts = L::each(if in_place { [0; 8] } else { places });
    let mask = L::each(if in_place { places.map(|place| NIBBLES << place) } else { [NIBBLES; 8] });
    for (index, word) in source.strided::<L, 16>(start).into_iter().enumerate() {
        let [first, second] = word.doubled();
        (codes[index], codes[index + 4]) = (first >> shifts & mask, second >> shifts & mask);
    }
    codes
}

#[inline(always)]
unsafe fn looked_up<L: Lanes>(mut codes: [L; 8], table: &[u8; 16]) -> [L; 8] {
    for codes in &mut codes {
        *codes = codes.lookup(table);
    }
    codes
}

/// The header of Q4_K and Q5_K. The last four groups have their top bits where the first four end.
#[inline(always)]
unsafe fn with_six_bit_scales<L: Lanes>(source: Source<'_>, codes: [L; 8]) -> Groups<L> {
    let shifts = L::each([0, 8, 16, 24, 2, 10, 18, 26]);
    let mask = L::each([63, 63, 63, 63, 0x30, 0x30, 0x30, 0x30]);
    let nibbles = source.word::<L>(12) >> L::each([0, 0, 0, 0, 0, 8, 16, 24]);
    let later = L::each([0, 0, 0, 0, 15, 15, 15, 15]);
    let scales = source.word::<L>(4) >> shifts & mask | nibbles & later;
    let minimums = source.word::<L>(8) >> shifts & mask | nibbles >> 4 & later;
    let [unit, minimum_unit] = L::half_pairs(|row| source.byte(row, 0)).doubled();
    Groups {
        minimums: minimum_unit.float_product(minimums.to_float()),
        ..Groups::new(codes, unit.float_product(scales.to_float()))
    }
}
