#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::array::from_fn;

use moeity_core::{bf16, f16};

use super::Simd;

/// Plain arrays. With 16 lanes it has the shapes of AVX-512, for tests on machines without that.
#[derive(Clone, Copy)]
pub struct Scalar<const N: usize>;

impl<const N: usize> Simd for Scalar<N> {
    const LANES: usize = N;
    const TILE: (usize, usize) = if N == 16 { (4, 4) } else { (2, 1) };
    const PANEL_TILE: usize = if N == 16 { 4 } else { 2 };
    type Vector = [f32; N];
    type Keys = [i32; 8];

    #[inline(never)]
    fn run<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, x: f32) -> [f32; N] {
        [x; N]
    }

    #[inline(always)]
    fn fused(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    #[inline(always)]
    fn keys(self, lanes: [i32; 8]) -> [i32; 8] {
        lanes
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> [f32; N] {
        from_fn(|i| bf16::from_bits(*from.add(i)).to_f32())
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> [f32; N] {
        from_fn(|i| f16::from_bits(*from.add(i)).to_f32())
    }

    #[inline(always)]
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> [f32; N] {
        from_fn(|i| bf16::from_bits(*from.add(2 * i + usize::from(second))).to_f32())
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, x: [f32; N]) {
        to.cast::<[u16; N]>().write(x.map(|x| f16::from_f32(x).to_bits()));
    }
}
