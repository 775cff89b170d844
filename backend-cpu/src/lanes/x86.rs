#![expect(unsafe_op_in_unsafe_fn, reason = "each body is an access under the trait's one contract")]

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{LANES, Lanes, ROW_BYTES, methods, operators};
use crate::simd::x86::{Avx2, Avx512, Avx512Vnni, fold_eights};

/// One row, in AVX2.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ymm(__m256i);

/// Two rows, in AVX-512 with VNNI and VBMI.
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
    unsafe fn half_pairs(from: impl Fn(usize) -> *const u8) -> Self {
        Self::of_floats(_mm256_cvtph_ps(_mm256_castsi256_si128(Self::words(from).0)))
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
            Self(_mm256_shuffle_epi8(table, self.masked(0x0f0f_0f0f).0))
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

/// For the two words from byte `first` of eight pieces that lie `stride` apart: where to load two
/// registers, neither past the pieces, and where each byte of the words then is.
const fn windows(stride: usize, first: usize) -> ([usize; 2], [u8; 64]) {
    let starts = if stride == 16 { [0, 64] } else { [first, 7 * stride + first + 8 - 64] };
    let (mut order, mut index) = ([0; 64], 0);
    while index < 64 {
        let (word, lane) = (index / 32, index / 4 % LANES);
        let byte = lane * stride + first + 4 * word + index % 4;
        order[index] = (byte + lane / 4 * 64).wrapping_sub(starts[lane / 4]) as u8;
        index += 1;
    }
    (starts, order)
}

impl Lanes for Zmm {
    const ROWS: usize = 2;
    const HELD: usize = 2;
    const TAKES_ANY_BYTE: bool = true;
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
    unsafe fn half_pairs(from: impl Fn(usize) -> *const u8) -> Self {
        let (first, second) = (Ymm::words(|_| from(0)), Ymm::words(|_| from(1)));
        Self::of_floats(_mm512_cvtph_ps(_mm256_blend_epi32::<0xf0>(first.0, second.0)))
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

    /// Two words of four pieces fit in a register, so one permutation picks them from a whole row.
    #[inline(always)]
    unsafe fn strided<const STRIDE: usize>(from: impl Fn(usize) -> *const u8) -> [Self; 4] {
        if 3 * STRIDE + 8 > 64 {
            return Self::pieces(|row, lane| from(row).add(lane * STRIDE));
        }
        let mut words = [Self::splat(0); 4];
        for (pair, ([low, high], order)) in
            const { [windows(STRIDE, 0), windows(STRIDE, 8)] }.into_iter().enumerate()
        {
            let mut rows = [_mm512_setzero_si512(); 2];
            for (row, picked) in rows.iter_mut().enumerate() {
                let (low, high) = (from(row).add(low).cast(), from(row).add(high).cast());
                let order = transmute::<[u8; 64], __m512i>(order);
                *picked = _mm512_permutex2var_epi8(
                    _mm512_loadu_si512(low),
                    order,
                    _mm512_loadu_si512(high),
                );
            }
            words[2 * pair] = Self(_mm512_shuffle_i64x2::<0x44>(rows[0], rows[1]));
            words[2 * pair + 1] = Self(_mm512_shuffle_i64x2::<0xee>(rows[0], rows[1]));
        }
        words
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
            Self(_mm512_permutexvar_epi8(self.0, table))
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

    /// All sums take each step together, which hides its latency.
    #[inline(always)]
    unsafe fn dots(
        sums: &mut [[Self; 2]],
        (codes, largest): ([&[Self]; 2], u8),
        (inputs, stride): (*const u8, usize),
    ) {
        for step in 0..codes[0].len() {
            for (row, sums) in sums.iter_mut().enumerate() {
                let inputs = inputs.add(row * stride + step * ROW_BYTES);
                for (sum, codes) in sums.iter_mut().zip(codes) {
                    *sum = Self::dot(*sum, &codes[step..=step], largest, inputs);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn fold_rows(sums: &[[f32; LANES]; 8]) -> [f32; 8] {
        Ymm::fold_rows(sums)
    }
}
