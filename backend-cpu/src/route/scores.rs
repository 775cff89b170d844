//! From a token's logits to its values and keys, with its experts across the lanes.

use std::mem::MaybeUninit;

use moeity_core::limits::MAX_EXPERTS;
use moeity_core::math::{PARTIAL_SUMS, clean, fold, sqrt_softplus};
use moeity_core::ops::{Address, RouteCall};
use moeity_core::{DType, Score};

use super::elementary::{exp, expand, reduce, sigmoid_from};
use super::select::{BLOCK, INELIGIBLE, key_of, value_of};
use crate::simd::{Simd, one_at_a_time};
use crate::{filled, rows};

pub type Memory = [[MaybeUninit<f32>; MAX_EXPERTS]; 2];

/// Its rows, and those that it is given, are padded to whole blocks.
pub struct Scorer<'a> {
    call: &'a RouteCall,
    /// Whether the values are scores. Otherwise they are logits, and only the chosen are scored.
    pub has_scores: bool,
    scratch: &'a mut [f32],
    pub bias: &'a [f32],
}

impl<'a> Scorer<'a> {
    /// # Safety
    ///
    /// The call is valid.
    #[inline(always)]
    pub unsafe fn new<S: Simd>(
        simd: S,
        call: &'a RouteCall,
        [scratch, bias]: &'a mut Memory,
    ) -> Self {
        let (experts, width) = (call.logits.cols, call.logits.cols.next_multiple_of(BLOCK));
        let bias = filled(bias, if call.ranks_by_logit() { 0 } else { width }, 0.0);
        if let Some(given) = call.bias {
            // SAFETY: the caller's promise.
            unsafe { rows::widen(simd, given.address, given.dtype, &mut bias[..experts]) };
            // No score can move the largest floats, so the sums need no cleaning of their own.
            if !call.router.bias_on_logits {
                bias.iter_mut().for_each(|bias| *bias = clean(*bias));
            }
        }
        let has_scores =
            call.given.is_none() && !call.ranks_by_logit() && !call.router.bias_on_logits
                || call.router.score == Score::Softmax && !call.softmax_of_chosen();
        Self { call, has_scores, scratch: filled(scratch, width, f32::MIN), bias }
    }

    /// # Safety
    ///
    /// `row` is one of the call's logits.
    #[inline(always)]
    pub unsafe fn score<S: Simd>(
        &mut self,
        simd: S,
        row: Address,
        values: &mut [f32],
        keys: &mut [i32],
    ) {
        let (call, experts) = (self.call, self.call.logits.cols);
        let logits: &[f32] = if call.logits.dtype == DType::F32 && experts == values.len() {
            // SAFETY: the caller's promise.
            unsafe { row.slice(experts) }
        } else {
            // SAFETY: the caller's promise.
            unsafe { rows::widen(simd, row, call.logits.dtype, &mut self.scratch[..experts]) };
            self.scratch
        };
        if !self.has_scores || call.router.score == Score::Softmax {
            // Adding zero turns −0 into +0.
            update(
                values,
                keys,
                logits,
                logits,
                #[inline(always)]
                |_, logit, _| (clean(logit), clean(logit) + 0.0),
            );
        }
        match call.router.score {
            _ if !self.has_scores => {}
            Score::Sigmoid => {
                exponentials(logits, values, keys, |logit| -logit.abs());
                update(
                    values,
                    keys,
                    logits,
                    self.bias,
                    #[inline(always)]
                    |small, logit, bias| {
                        (sigmoid_from(logit, small), sigmoid_from(logit, small) + bias)
                    },
                );
            }
            Score::SqrtSoftplus => {
                map(
                    logits,
                    values,
                    #[inline(always)]
                    |logit| sqrt_softplus(clean(logit)),
                );
                update(values, keys, logits, self.bias, |score, _, bias| (score, score + bias));
            }
            _ => {
                let largest = value_of(keys.iter().copied().fold(INELIGIBLE, i32::max));
                map(
                    logits,
                    values,
                    #[inline(always)]
                    |logit| exp(clean(logit) - largest),
                );
                values[experts..].fill(0.0);
                let total = sum(values);
                values.iter_mut().for_each(|score| *score /= total);
                // With no bias to go through, this leaves the keys of the logits.
                update(values, keys, logits, self.bias, |score, _, bias| (score, score + bias));
            }
        }
        if call.router.bias_on_logits {
            update(
                values,
                keys,
                logits,
                self.bias,
                #[inline(always)]
                |value, logit, bias| (value, clean(clean(logit) + bias) + 0.0),
            );
        }
        if experts < keys.len() {
            keys[experts..].fill(INELIGIBLE);
        }
    }

