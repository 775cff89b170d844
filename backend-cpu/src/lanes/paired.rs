//! Two rows in a vector, as in AVX-512, so that any machine can test the kernels in that shape.
#![expect(unsafe_op_in_unsafe_fn, reason = "each body passes the trait's one contract on")]

use std::array::from_fn;

use super::portable::Portable;
use super::{Lanes, operators};
use crate::simd::Scalar;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Paired([Portable; 2]);

/// Evaluates `$body` for each `$row`.
macro_rules! each {
    (|$row:pat_param| $body:expr) => {
        Self(from_fn(|$row| $body))
    };
}

operators! {
    impl for Paired;
    Add<Self>::add(a, b) = each!(|row| a.0[row] + b.0[row]);
    BitAnd<Self>::bitand(a, b) = each!(|row| a.0[row] & b.0[row]);
    BitOr<Self>::bitor(a, b) = each!(|row| a.0[row] | b.0[row]);
    BitXor<Self>::bitxor(a, b) = each!(|row| a.0[row] ^ b.0[row]);
    Shl<u32>::shl(a, bits) = each!(|row| a.0[row] << bits);
    Shr<u32>::shr(a, bits) = each!(|row| a.0[row] >> bits);
    Shr<Self>::shr(a, bits) = each!(|row| a.0[row] >> bits.0[row]);
}

impl Lanes for Paired {
    const ROWS: usize = 2;
    const HELD: usize = 2;
    type Simd = Scalar<16>;

    unsafe fn simd() -> Scalar<16> {
        Scalar
    }

    unsafe fn splat(word: u32) -> Self {
        each!(|_| Portable::splat(word))
    }

    unsafe fn repeated(from: *const u8) -> Self {
        each!(|_| Portable::repeated(from))
    }

    unsafe fn rows(from: impl Fn(usize) -> *const u8) -> Self {
        each!(|row| Portable::repeated(from(row)))
    }

    unsafe fn words(from: impl Fn(usize) -> *const u8) -> Self {
        each!(|row| Portable::words(|_| from(row)))
    }

    unsafe fn pieces(from: impl Fn(usize, usize) -> *const u8) -> [Self; 4] {
        let rows = [0, 1].map(|row| Portable::pieces(|_, lane| from(row, lane)));
        from_fn(|index| each!(|row| rows[row][index]))
    }

    fn doubled(self) -> [Self; 2] {
        from_fn(|odd| each!(|row| self.0[row].doubled()[odd]))
    }

    fn signed_shr(self, bits: u32) -> Self {
        each!(|row| self.0[row].signed_shr(bits))
    }

    fn lookup(self, table: &[u8; 16]) -> Self {
        each!(|row| self.0[row].lookup(table))
    }

    fn to_float(self) -> Self {
        Self(self.0.map(Portable::to_float))
    }

    fn half_to_float(self) -> Self {
        Self(self.0.map(Portable::half_to_float))
    }

    fn float_product(self, other: Self) -> Self {
        each!(|row| self.0[row].float_product(other.0[row]))
    }

    fn float_fused(self, other: Self, sum: Self) -> Self {
        each!(|row| self.0[row].float_fused(other.0[row], sum.0[row]))
    }

    unsafe fn dot(start: Self, codes: &[Self], largest: u8, inputs: *const u8) -> Self {
        each!(|row| {
            let own: [_; 8] = from_fn(|step| codes[step % codes.len()].0[row]);
            Portable::dot(start.0[row], &own[..codes.len()], largest, inputs)
        })
    }
}
