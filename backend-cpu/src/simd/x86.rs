#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::x86_64::*;

use super::{MAX_LANES, Simd};

/// Declares a token that exists only where the machine has the features.
macro_rules! token {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        }
    };
}

token!(Avx2: "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");
token!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");

/// The methods that both sets have alike.
macro_rules! common {
    () => {
        #[inline(always)]
        fn run<R>(self, work: impl FnOnce() -> R) -> R {
            // SAFETY: the token proves the features.
            unsafe { Self::enabled(work) }
        }

        #[inline(always)]
        fn end_streaming(self) {
            // SAFETY: every x86-64 has SSE.
            unsafe { _mm_sfence() }
        }

        #[inline(always)]
        fn prefetch(self, line: *const u8) {
            // SAFETY: every x86-64 has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) }
        }
    };
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE: (usize, usize) = (3, 2);
    type Vector = __m256;

    common!();

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        // SAFETY: the token proves the features.
        unsafe { _mm256_set1_ps(x) }
    }

    #[inline(always)]
    fn fused(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: the token proves the features.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn above(self, keys: &[i32; MAX_LANES], bar: i32) -> u16 {
        // SAFETY: the token proves the features, and the keys are two vectors.
        unsafe {
            let (keys, bar) = (keys.as_ptr().cast::<__m256i>(), _mm256_set1_epi32(bar));
            let low = _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_loadu_si256(keys), bar));
            let high =
                _mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_loadu_si256(keys.add(1)), bar));
            (_mm256_movemask_ps(low) | _mm256_movemask_ps(high) << 8) as u16
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> __m256 {
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(
            from.cast(),
        ))))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m256 {
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> __m256 {
        let pairs = _mm256_loadu_si256(from.cast());
        _mm256_castsi256_ps(match second {
            false => _mm256_slli_epi32::<16>(pairs),
            true => _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)),
        })
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, x: __m256) {
        _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x));
    }

    #[inline(always)]
    unsafe fn stream_line(self, from: *const u8, to: *mut u8) {
        let (low, high) =
            (_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast()));
        _mm256_stream_si256(to.cast(), low);
        _mm256_stream_si256(to.add(32).cast(), high);
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE: (usize, usize) = (4, 4);
    type Vector = __m512;

    common!();

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        // SAFETY: the token proves the features.
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn fused(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: the token proves the features.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn above(self, keys: &[i32; MAX_LANES], bar: i32) -> u16 {
        // SAFETY: the token proves the features, and the keys are one vector.
        unsafe {
            _mm512_cmpgt_epi32_mask(_mm512_loadu_epi32(keys.as_ptr()), _mm512_set1_epi32(bar))
        }
    }

    #[inline(always)]
    unsafe fn load_bf16(self, from: *const u16) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
            from.cast(),
        ))))
    }

    #[inline(always)]
    unsafe fn load_f16(self, from: *const u16) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_of_pairs(self, from: *const u16, second: bool) -> __m512 {
        let pairs = _mm512_loadu_si512(from.cast());
        _mm512_castsi512_ps(match second {
            false => _mm512_slli_epi32::<16>(pairs),
            true => _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)),
        })
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16, x: __m512) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x));
    }

    #[inline(always)]
    unsafe fn stream_line(self, from: *const u8, to: *mut u8) {
        _mm512_stream_si512(to.cast(), _mm512_loadu_si512(from.cast()));
    }
}