    /// The sparse mixer's weight for the best expert that is left, which it then takes out.
    #[inline(always)]
    pub fn mix(&mut self, logits: &mut [f32], best: usize, jitter: f32) -> f32 {
        // A NaN is close to nothing.
        let (largest, experts) =
            (std::mem::replace(&mut logits[best], f32::NAN), self.call.logits.cols);
        map(
            logits,
            self.scratch,
            #[inline(always)]
            |x| {
                if largest - x <= 2.0 * jitter * x.abs().max(largest) {
                    exp(x - largest)
                } else {
                    0.0
                }
            },
        );
        self.scratch[experts..].fill(0.0);
        self.scratch[best] = 1.0;
        let total = sum(self.scratch);
        self.scratch[experts..].fill(f32::MIN);
        1.0 / total
    }
}

/// Writes `change(from[i])` to `to[i]`, a block at a time.
#[inline(always)]
fn map(from: &[f32], to: &mut [f32], change: impl Fn(f32) -> f32) {
    for (from, to) in from.as_chunks::<BLOCK>().0.iter().zip(to.as_chunks_mut::<BLOCK>().0) {
        one_at_a_time();
        let from = *from;
        for lane in 0..BLOCK {
            to[lane] = change(from[lane]);
        }
    }
}

/// Writes e to the power of `argument(from[i])`, which is not positive, to `to[i]`. It takes two
/// loops, since shorter chains let the processor overlap more vectors.
#[inline(always)]
fn exponentials(from: &[f32], to: &mut [f32], scratch: &mut [i32], argument: impl Fn(f32) -> f32) {
    let halves = to.as_chunks_mut::<BLOCK>().0.iter_mut().zip(scratch.as_chunks_mut::<BLOCK>().0);
    for (from, (rests, powers)) in from.as_chunks::<BLOCK>().0.iter().zip(halves) {
        one_at_a_time();
        for lane in 0..BLOCK {
            (rests[lane], powers[lane]) = reduce(argument(from[lane]));
        }
    }
    for (value, &power) in to.iter_mut().zip(&*scratch) {
        *value = expand(*value, power);
    }
}

/// `change(value, logit, bias)` gives each expert's new value, and the float that ranks it.
#[inline(always)]
fn update(
    values: &mut [f32],
    keys: &mut [i32],
    logits: &[f32],
    bias: &[f32],
    change: impl Fn(f32, f32, f32) -> (f32, f32),
) {
    let from = logits.as_chunks::<BLOCK>().0.iter().zip(bias.as_chunks::<BLOCK>().0);
    let to = values.as_chunks_mut::<BLOCK>().0.iter_mut().zip(keys.as_chunks_mut::<BLOCK>().0);
    for ((values, keys), (logits, bias)) in to.zip(from) {
        one_at_a_time();
        for lane in 0..BLOCK {
            let (value, rank) = change(values[lane], logits[lane], bias[lane]);
            (values[lane], keys[lane]) = (value, key_of(rank));
        }
    }
}

/// The reference's sum, of values that are padded with zeros.
#[inline(always)]
fn sum(values: &[f32]) -> f32 {
    let mut partial = [0.0; PARTIAL_SUMS];
    for row in values.as_chunks::<PARTIAL_SUMS>().0 {
        one_at_a_time();
        for i in 0..PARTIAL_SUMS {
            partial[i] += row[i];
        }
    }
    fold(partial)
}
