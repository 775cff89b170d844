#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE: (usize, usize) = (3, 2);
    type Vector = float32x4_t;

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> float32x4_t {
        // SAFETY: the token proves the feature.
        unsafe { vdupq_n_f32(x) }
    }

    #[inline(always)]
    fn fused(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: the token proves the feature.
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn above(self, keys: &[i32; MAX_LANES], bar: i32) -> u16 {
        // SAFETY: the token proves the feature, and each load is of a whole array.
        unsafe {
            let (bar, mut bits) = (vdupq_n_s32(bar), vld1q_u32([1, 2, 4, 8].as_ptr()));
            let mut found = vdupq_n_u32(0);
            for four in keys.as_chunks::<4>().0 {
                found = vorrq_u32(found, vandq_u32(vcgtq_s32(vld1q_s32(four.as_ptr()), bar), bits));
                bits = vshlq_n_u32::<4>(bits);
            }
            vaddvq_u32(found) as u16
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> float32x4_t {
        vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from)))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> float32x4_t {
        let wide;
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) wide, in(vreg) vld1_u16(from), options(pure, nomem, nostack));
        wide
    }

    #[inline(always)]
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> float32x4_t {
        let (pairs, zeros) = (vld1q_u16(from), vdupq_n_u16(0));
        vreinterpretq_f32_u16(if second {
            vtrn2q_u16(zeros, pairs)
        } else {
            vtrn1q_u16(zeros, pairs)
        })
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, x: float32x4_t) {
        let narrow: uint16x4_t;
        asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) narrow, in(vreg) x, options(pure, nomem, nostack));
        vst1_u16(to, narrow);
    }

    #[inline(always)]
    fn prefetch(self, line: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags))
        }
    }
}
