#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Lanes, ROW_BYTES, methods, operators};
use crate::simd::Simd;
use crate::simd::arm::Neon;

/// One row in two registers. `DOT` says whether the machine has the dot-product instructions.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pair<const DOT: bool>([uint32x4_t; 2]);

/// Evaluates an expression for each register of some vectors.
macro_rules! both {
    ($($name:ident = $vector:expr),+ => $body:expr) => {
        Pair([{ $(let $name = $vector.0[0];)+ $body }, { $(let $name = $vector.0[1];)+ $body }])
    };
}

operators! {
    impl[const DOT: bool] for Pair<DOT>;
    Add<Self>::add(a, b) = both!(x = a, y = b => vaddq_u32(x, y));
    BitAnd<Self>::bitand(a, b) = both!(x = a, y = b => vandq_u32(x, y));
    BitOr<Self>::bitor(a, b) = both!(x = a, y = b => vorrq_u32(x, y));
    BitXor<Self>::bitxor(a, b) = both!(x = a, y = b => veorq_u32(x, y));
    Shl<u32>::shl(a, bits) = both!(x = a => vshlq_u32(x, vdupq_n_s32(bits as i32)));
    Shr<u32>::shr(a, bits) = both!(x = a => vshlq_u32(x, vdupq_n_s32(-(bits as i32))));
    Shr<Self>::shr(a, bits) =
        both!(x = a, y = bits => vshlq_u32(x, vnegq_s32(vreinterpretq_s32_u32(y))));
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn with_dot_products<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// The intrinsic is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
unsafe fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    sum
}

#[inline(always)]
unsafe fn add_products<const DOT: bool>(
    sum: uint32x4_t,
    a: uint32x4_t,
    b: uint32x4_t,
) -> uint32x4_t {
    let (sum, a, b) =
        (vreinterpretq_s32_u32(sum), vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
    vreinterpretq_u32_s32(if DOT {
        sdot(sum, a, b)
    } else {
        let (low, high) = (vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
        vaddq_s32(sum, vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
    })
}

#[inline(always)]
unsafe fn load(from: *const u8) -> uint32x4_t {
    vreinterpretq_u32_u8(vld1q_u8(from))
}

#[inline(always)]
unsafe fn transposed(from: impl Fn(usize) -> *const u8) -> [uint32x4_t; 4] {
    let (a, b, c, d) = (load(from(0)), load(from(1)), load(from(2)), load(from(3)));
    let (ac, bd) = (vzipq_u32(a, c), vzipq_u32(b, d));
    let (low, high) = (vzipq_u32(ac.0, bd.0), vzipq_u32(ac.1, bd.1));
    [low.0, low.1, high.0, high.1]
}

impl<const DOT: bool> Lanes for Pair<DOT> {
    const ROWS: usize = 1;
    const HELD: usize = 1;
    type Simd = Neon;

    #[inline(always)]
    unsafe fn simd() -> Neon {
        Neon::assume()
    }

    #[inline(always)]
    unsafe fn run<R>(work: impl FnOnce() -> R) -> R {
        if DOT { with_dot_products(work) } else { Self::simd().run(work) }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        Self([vdupq_n_u32(word); 2])
    }

    #[inline(always)]
    unsafe fn repeated(from: *const u8) -> Self {
        Self([load(from), load(from.add(16))])
    }

    #[inline(always)]
    unsafe fn rows(from: impl Fn(usize) -> *const u8) -> Self {
        Self::repeated(from(0))
    }

    #[inline(always)]
    unsafe fn words(from: impl Fn(usize) -> *const u8) -> Self {
        Self::splat(from(0).cast::<u32>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn pieces(from: impl Fn(usize, usize) -> *const u8) -> [Self; 4] {
        let (low, high) = (transposed(|lane| from(0, lane)), transposed(|lane| from(0, lane + 4)));
        std::array::from_fn(|index| Self([low[index], high[index]]))
    }

    methods! {
        fn doubled(self) -> [Self; 2] {
            [both!(x = self => vtrn1q_u32(x, x)), both!(x = self => vtrn2q_u32(x, x))]
        }

        fn signed_shr(self, bits: u32) -> Self {
            let count = vdupq_n_s32(-(bits as i32));
            both!(x = self => vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(x), count)))
        }

        fn lookup(self, table: &[u8; 16]) -> Self {
            let table = vld1q_u8(table.as_ptr());
            let nibbles = self.masked(0x0f0f_0f0f);
            both!(x = nibbles => vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(x))))
        }

        fn to_float(self) -> Self {
            both!(x = self => vreinterpretq_u32_f32(vcvtq_f32_s32(vreinterpretq_s32_u32(x))))
        }

        fn half_to_float(self) -> Self {
            both!(x = self => {
                let halves = vmovn_u32(x);
                vreinterpretq_u32_f32(Self::simd().load_f16((&raw const halves).cast()))
            })
        }

        fn float_product(self, other: Self) -> Self {
            let float = vreinterpretq_f32_u32;
            both!(x = self, y = other => vreinterpretq_u32_f32(vmulq_f32(float(x), float(y))))
        }

        fn float_fused(self, other: Self, sum: Self) -> Self {
            let float = vreinterpretq_f32_u32;
            both!(x = self, y = other, z = sum => {
                vreinterpretq_u32_f32(vfmaq_f32(float(z), float(x), float(y)))
            })
        }
    }

    #[inline(always)]
    unsafe fn dot(start: Self, codes: &[Self], largest: u8, inputs: *const u8) -> Self {
        let is_signed = largest > 127;
        let mut sum = if is_signed { Self::splat(0) } else { start };
        for (index, &codes) in codes.iter().enumerate() {
            let codes = if is_signed { codes ^ Self::splat(0x8080_8080) } else { codes };
            let input = Self::repeated(inputs.add(index * ROW_BYTES));
            sum = both!(z = sum, x = codes, y = input => add_products::<DOT>(z, x, y));
        }
        sum
    }
}
