//! The bits of the core's functions in fewer instructions, for the arguments that routing has.

use moeity_core::math::{EXP_MIN, EXP_SERIES, LN2_HIGH, LN2_LOW, ROUNDER};

/// Keeps the scaled series normal, so that only the last product rounds. It is odd, so that the
/// rounder stays even and ties round as in the core.
const LIFT: u32 = 63;

/// eˣ, for x ≤ 0. A NaN counts as −∞.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (rest, power) = reduce(x);
    expand(rest, power)
}

/// The first half of [`exp`]: the rest of `x`, and the bits of a lifted power of two.
#[inline(always)]
pub fn reduce(x: f32) -> (f32, i32) {
    // Underflow is slow on most machines, and masked or NaN logits would all meet it.
    let kept = -i32::from(x > EXP_MIN);
    let (x, rounder) = (f32::from_bits(x.to_bits() & kept as u32), ROUNDER + (127 + LIFT) as f32);
    let shifted = x.mul_add(std::f32::consts::LOG2_E, rounder);
    let n = shifted - rounder;
    (n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, x)), (shifted.to_bits() << 23) as i32 & kept)
}

#[inline(always)]
pub fn expand(rest: f32, power: i32) -> f32 {
    let series = EXP_SERIES[1..].iter().fold(EXP_SERIES[0], |sum, &next| sum.mul_add(rest, next));
    series * f32::from_bits(power as u32) * f32::from_bits((127 - LIFT) << 23)
}

/// The sigmoid of `clean(x)`, from `small` = e^−|x|.
#[inline(always)]
pub fn sigmoid_from(x: f32, small: f32) -> f32 {
    (if x >= 0.0 { 1.0 } else { small }) / (1.0 + small)
}

#[cfg(test)]
mod tests {
    use moeity_core::math;

    use super::*;

    fn agree(step: usize) {
        let ends = [0.0, EXP_MIN, EXP_MIN.next_up(), f32::MIN, f32::NEG_INFINITY];
        let sizes = (0..f32::INFINITY.to_bits()).step_by(step).map(f32::from_bits);
        for x in sizes.map(|size| -size).chain(ends) {
            assert_eq!(exp(x).to_bits(), math::exp(x).to_bits(), "at {x}");
            for x in [x, -x] {
                assert_eq!(sigmoid_from(x, exp(-x.abs())), math::sigmoid(x), "at {x}");
            }
        }
    }

    #[test]
    fn a_sample_of_arguments_gives_the_cores_bits() {
        agree(1009);
    }

    #[test]
    #[ignore = "takes minutes; .ci/full runs it"]
    fn every_argument_gives_the_cores_bits() {
        agree(1);
    }
}
