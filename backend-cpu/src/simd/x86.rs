#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::x86_64::*;

use super::{Keys, MAX_LANES, Simd};

/// Declares a token that exists only where the machine has the features.
macro_rules! token {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some(Self(()))
            }

            /// # Safety
            ///
            /// The machine has the features.
            #[allow(dead_code, reason = "only some sets are asked for so")]
            pub unsafe fn assume() -> Self {
                Self(())
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            pub fn enabled<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        }
    };
}

token!(Avx2: "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");
token!(Avx512: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");
token!(Avx512Vnni: "avx512vbmi", "avx512vnni", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");
token!(Avx512Bf16: "avx512bf16", "avx512vbmi", "avx512vnni", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "fma", "f16c", "bmi1", "bmi2", "popcnt");

/// The methods that both sets have alike.
macro_rules! common {
    () => {
        type Keys = Integers;

        #[inline(always)]
        fn keys(self, lanes: [i32; 8]) -> Integers {
            // SAFETY: the token proves the features, and the lanes are one vector.
            Integers(unsafe { _mm256_loadu_si256(lanes.as_ptr().cast()) })
        }

        #[inline(always)]
        fn fold_each<const N: usize>(self, sums: &[[f32; MAX_LANES]; N]) -> [f32; N] {
            // SAFETY: the token proves the features.
            unsafe { fold_each(sums) }
        }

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

        #[inline(always)]
        fn prefetch_near(self, line: *const u8) {
            // SAFETY: as above.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
        }
    };
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE: (usize, usize) = (3, 2);
    const PANEL_TILE: usize = 2;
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
    unsafe fn store_pairs(self, to: *mut u16, [first, second]: [__m256; 2]) {
        let (first, second) = (_mm256_srli_epi32::<16>(to_bf16(first)), to_bf16(second));
        _mm256_storeu_si256(to.cast(), _mm256_blend_epi16::<0xaa>(first, second));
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
    const PANEL_TILE: usize = 4;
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
    unsafe fn store_pairs(self, to: *mut u16, [first, second]: [__m512; 2]) {
        let lower = [_mm512_castps512_ps256(first), _mm512_castps512_ps256(second)];
        let upper = [_mm512_extractf32x8_ps::<1>(first), _mm512_extractf32x8_ps::<1>(second)];
        Avx2(()).store_pairs(to, lower);
        Avx2(()).store_pairs(to.add(2 * Avx2::LANES), upper);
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

/// [`super::to_bf16`] of each lane. Needs AVX2.
#[inline(always)]
unsafe fn to_bf16(x: __m256) -> __m256i {
    let (bits, is_nan) = (_mm256_castps_si256(x), _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x));
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0_0000), _mm256_castps_si256(is_nan))
}

/// Needs AVX2.
#[inline(always)]
unsafe fn fold_each<const N: usize>(sums: &[[f32; MAX_LANES]; N]) -> [f32; N] {
    const { assert!(N <= 8) };
    let mut eights = [_mm256_setzero_ps(); 8];
    for (eight, sums) in eights.iter_mut().zip(sums) {
        *eight = _mm256_add_ps(_mm256_loadu_ps(sums.as_ptr()), _mm256_loadu_ps(sums[8..].as_ptr()));
    }
    let totals = fold_eights(eights);
    std::array::from_fn(|i| totals[i])
}

/// The fold of each vector. Each level adds the halves of two vectors' sums at once. Needs AVX2.
#[inline(always)]
pub unsafe fn fold_eights(eights: [__m256; 8]) -> [f32; 8] {
    let mut fours = [_mm256_setzero_ps(); 4];
    for (i, four) in fours.iter_mut().enumerate() {
        let (a, b) = (eights[i], eights[i + 4]);
        *four = _mm256_add_ps(_mm256_blend_ps::<0xf0>(a, b), _mm256_permute2f128_ps::<0x21>(a, b));
    }
    let mut twos = [_mm256_setzero_ps(); 2];
    for (two, &[a, b]) in twos.iter_mut().zip(fours.as_chunks().0) {
        *two = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(a, b), _mm256_shuffle_ps::<0xee>(a, b));
    }
    let mut totals = [0.0; 8];
    _mm256_storeu_ps(totals.as_mut_ptr(), _mm256_hadd_ps(twos[0], twos[1]));
    totals
}

/// Only a token makes one, so it proves AVX2 too.
#[derive(Clone, Copy)]
pub struct Integers(__m256i);

macro_rules! lane_by_lane {
    ($($method:ident = $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            // SAFETY: `self` proves the feature.
            Self(unsafe { $intrinsic(self.0, other.0) })
        }
    )*};
}

impl Keys for Integers {
    lane_by_lane!(min = _mm256_min_epi32, max = _mm256_max_epi32, or = _mm256_or_si256);
    lane_by_lane!(sub = _mm256_sub_epi32, above = _mm256_cmpgt_epi32);

    #[inline(always)]
    fn lanes(self) -> [i32; 8] {
        // SAFETY: a vector is just its integers.
        unsafe { std::mem::transmute(self.0) }
    }

    #[inline(always)]
    fn signs(self) -> u8 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm256_movemask_ps(_mm256_castsi256_ps(self.0)) as u8 }
    }

    #[inline(always)]
    fn unzip(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves the feature.
        unsafe {
            let (a, b) = (_mm256_castsi256_ps(self.0), _mm256_castsi256_ps(other.0));
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b));
            [Self(_mm256_castps_si256(even)), Self(_mm256_castps_si256(odd))]
        }
    }

    #[inline(always)]
    fn halves(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves the feature.
        unsafe {
            [
                Self(_mm256_permute2x128_si256::<0x20>(self.0, other.0)),
                Self(_mm256_permute2x128_si256::<0x31>(self.0, other.0)),
            ]
        }
    }
}
