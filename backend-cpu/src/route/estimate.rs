//! Choosing by a rough sigmoid, which takes a third of the instructions of the exact one.
//!
//! Each estimated key is within a known distance of the exact one. So a choice in which every
//! comparison has a wider margin is the exact choice, and only its experts need exact scores. The
//! rare token whose choice is in doubt is routed again, exactly.

use std::mem::MaybeUninit;

use moeity_core::math::clean;
use moeity_core::ops::{Address, RouteCall};
use moeity_core::{DType, Score};

use super::select::INELIGIBLE;
use crate::simd::Simd;
use crate::{filled, rows};

/// No estimate is further from the core's sigmoid.
const ERROR: f32 = 4.5e-6;
/// Beyond this magnitude the estimate stays the same.
const SATURATED: f32 = 12.0;
/// (σ(x) − ½) / x as the quotient of polynomials in x² with the least error, the highest power
/// first. The denominator also has x⁶.
const NUMERATOR: [f32; 3] = [27.459_864, 8_534.11, 299_377.13];
const DENOMINATOR: [f32; 3] = [1_296.305_4, 133_898.58, 1_197_552.0];
/// With a larger bias the exact keys are so coarse that most choices would be in doubt.
const LARGEST_BIAS: f32 = 64.0;
/// Keys are scaled and moved to lie between this and its double, where a float's bits are linear.
const FLOOR: f32 = 2.0;
/// Leaves a key's fraction, with room below for an expert's number and above for a group's sum.
const SHIFT: u32 = 7;

pub struct Estimator<'a> {
    numerator: [f32; 3],
    /// Each expert's key for a score of ½.
    middles: &'a [f32],
    /// Keys that differ by at least this are in their exact order.
    pub margin: i32,
}

impl<'a> Estimator<'a> {
    /// Whether the call ranks by a sigmoid.
    pub fn suits(call: &RouteCall) -> bool {
        let ranks_by_score = call.given.is_none() && !call.ranks_by_logit();
        call.router.score == Score::Sigmoid && !call.router.bias_on_logits && ranks_by_score
    }

    /// `None` unless the `bias`, which is clean and padded, is moderate.
    #[inline(always)]
    pub fn new(bias: &[f32], experts: usize, memory: &'a mut [MaybeUninit<f32>]) -> Option<Self> {
        let real = &bias[..experts];
        let low = real.iter().copied().fold(f32::MAX, f32::min);
        let high = real.iter().copied().fold(f32::MIN, f32::max);
        let largest = high.max(-low);
        if largest > LARGEST_BIAS {
            return None;
        }
        let scale = FLOOR / ((high - low + 1.01).ceil() as u32).next_power_of_two() as f32;
        let middles = filled(memory, bias.len(), FLOOR + 0.505 * scale);
        for (middle, bias) in middles.iter_mut().zip(real) {
            *middle += scale * (bias - low);
        }
        // The exact key and its share of a group's sum are rounded once each, and ours three times.
        let unit = FLOOR * f32::EPSILON;
        let distance = scale * (ERROR + (largest + 1.0) * f32::EPSILON) / unit + 1.5;
        Some(Self {
            numerator: NUMERATOR.map(|it| it * scale),
            middles,
            margin: ((2.0 * distance).ceil() as i32 + 1) << SHIFT,
        })
    }

    /// Writes a token's logits and its keys, both padded to whole blocks.
    ///
    /// # Safety
    ///
    /// `row` is one of the call's logits.
    #[inline(always)]
    pub unsafe fn estimate<S: Simd>(
        &self,
        simd: S,
        (call, row): (&RouteCall, Address),
        logits: &mut [f32],
        keys: &mut [i32],
    ) {
        let experts = call.logits.cols;
        let key_of = |logit, middle| {
            (estimate(logit, self.numerator, middle).to_bits() << SHIFT).cast_signed()
        };
        // The usual type is widened while the divider is busy.
        if call.logits.dtype == DType::BF16 {
            let all = logits.iter_mut().zip(keys.iter_mut().zip(self.middles));
            // SAFETY: the caller's promise.
            let row = unsafe { row.slice::<u16>(experts) };
            for (&bits, (logit, (key, &middle))) in row.iter().zip(all) {
                *logit = f32::from_bits(u32::from(bits) << 16);
                *key = key_of(*logit, middle);
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { rows::widen(simd, row, call.logits.dtype, &mut logits[..experts]) };
            for (key, (&logit, &middle)) in keys.iter_mut().zip(logits.iter().zip(self.middles)) {
                *key = key_of(logit, middle);
            }
        }
        if experts < keys.len() {
            keys[experts..].fill(INELIGIBLE);
        }
    }
}

/// About `middle` + σ(x) − ½, where the `numerator` may scale the last two. A NaN counts as −∞.
#[inline(always)]
fn estimate(x: f32, numerator: [f32; 3], middle: f32) -> f32 {
    // As in `clean`, only x86's comparisons are sure to drop every NaN.
    let x = if cfg!(target_arch = "x86_64") { x } else { clean(x) };
    let x = if x > -SATURATED { x } else { -SATURATED };
    let x = if x < SATURATED { x } else { SATURATED };
    let ([a, b, c], [d, e, f], square) = (numerator, DENOMINATOR, x * x);
    let above = a.mul_add(square, b).mul_add(square, c);
    let below = (square + d).mul_add(square, e).mul_add(square, f);
    (above / below).mul_add(x, middle)
}

#[cfg(test)]
mod tests {
    use moeity_core::math::sigmoid;

    use super::*;

    fn stay_close(step: usize) {
        let ends = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::from_bits(0x7f80_0001)];
        for x in (0..=u32::MAX).step_by(step).map(f32::from_bits).chain(ends) {
            let found = estimate(x, NUMERATOR, 0.5);
            // Its last rounding may hide some of the error.
            assert!((found - sigmoid(clean(x))).abs() < ERROR - f32::EPSILON, "{found} at {x}");
        }
    }

    #[test]
    fn a_sample_of_estimates_is_within_the_error() {
        stay_close(1009);
    }

    #[test]
    #[ignore = "takes a minute; .ci/full runs it"]
    fn every_estimate_is_within_the_error() {
        stay_close(1);
    }
}
