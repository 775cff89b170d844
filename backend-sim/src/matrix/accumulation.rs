//! How a matrix core adds sixteen products to a sum.

use std::array::from_fn;
use std::hint::black_box;

use moeity_kernels::{Target, Vendor};

type Row<T> = [T; 16];

/// A rule for adding products of 16-bit floats to an `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// sm_80 to sm_89: as [`Self::Hopper`], but in two steps of eight products, with 24 bits.
    Ampere,
    /// From sm_90 on: the exact products and the sum are aligned to the largest exponent, cut to
    /// 25 fraction bits, added, and rounded towards zero.
    Hopper,
    /// One product after another in `f32`, rounded to nearest. It stands in for AMD's rules, which
    /// differ by generation and are not all known, so a card's last bits may differ.
    Sequential,
}

impl Accumulation {
    /// The rule of a target.
    pub fn of(target: Target) -> Self {
        match (target.vendor(), target.version().0) {
            (Vendor::Nvidia, ..=8) => Self::Ampere,
            (Vendor::Nvidia, _) => Self::Hopper,
            (Vendor::Amd, _) => Self::Sequential,
        }
    }

    /// Adds `a[k][row] * b[column][k]` over all k to `sums[column][row]`, in f16 or bf16.
    pub fn multiply_add(
        self,
        is_f16: bool,
        a: &[[u16; 16]; 16],
        b: &[[u16; 16]],
        sums: &mut [[f32; 16]],
    ) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn wide(
                rule: Accumulation,
                is_f16: bool,
                a: &Row<Row<u16>>,
                b: &[Row<u16>],
                sums: &mut [Row<f32>],
            ) {
                rule.apply(is_f16, a, b, sums);
            }
            // SAFETY: the processor has the feature.
            return unsafe { wide(self, is_f16, a, b, sums) };
        }
        self.apply(is_f16, a, b, sums);
    }

    #[inline(always)]
    fn apply(self, is_f16: bool, a: &Row<Row<u16>>, b: &[Row<u16>], sums: &mut [Row<f32>]) {
        let mut rows = [Factors::ZEROS; 16];
        for k in 0..16 {
            rows[k] = Factors::new(is_f16, &a[k]);
        }
        let is_moderate = self != Self::Sequential && rows.iter().all(Factors::is_moderate);
        for (column, sums) in b.iter().zip(sums) {
            let column = Factors::new(is_f16, column);
            match self {
                Self::Ampere => {
                    step::<0, 8, 24>(&rows, is_moderate, &column, sums);
                    step::<8, 16, 24>(&rows, is_moderate, &column, sums);
                }
                Self::Hopper => step::<0, 16, 25>(&rows, is_moderate, &column, sums),
                Self::Sequential => {
                    let mut totals = *sums;
                    for (rows, factor) in rows.iter().zip(column.values) {
                        for (total, value) in totals.iter_mut().zip(rows.values) {
                            *total += value * factor;
                        }
                    }
                    *sums = totals;
                }
            }
        }
    }
}

/// The exponent of zero: so low that a product with it is never the largest.
const NO_EXPONENT: i16 = -1000;
const NAN: f32 = f32::from_bits(0x7fff_ffff);

#[derive(Clone, Copy)]
struct Factors {
    values: Row<f32>,
    /// A subnormal has that of its type's smallest normal number.
    exponents: Row<i16>,
}

impl Factors {
    const ZEROS: Self = Self { values: [0.0; 16], exponents: [NO_EXPONENT; 16] };

    #[inline(always)]
    fn new(is_f16: bool, bits: &Row<u16>) -> Self {
        let mut values = [0.0; 16];
        if is_f16 {
            values.iter_mut().zip(bits).for_each(|(x, &bits)| *x = widen_f16(bits));
        } else {
            values.iter_mut().zip(bits).for_each(|(x, &bits)| *x = widen_bf16(bits));
        }
        Self::of(values, if is_f16 { -14 } else { -126 })
    }

    #[inline(always)]
    fn of(values: Row<f32>, least: i16) -> Self {
        let mut exponents = [0; 16];
        for (exponent, x) in exponents.iter_mut().zip(values) {
            let own = ((x.to_bits() >> 23 & 0xff) as i16 - 127).max(least);
            *exponent = if x == 0.0 { NO_EXPONENT } else { own };
        }
        Self { values, exponents }
    }

