#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::Simd;

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    /// # Safety
    ///
    /// The machine has NEON.
    pub unsafe fn assume() -> Self {
        Self(())
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const TILE: (usize, usize) = (3, 2);
    const PANEL_TILE: usize = 4;
    type Vector = float32x4_t;
    type Keys = [i32; 8];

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
    fn keys(self, lanes: [i32; 8]) -> [i32; 8] {
        lanes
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
