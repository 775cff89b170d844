//! The vectors of the tile kernels: eight 32-bit lanes for each of one or two weight rows.
//!
//! Eight lanes a row on every instruction set give a sum the same order on all of them.
//!
//! # Safety
//!
//! Only a machine that has the instruction set may make a vector, and so having one proves it.
//! Pointers lead to as many bytes as a function names, with any alignment.

#[cfg(target_arch = "aarch64")]
pub mod arm;
#[cfg(test)]
pub mod paired;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

use std::ops::{Add, BitAnd, BitOr, BitXor, Shl, Shr};

use moeity_core::math::fold;

use crate::simd::Simd;

/// The lanes of one row.
pub const LANES: usize = 8;
/// The bytes of those lanes.
pub const ROW_BYTES: usize = 4 * LANES;

/// Operators take the lanes as u32, and wrap. Methods named for floats take their bits as f32.
pub trait Lanes:
    Copy
    + 'static
    + Add<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
    + Shr<Self, Output = Self>
{
    /// The rows in a vector.
    const ROWS: usize;
    /// How many sets of eight vectors fit in the registers: 1 or 2.
    const HELD: usize;
    /// Whether [`Self::dot`] is as fast for any `largest`, and never takes codes as signed.
    const TAKES_ANY_BYTE: bool = false;
    /// The same instruction set, for work along one row.
    type Simd: Simd;

    unsafe fn simd() -> Self::Simd;

    /// Runs `work` compiled for this set. Only what is inlined into it is.
    #[inline(always)]
    unsafe fn run<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: the caller's promise.
        unsafe { Self::simd() }.run(work)
    }

    unsafe fn splat(word: u32) -> Self;
    /// The same [`ROW_BYTES`] in every row.
    unsafe fn repeated(from: *const u8) -> Self;
    /// [`ROW_BYTES`] for each row.
    unsafe fn rows(from: impl Fn(usize) -> *const u8) -> Self;
    /// Four bytes for each row, in all its lanes.
    unsafe fn words(from: impl Fn(usize) -> *const u8) -> Self;
    /// Two f16 for each row: the first as a float in its even lanes, and the second in the odd ones.
    #[inline(always)]
    unsafe fn half_pairs(from: impl Fn(usize) -> *const u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::words(from) >> Self::each([0, 16, 0, 16, 0, 16, 0, 16]) }.half_to_float()
    }
    /// Sixteen bytes for each row and lane. Vector i has the ith word of each.
    unsafe fn pieces(from: impl Fn(usize, usize) -> *const u8) -> [Self; 4];

    /// The [`Self::pieces`] that lie `STRIDE` bytes apart in each row.
    #[inline(always)]
    unsafe fn strided<const STRIDE: usize>(from: impl Fn(usize) -> *const u8) -> [Self; 4] {
        // SAFETY: the caller's promise.
        unsafe { Self::pieces(|row, lane| from(row).add(lane * STRIDE)) }
    }

    /// Each even lane twice, and each odd lane twice.
    fn doubled(self) -> [Self; 2];
    /// Shifts right as i32.
    fn signed_shr(self, bits: u32) -> Self;
    /// Replaces each byte by the entry that its low nibble names.
    fn lookup(self, table: &[u8; 16]) -> Self;

    /// From i32.
    fn to_float(self) -> Self;
    /// From the f16 in the low half.
    fn half_to_float(self) -> Self;
    fn float_product(self, other: Self) -> Self;
    /// `self · other + sum`, rounded once.
    fn float_fused(self, other: Self, sum: Self) -> Self;

    /// `start` plus, in each lane, the products of the bytes of `codes`, each at most `largest`, with
    /// the i8 of as many [repeated](Self::repeated) `inputs`.
    ///
    /// If `largest` is above 127, `start` must be −128 times the sum of the inputs. An instruction
    /// set may then take the codes as signed instead.
    unsafe fn dot(start: Self, codes: &[Self], largest: u8, inputs: *const u8) -> Self;

    /// The [`Self::dot`] of each of [`Self::HELD`] sets of `codes` with input rows `stride` apart.
    #[inline(always)]
    unsafe fn dots(
        sums: &mut [[Self; 2]],
        (codes, largest): ([&[Self]; 2], u8),
        (inputs, stride): (*const u8, usize),
    ) {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (sum, codes) in sums[..Self::HELD].iter_mut().zip(codes) {
                // SAFETY: the caller's promise.
                *sum = unsafe { Self::dot(*sum, codes, largest, inputs.add(row * stride)) };
            }
        }
    }

    /// The [`fold`] of each of eight rows.
    #[inline(always)]
    unsafe fn fold_rows(sums: &[[f32; LANES]; 8]) -> [f32; 8] {
        sums.map(fold)
    }

    /// A constant for each lane, the same in every row.
    #[inline(always)]
    unsafe fn each(words: [u32; LANES]) -> Self {
        // SAFETY: the caller's promise, and the array is one row.
        unsafe { Self::repeated(words.as_ptr().cast()) }
    }

    /// Only the bits of `mask`.
    #[inline(always)]
    fn masked(self, mask: u32) -> Self {
        // SAFETY: `self` proves the instruction set.
        self & unsafe { Self::splat(mask) }
    }

    #[inline(always)]
    fn plus(self, number: i32) -> Self {
        // SAFETY: `self` proves the instruction set.
        self + unsafe { Self::splat(number as u32) }
    }
}

/// Implements the operators of [`Lanes`]. Each body is sound because its operand proves the set.
macro_rules! operators {
    (impl$([$($generics:tt)*])? for $vector:ty;) => {};
    (
        impl$([$($generics:tt)*])? for $vector:ty;
        $trait:ident<$other:ty>::$method:ident($a:ident, $b:ident) = $body:expr;
        $($rest:tt)*
    ) => {
        impl$(<$($generics)*>)? std::ops::$trait<$other> for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $b: $other) -> Self {
                let $a = self;
                // SAFETY: `self` proves the instruction set.
                #[allow(unused_unsafe, reason = "plain arrays need none")]
                unsafe { $body }
            }
        }
        $crate::lanes::operators! { impl$([$($generics)*])? for $vector; $($rest)* }
    };
}
use operators;

/// Declares methods of a vector, which proves the instruction set that their bodies use.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(fn $name:ident($self:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: $type)*) -> $result {
            // SAFETY: `self` proves the instruction set.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use methods;