    #[inline(always)]
    fn is_within(&self, limit: i16) -> bool {
        self.exponents.iter().fold(true, |all, &e| all & ((e == NO_EXPONENT) | (e.abs() <= limit)))
    }

    /// Whether products of such factors are exact, normal numbers in `f32`.
    #[inline(always)]
    fn is_moderate(&self) -> bool {
        self.is_within(45)
    }
}

#[inline(always)]
fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let subnormal = (magnitude as i32 as f32 / (1 << 24) as f32).to_bits();
    let normal = (magnitude << 13) + if magnitude < 0x7c00 { 112 << 23 } else { 224 << 23 };
    f32::from_bits(sign | if magnitude < 0x0400 { subnormal } else { normal })
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Drops the bits that a normal `f32` has no room for.
#[inline(always)]
fn cut_to_24_bits(x: f64) -> f64 {
    f64::from_bits(x.to_bits() & !0 << 29)
}

/// One step of NVIDIA's rule over k in `FROM..TO`, for a column. Where no value is extreme it gives
/// the bits of [`exact_step`] from vectors of `f32`.
#[inline(always)]
fn step<const FROM: usize, const TO: usize, const BITS: i32>(
    rows: &Row<Factors>,
    are_moderate: bool,
    column: &Factors,
    sums: &mut Row<f32>,
) {
    let before = Factors::of(*sums, -126);
    if !(are_moderate && column.is_moderate() && before.is_within(95)) {
        // Padding is often NaN.
        *sums = if column.values[FROM..TO].iter().any(|x| x.is_nan()) {
            [NAN; 16]
        } else {
            from_fn(|row| exact_step(FROM..TO, BITS, rows, column, &before, row))
        };
        return;
    }
    if column.values == [0.0; 16] {
        return sums.iter_mut().for_each(|sum| *sum += 0.0);
    }
    // The floor matters only where every term is zero.
    let mut largest = before.exponents.map(|exponent| exponent.max(-95));
    for (rows, &factor) in rows.iter().zip(&column.exponents).take(TO).skip(FROM) {
        for (largest, exponent) in largest.iter_mut().zip(rows.exponents) {
            *largest = (*largest).max(exponent + factor);
        }
    }
    let scales = largest.map(|e| f32::from_bits(((127 + BITS - i32::from(e)) as u32) << 23));
    // SAFETY: it is finite, and below 2^(BITS + 2) since its exponent is not above the largest.
    let cut = |term: f32, row: usize| unsafe { (term * scales[row]).to_int_unchecked::<i32>() };
    // Sixteen products fit an `i32`, but not with the sum.
    let mut products = [0i32; 16];
    for (rows, factor) in rows[FROM..TO].iter().zip(&column.values[FROM..TO]) {
        // Or the optimiser vectorises along k, and gathers.
        let values = black_box(&rows.values);
        for (row, total) in products.iter_mut().enumerate() {
            *total += cut(values[row] * factor, row);
        }
    }
    for (row, sum) in sums.iter_mut().enumerate() {
        let total = f64::from(products[row]) + f64::from(cut(*sum, row));
        *sum = (cut_to_24_bits(total) * power_of_two(i32::from(largest[row]) - BITS)) as f32;
    }
}

/// The rule itself, for one sum.
#[inline(never)]
fn exact_step(
    depth: std::ops::Range<usize>,
    bits: i32,
    rows: &Row<Factors>,
    column: &Factors,
    before: &Factors,
    row: usize,
) -> f32 {
    let products = depth.map(|k| {
        let value = f64::from(rows[k].values[row]) * f64::from(column.values[k]);
        (value, rows[k].exponents[row] + column.exponents[k])
    });
    let terms = products.chain([(before.values[row].into(), before.exponents[row])]);
    let plain: f64 = terms.clone().map(|term| term.0).sum();
    if !plain.is_finite() {
        return if plain.is_nan() { NAN } else { plain as f32 };
    }
    let largest = terms.clone().fold(-300, |largest, term| largest.max(i32::from(term.1)));
    let scale = power_of_two(bits - largest);
    let total = terms.map(|term| (term.0 * scale) as i64).sum::<i64>() as f64 / scale;
    if total.abs() < f32::MIN_POSITIVE.into() {
        return ((total * power_of_two(149)).trunc() * power_of_two(-149)) as f32;
    }
    cut_to_24_bits(total) as f32
}
