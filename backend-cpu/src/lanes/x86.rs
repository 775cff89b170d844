#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Lanes, ROW_BYTES, methods, operators};
use crate::simd::x86::{Avx2, Avx512, Avx512Vnni, fold_eights};

/// One row, in AVX2.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ymm(__m256i);

/// Two rows, in AVX-512 with VNNI.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Zmm(pub __m512i);

operators! {
    impl for Ymm;
    Add<Self>::add(a, b) = Self(_mm256_add_epi32(a.0, b.0));
    BitAnd<Self>::bitand(a, b) = Self(_mm256_and_si256(a.0, b.0));
    BitOr<Self>::bitor(a, b) = Self(_mm256_or_si256(a.0, b.0));
    BitXor<Self>::bitxor(a, b) = Self(_mm256_xor_si256(a.0, b.0));
    Shl<u32>::shl(a, bits) = Self(_mm256_sllv_epi32(a.0, Self::splat(bits).0));
    Shr<u32>::shr(a, bits) = a >> Self::splat(bits);
    Shr<Self>::shr(a, bits) = Self(_mm256_srlv_epi32(a.0, bits.0));
}

operators! {
    impl for Zmm;
    Add<Self>::add(a, b) = Self(_mm512_add_epi32(a.0, b.0));
    BitAnd<Self>::bitand(a, b) = Self(_mm512_and_si512(a.0, b.0));
    BitOr<Self>::bitor(a, b) = Self(_mm512_or_si512(a.0, b.0));
    BitXor<Self>::bitxor(a, b) = Self(_mm512_xor_si512(a.0, b.0));
    Shl<u32>::shl(a, bits) = Self(_mm512_sllv_epi32(a.0, Self::splat(bits).0));
    Shr<u32>::shr(a, bits) = a >> Self::splat(bits);
    Shr<Self>::shr(a, bits) = Self(_mm512_srlv_epi32(a.0, bits.0));
}

/// Transposes four vectors within each of their 128-bit parts.
macro_rules! transpose {
    ($vectors:expr, $low32:ident, $high32:ident, $low64:ident, $high64:ident) => {{
        let [a, b, c, d] = $vectors;
        let (ab, cd) = ([$low32(a, b), $high32(a, b)], [$low32(c, d), $high32(c, d)]);
        [
            Self($low64(ab[0], cd[0])),
            Self($high64(ab[0], cd[0])),
            Self($low64(ab[1], cd[1])),
            Self($high64(ab[1], cd[1])),
        ]
    }};
}

impl Ymm {
    #[inline(always)]
    unsafe fn floats(self) -> __m256 {
        _mm256_castsi256_ps(self.0)
    }

    #[inline(always)]
    unsafe fn of_floats(floats: __m256) -> Self {
        Self(_mm256_castps_si256(floats))
    }
}

impl Lanes for Ymm {
    const ROWS: usize = 1;
    const HELD: usize = 1;
    type Simd = Avx2;

    #[inline(always)]
    unsafe fn simd() -> Avx2 {
        Avx2::assume()
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        Self(_mm256_set1_epi32(word as i32))
    }

    #[inline(always)]
    unsafe fn repeated(from: *const u8) -> Self {
        Self(_mm256_loadu_si256(from.cast()))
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
        let mut loaded = [_mm256_setzero_si256(); 4];
        for (lane, loaded) in loaded.iter_mut().enumerate() {
            *loaded = _mm256_loadu2_m128i(from(0, lane + 4).cast(), from(0, lane).cast());
        }
        transpose!(
            loaded,
            _mm256_unpacklo_epi32,
            _mm256_unpackhi_epi32,
            _mm256_unpacklo_epi64,
            _mm256_unpackhi_epi64
        )
    }

    methods! {
        fn doubled(self) -> [Self; 2] {
            [Self(_mm256_shuffle_epi32::<0xa0>(self.0)), Self(_mm256_shuffle_epi32::<0xf5>(self.0))]
        }

        fn signed_shr(self, bits: u32) -> Self {
            Self(_mm256_srav_epi32(self.0, Self::splat(bits).0))
        }

        fn lookup(self, table: &[u8; 16]) -> Self {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            Self(_mm256_shuffle_epi8(table, self.0))
        }

        fn to_float(self) -> Self {
            Self::of_floats(_mm256_cvtepi32_ps(self.0))
        }

        fn half_to_float(self) -> Self {
            let words = self.masked(0xffff).0;
            let (low, high) = (_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
            Self::of_floats(_mm256_cvtph_ps(_mm_packus_epi32(low, high)))
        }

        fn float_product(self, other: Self) -> Self {
            Self::of_floats(_mm256_mul_ps(self.floats(), other.floats()))
        }

        fn float_fused(self, other: Self, sum: Self) -> Self {
            Self::of_floats(_mm256_fmadd_ps(self.floats(), other.floats(), sum.floats()))
        }
    }

    /// Pairs of products are added up in 16 bits for as many steps as cannot overflow.
    #[inline(always)]
    unsafe fn dot(start: Self, codes: &[Self], largest: u8, inputs: *const u8) -> Self {
        let is_signed = largest > 127;
        let steps = (i16::MAX as usize / (2 * 127 * usize::from(largest))).clamp(1, codes.len());
        let (mut sum, mut pairs) =
            (if is_signed { Self::splat(0) } else { start }, Self::splat(0).0);
        for (index, &codes) in codes.iter().enumerate() {
            let (mut codes, mut input) = (codes.0, Self::repeated(inputs.add(index * ROW_BYTES)).0);
            if is_signed {
                let signed = _mm256_xor_si256(codes, _mm256_set1_epi8(i8::MIN));
                (codes, input) = (_mm256_abs_epi8(signed), _mm256_sign_epi8(input, signed));
            }
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(codes, input));
            if (index + 1).is_multiple_of(1 << steps.ilog2()) {
                sum = sum + Self(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                pairs = _mm256_setzero_si256();
            }
        }
        sum
    }

    #[inline(always)]
    unsafe fn fold_rows(sums: &[[f32; LANES]; 8]) -> [f32; 8] {
        fold_eights(transmute::<[[f32; LANES]; 8], [__m256; 8]>(*sums))
    }
}

impl Zmm {
    #[inline(always)]
    pub unsafe fn floats(self) -> __m512 {
        _mm512_castsi512_ps(self.0)
    }

