//! From the chosen experts' scores to their weights, with tokens across the lanes.

use std::mem::MaybeUninit;

use moeity_core::math::{PARTIAL_SUMS, clean, sigmoid, sqrt_softplus};
use moeity_core::ops::RouteCall;
use moeity_core::{Renormalize, Score};

use super::NONE;
use super::elementary::exp;
use crate::filled;
use crate::simd::one_at_a_time;

pub const TOKENS: usize = 8;

/// One slot of each token.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Choices {
    pub ids: [u32; TOKENS],
    pub values: [f32; TOKENS],
}

impl Choices {
    pub const SKIPPED: Self = Self { ids: [NONE; _], values: [0.0; _] };
}

/// Replaces each value by `change(lane, value)`, or by zero in a skipped slot.
#[inline(always)]
fn update(choices: &mut [Choices], change: impl Fn(usize, f32) -> f32) {
    for Choices { ids, values } in choices {
        one_at_a_time();
        for lane in 0..TOKENS {
            let changed = change(lane, values[lane]).to_bits();
            values[lane] = f32::from_bits(changed & u32::from(ids[lane] != NONE).wrapping_neg());
        }
    }
}

/// Turns the values, which are logits unless the call `has_scores`, into weights. The experts' own
/// scales are left to apply.
#[inline(always)]
pub fn finish(call: &RouteCall, has_scores: bool, choices: &mut [Choices]) {
    let router = call.router;
    match router.score {
        Score::SparseMixer { .. } => return update(choices, |_, weight| weight * router.scale),
        _ if has_scores => update(choices, |_, score| score),
        Score::Sigmoid => update(
            choices,
            #[inline(always)]
            |_, logit| sigmoid(clean(logit)),
        ),
        Score::SqrtSoftplus => update(
            choices,
            #[inline(always)]
            |_, logit| sqrt_softplus(logit),
        ),
        _ => {
            let largest = largest(choices);
            update(
                choices,
                #[inline(always)]
                |lane, logit| exp(logit - largest[lane]),
            );
        }
    }
    if let Some(Renormalize { eps, floor, .. }) = router.renormalize {
        let divisors = sums(choices).map(|total| (total + eps).max(floor));
        update(
            choices,
            |lane, weight| if divisors[lane] == 0.0 { 0.0 } else { weight / divisors[lane] },
        );
    }
    update(choices, |_, weight| weight * router.scale);
}

#[inline(always)]
fn largest(choices: &[Choices]) -> [f32; TOKENS] {
    let mut largest = [f32::MIN; TOKENS];
    for choice in choices {
        one_at_a_time();
        for (largest, value) in largest.iter_mut().zip(choice.values) {
            *largest = if value > *largest { value } else { *largest };
        }
    }
    largest
}

/// The reference's sum of each token's values, less the levels of its fold that add only zeros.
#[inline(always)]
fn sums(choices: &[Choices]) -> [f32; TOKENS] {
    let add = |to: &mut [f32; TOKENS], values: [f32; TOKENS]| {
        one_at_a_time();
        to.iter_mut().zip(values).for_each(|(to, value)| *to += value);
    };
    let mut memory = [MaybeUninit::uninit(); PARTIAL_SUMS];
    let mut width = choices.len().next_power_of_two().min(PARTIAL_SUMS);
    let partial = filled(&mut memory, width, [0.0; TOKENS]);
    for (slot, choice) in choices.iter().enumerate() {
        add(&mut partial[slot % PARTIAL_SUMS], choice.values);
    }
    while width > 1 {
        width /= 2;
        for i in 0..width {
            let upper = partial[i + width];
            add(&mut partial[i], upper);
        }
    }
    partial[0]
}
