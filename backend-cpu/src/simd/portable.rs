#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::array::from_fn;

use moeity_core::{bf16, f16};

use super::Simd;

#[derive(Clone, Copy)]
pub struct Scalar;

impl Simd for Scalar {
    const LANES: usize = 4;
    const TILE: (usize, usize) = (2, 1);
    const PANEL_TILE: usize = 2;
    type Vector = [f32; 4];
    type Keys = [i32; 8];

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> [f32; 4] {
        [x; 4]
    }

    #[inline(always)]
    fn fused(self, a: [f32; 4], b: [f32; 4], c: [f32; 4]) -> [f32; 4] {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    #[inline(always)]
    fn keys(self, lanes: [i32; 8]) -> [i32; 8] {
        lanes
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> [f32; 4] {
        from_fn(|i| bf16::from_bits(*from.add(i)).to_f32())
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> [f32; 4] {
        from_fn(|i| f16::from_bits(*from.add(i)).to_f32())
    }

    #[inline(always)]
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> [f32; 4] {
        from_fn(|i| bf16::from_bits(*from.add(2 * i + usize::from(second))).to_f32())
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, x: [f32; 4]) {
        to.cast::<[u16; 4]>().write(x.map(|x| f16::from_f32(x).to_bits()));
    }
}
