//! The elementary functions that every backend evaluates with the same operations in the same
//! order. The platform's own differ in their last bits. They are always inlined, so that they take
//! their caller's instruction set.

/// Below this `exp` is 0 even in subnormals.
pub const EXP_MIN: f32 = -105.0;
/// Above this `exp` is infinite.
pub const EXP_MAX: f32 = 89.0;
/// 1.5 · 2²³: adding it rounds to an integer, which lands in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// The leading bits of ln 2, few enough that a product with an exponent is exact.
pub const LN2_HIGH: f32 = 355.0 / 512.0;
/// The rest of ln 2.
pub const LN2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
/// Taylor's coefficients of eʳ, the highest power first.
pub const EXP_SERIES: [f32; 8] =
    [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
/// The coefficients of (2·atanh s − 2s) / s³ in s², the highest power first.
pub const LOG_SERIES: [f32; 5] = [2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0];
/// Below this magnitude `tanh` is its series.
pub const TANH_NEAR: f32 = 0.25;
/// The coefficients of tanh(x) / x in x², the highest power first.
pub const TANH_SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
/// 2·√(2/π). GELU's (1 + tanh x) / 2 is σ(2x).
pub const GELU_SLOPE: f32 = 2.0 * 0.797_884_6;
/// The coefficient of x³ in GELU's tanh form.
pub const GELU_CUBIC: f32 = 0.044_715;
/// Above this softplus(x) is x.
pub const SOFTPLUS_LINEAR: f32 = 20.0;
/// How many interleaved partial sums [`sum`] keeps.
pub const PARTIAL_SUMS: usize = 32;

/// Makes a value finite: NaN becomes the lowest f32, an infinity the nearest.
#[inline(always)]
pub fn clean(x: f32) -> f32 {
    // On Arm the compiler makes `fmaxnm` of the comparisons below, which lets a signalling NaN through.
    if !cfg!(target_arch = "x86_64") && x.is_nan() {
        return f32::MIN;
    }
    // On x86 each comparison is one instruction, and any NaN fails the first.
    let x = if x > f32::MIN { x } else { f32::MIN };
    if x < f32::MAX { x } else { f32::MAX }
}

/// eˣ.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(EXP_MIN, EXP_MAX);
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, x));
    let series = horner(&EXP_SERIES, r);
    // 2ⁿ in two factors, since it may be subnormal or overflow on its own.
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let half = exponent >> 1;
    series * power_of_two(half) * power_of_two(exponent.wrapping_sub(half))
}

/// ln(1 + y), for finite y ≥ 0.
#[inline(always)]
pub fn log1p(y: f32) -> f32 {
    let u = 1.0 + y;
    // u = 2ᵏ · (1 + f), with 1 + f between √½ and √2.
    let k = u.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) >> 23;
    let f = f32::from_bits(u.to_bits().wrapping_sub(k << 23)) - 1.0;
    let lost_in_u = if y > 1.0 { 1.0 - (u - y) } else { y - (u - 1.0) };
    let s = f / (2.0 + f);
    let z = s * s;
    let k = k as f32;
    let small = k.mul_add(LN2_LOW, lost_in_u / u);
    let tail = s.mul_add(z.mul_add(horner(&LOG_SERIES, z), -f), small);
    k.mul_add(LN2_HIGH, f + tail)
}

/// 1 / (1 + e⁻ˣ), from an exponential that cannot overflow.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let e = exp(-x.abs());
    (if x >= 0.0 { 1.0 } else { e }) / (1.0 + e)
}

/// The hyperbolic tangent. Near 0, where the quotient would cancel, it is Taylor's series.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let e = exp(-2.0 * x.abs());
    let far = ((1.0 - e) / (1.0 + e)).copysign(x);
    if x.abs() < TANH_NEAR { x * horner(&TANH_SERIES, x * x) } else { far }
}

/// √ln(1 + eˣ), for finite x.
#[inline(always)]
pub fn sqrt_softplus(x: f32) -> f32 {
    (if x > SOFTPLUS_LINEAR { x } else { log1p(exp(x)) }).sqrt()
}

/// The scale of a group of 8-bit integers whose `largest` magnitude becomes 127, and what multiplies
/// a value before it is rounded. A group that is not finite gets the scale NaN, and a tiny one zeros.
#[inline(always)]
pub fn int8_scale(largest: f32) -> (f32, f32) {
    let scale = if largest.is_finite() { largest / 127.0 } else { f32::NAN };
    (scale, if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 })
}

/// Adds value i to partial sum i mod 32, and [`fold`]s those. Machines of 4 to 64 lanes all
/// follow this order at full speed.
#[inline(always)]
pub fn sum(values: impl IntoIterator<Item = f32>) -> f32 {
    let mut partial = [0.0; PARTIAL_SUMS];
    for (i, value) in values.into_iter().enumerate() {
        partial[i % PARTIAL_SUMS] += value;
    }
    fold(partial)
}

/// Folds the upper half of `N` values, a power of two, onto the lower until one is left.
#[inline(always)]
pub fn fold<const N: usize>(mut values: [f32; N]) -> f32 {
    for level in (0..N.ilog2()).rev() {
        for i in 0..1 << level {
            values[i] += values[i + (1 << level)];
        }
    }
    values[0]
}

#[inline(always)]
fn horner(coefficients: &[f32], x: f32) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}