    #[inline(always)]
    pub unsafe fn of_floats(floats: __m512) -> Self {
        Self(_mm512_castps_si512(floats))
    }

    #[inline(always)]
    unsafe fn join(first: Ymm, second: Ymm) -> Self {
        Self(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(first.0), second.0))
    }
}

impl Lanes for Zmm {
    const ROWS: usize = 2;
    const HELD: usize = 2;
    type Simd = Avx512;

    #[inline(always)]
    unsafe fn simd() -> Avx512 {
        Avx512::assume()
    }

    #[inline(always)]
    unsafe fn run<R>(work: impl FnOnce() -> R) -> R {
        Avx512Vnni::enabled(work)
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        Self(_mm512_set1_epi32(word as i32))
    }

    #[inline(always)]
    unsafe fn repeated(from: *const u8) -> Self {
        Self(_mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast())))
    }

    #[inline(always)]
    unsafe fn rows(from: impl Fn(usize) -> *const u8) -> Self {
        Self::join(Ymm::repeated(from(0)), Ymm::repeated(from(1)))
    }

    #[inline(always)]
    unsafe fn words(from: impl Fn(usize) -> *const u8) -> Self {
        let word = |row| from(row).cast::<i32>().read_unaligned();
        Self(_mm512_mask_set1_epi32(_mm512_set1_epi32(word(0)), 0xff00, word(1)))
    }

    #[inline(always)]
    unsafe fn pieces(from: impl Fn(usize, usize) -> *const u8) -> [Self; 4] {
        let mut loaded = [_mm512_setzero_si512(); 4];
        for (lane, loaded) in loaded.iter_mut().enumerate() {
            let first = Ymm(_mm256_loadu2_m128i(from(0, lane + 4).cast(), from(0, lane).cast()));
            let second = Ymm(_mm256_loadu2_m128i(from(1, lane + 4).cast(), from(1, lane).cast()));
            *loaded = Self::join(first, second).0;
        }
        transpose!(
            loaded,
            _mm512_unpacklo_epi32,
            _mm512_unpackhi_epi32,
            _mm512_unpacklo_epi64,
            _mm512_unpackhi_epi64
        )
    }

    methods! {
        fn doubled(self) -> [Self; 2] {
            [Self(_mm512_shuffle_epi32::<0xa0>(self.0)), Self(_mm512_shuffle_epi32::<0xf5>(self.0))]
        }

        fn signed_shr(self, bits: u32) -> Self {
            Self(_mm512_srav_epi32(self.0, Self::splat(bits).0))
        }

        fn lookup(self, table: &[u8; 16]) -> Self {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            Self(_mm512_shuffle_epi8(table, self.0))
        }

        fn to_float(self) -> Self {
            Self::of_floats(_mm512_cvtepi32_ps(self.0))
        }

        fn half_to_float(self) -> Self {
            Self::of_floats(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0)))
        }

        fn float_product(self, other: Self) -> Self {
            Self::of_floats(_mm512_mul_ps(self.floats(), other.floats()))
        }

        fn float_fused(self, other: Self, sum: Self) -> Self {
            Self::of_floats(_mm512_fmadd_ps(self.floats(), other.floats(), sum.floats()))
        }
    }

    #[inline(always)]
    unsafe fn dot(start: Self, codes: &[Self], _: u8, inputs: *const u8) -> Self {
        let mut sum = start.0;
        for (index, codes) in codes.iter().enumerate() {
            sum =
                _mm512_dpbusd_epi32(sum, codes.0, Self::repeated(inputs.add(index * ROW_BYTES)).0);
        }
        Self(sum)
    }

    #[inline(always)]
    unsafe fn fold_rows(sums: &[[f32; LANES]; 8]) -> [f32; 8] {
        Ymm::fold_rows(sums)
    }
}
