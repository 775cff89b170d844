#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::array::from_fn;

use moeity_core::f16;

use super::{LANES, Lanes, ROW_BYTES, operators};
use crate::simd::Scalar;

/// A plain array. Its longer methods are not inlined, which spares the compiler more than it costs.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Portable([u32; LANES]);

impl Portable {
    #[inline]
    fn zip(self, other: Self, both: impl Fn(u32, u32) -> u32) -> Self {
        Self(from_fn(|lane| both(self.0[lane], other.0[lane])))
    }

    #[inline(never)]
    unsafe fn transposed(from: [*const u8; LANES]) -> [Self; 4] {
        let word = |at: *const u8, index: usize| {
            u32::from_le_bytes(at.add(4 * index).cast::<[u8; 4]>().read())
        };
        from_fn(|index| Self(from.map(|at| word(at, index))))
    }
}

operators! {
    impl for Portable;
    Add<Self>::add(a, b) = a.zip(b, u32::wrapping_add);
    BitAnd<Self>::bitand(a, b) = a.zip(b, |a, b| a & b);
    BitOr<Self>::bitor(a, b) = a.zip(b, |a, b| a | b);
    BitXor<Self>::bitxor(a, b) = a.zip(b, |a, b| a ^ b);
    Shl<u32>::shl(a, bits) = Self(a.0.map(|a| a << bits));
    Shr<u32>::shr(a, bits) = Self(a.0.map(|a| a >> bits));
    Shr<Self>::shr(a, bits) = a.zip(bits, |a, bits| a >> bits);
}

impl Lanes for Portable {
    const ROWS: usize = 1;
    const HELD: usize = 1;
    type Simd = Scalar<4>;

    unsafe fn simd() -> Scalar<4> {
        Scalar
    }

    unsafe fn splat(word: u32) -> Self {
        Self([word; LANES])
    }

    unsafe fn repeated(from: *const u8) -> Self {
        from.cast::<Self>().read_unaligned()
    }

    unsafe fn rows(from: impl Fn(usize) -> *const u8) -> Self {
        Self::repeated(from(0))
    }

    unsafe fn words(from: impl Fn(usize) -> *const u8) -> Self {
        Self::splat(u32::from_le_bytes(from(0).cast::<[u8; 4]>().read()))
    }

    unsafe fn pieces(from: impl Fn(usize, usize) -> *const u8) -> [Self; 4] {
        Self::transposed(from_fn(|lane| from(0, lane)))
    }

    fn doubled(self) -> [Self; 2] {
        from_fn(|odd| Self(from_fn(|lane| self.0[lane & !1 | odd])))
    }

    fn signed_shr(self, bits: u32) -> Self {
        Self(self.0.map(|word| (word as i32 >> bits) as u32))
    }

    #[inline(never)]
    fn lookup(self, table: &[u8; 16]) -> Self {
        let entry = |byte: u8| table[usize::from(byte & 15)];
        Self(self.0.map(|word| u32::from_le_bytes(word.to_le_bytes().map(entry))))
    }

    fn to_float(self) -> Self {
        Self(self.0.map(|word| (word as i32 as f32).to_bits()))
    }

    #[inline(never)]
    fn half_to_float(self) -> Self {
        Self(self.0.map(|word| f16::from_bits(word as u16).to_f32().to_bits()))
    }

    fn float_product(self, other: Self) -> Self {
        self.zip(other, |a, b| (f32::from_bits(a) * f32::from_bits(b)).to_bits())
    }

    #[inline(never)]
    fn float_fused(self, other: Self, sum: Self) -> Self {
        let [a, b, sum] = [self, other, sum].map(|it| it.0.map(f32::from_bits));
        Self(from_fn(|lane| a[lane].mul_add(b[lane], sum[lane]).to_bits()))
    }

    #[inline(never)]
    unsafe fn dot(start: Self, codes: &[Self], _: u8, inputs: *const u8) -> Self {
        let products = |codes: u32, inputs: u32| {
            let pairs = codes.to_le_bytes().into_iter().zip(inputs.to_le_bytes());
            pairs.map(|(code, input)| i32::from(code) * i32::from(input as i8)).sum::<i32>() as u32
        };
        let step = |sum: Self, (index, codes): (usize, &Self)| {
            sum + codes.zip(Self::repeated(inputs.add(index * ROW_BYTES)), products)
        };
        codes.iter().enumerate().fold(start, step)
    }
}
