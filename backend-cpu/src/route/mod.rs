//! Routing: a token at a time, with its experts across the lanes.

mod select;

use std::mem::MaybeUninit;
use std::ops::Range;

use moeity_core::limits::{MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K};
use moeity_core::math::{PARTIAL_SUMS, clean, exp, fold, sigmoid, sqrt_softplus};
use moeity_core::ops::{GivenIds, RawStream, RouteCall, Routing};
use moeity_core::{DType, Faults, Renormalize, Result, Score, host};
use select::{BLOCK, INELIGIBLE, key_of, value_of};

use crate::ids::{Integers, in_range};
use crate::simd::{MAX_LANES, Simd, one_at_a_time};
use crate::{Tuned, filled, rows};

/// A skipped slot. As an i32 it is −1.
const NONE: u32 = u32::MAX;
/// Routing among one expert costs about as much as moving this many bytes.
const EXPERT_COST: usize = 16;

impl<S: Simd> Routing for Tuned<S> {
    unsafe fn route(&self, _: RawStream, call: &RouteCall) -> Result<()> {
        self.pool.share(call.logits.rows, EXPERT_COST * call.logits.cols.max(BLOCK), &|tokens| {
            // SAFETY: the caller's promise, and each token's slots are written by one thread.
            self.simd.run(
                #[inline(always)]
                || unsafe { route_tokens(self.simd, call, tokens) },
            );
        });
        if let Some(capacity) = call.router.expert_capacity {
            // SAFETY: the caller's promise, and the threads have finished.
            unsafe { drop_over_capacity(call, capacity) };
        }
        Ok(())
    }
}

/// # Safety
///
/// The call is valid, and no other thread uses this slot.
#[inline(always)]
unsafe fn write_slot(call: &RouteCall, index: usize, id: u32, weight: f32) {
    // SAFETY: the caller's promise.
    unsafe {
        call.weights.pointer::<f32>().add(index).write(weight);
        match call.ids.dtype {
            DType::I64 => call.ids.address.pointer::<i64>().add(index).write((id as i32).into()),
            _ => call.ids.address.pointer::<u32>().add(index).write(id),
        }
    }
}

/// # Safety
///
/// The call is valid, and has been routed.
unsafe fn drop_over_capacity(call: &RouteCall, capacity: usize) {
    let mut memory = [MaybeUninit::uninit(); MAX_EXPERTS];
    for sequence in (0..call.ids.rows).step_by(call.sequence_length) {
        let taken = filled(&mut memory, call.logits.cols, 0_usize);
        for token in (sequence..call.ids.rows).take(call.sequence_length) {
            for index in (token * call.ids.cols..).take(call.top_k) {
                // SAFETY: the caller's promise; the view ends before the slot is written.
                let id = unsafe { Integers::of(call.ids) }.get(index);
                let Some(taken) = taken.get_mut(id as usize) else { continue };
                *taken += 1;
                if *taken > capacity {
                    // SAFETY: the caller's promise.
                    unsafe { write_slot(call, index, NONE, 0.0) };
                }
            }
        }
    }
}

/// Values for each expert, padded to whole blocks.
struct Token<'a> {
    call: &'a RouteCall,
    logits: &'a mut [f32],
    scores: &'a mut [f32],
    bias: &'a [f32],
    keys: &'a mut [i32],
    candidates: &'a mut [u32],
    group_scores: [i32; MAX_GROUPS],
    ids: [u32; MAX_TOP_K],
    weights: [f32; MAX_TOP_K],
}

/// # Safety
///
/// The call is valid, and no other thread writes these tokens' slots.
#[inline(always)]
unsafe fn route_tokens<S: Simd>(simd: S, call: &RouteCall, tokens: Range<usize>) {
    let (experts, top_k, slots) = (call.logits.cols, call.top_k, call.ids.cols);
    let padded = experts.next_multiple_of(BLOCK);
    let [logits, scores, bias] = &mut [[MaybeUninit::uninit(); MAX_EXPERTS]; 3];
    let (keys, candidates) =
        (&mut [MaybeUninit::uninit(); MAX_EXPERTS], &mut [MaybeUninit::uninit(); MAX_EXPERTS + 1]);
    let (bias, mut faults) = (filled(bias, padded, 0.0), Faults::NONE);
    // SAFETY: the caller's promise, and every id is checked before it is an index.
    unsafe {
        if let Some(given) = call.bias {
            rows::widen(simd, given.address, given.dtype, &mut bias[..experts]);
        }
        let mut state = Token {
            call,
            logits: filled(logits, padded, f32::MIN),
            scores: filled(scores, padded, 0.0),
            bias,
            keys: filled(keys, padded, INELIGIBLE),
            candidates: filled(candidates, padded + 1, 0),
            group_scores: [0; _],
            ids: [NONE; _],
            weights: [0.0; _],
        };
        let real_tokens = call.token_count.map_or(i64::MAX, |count| Integers::of(count).get(0));
        for token in tokens {
            if token as i64 >= real_tokens
                || call.mask.is_some_and(|mask| mask.pointer::<u8>().add(token).read() == 0)
            {
                (0..slots).for_each(|slot| write_slot(call, token * slots + slot, NONE, 0.0));
                continue;
            }
            rows::widen(
                simd,
                call.logits.row(token),
                call.logits.dtype,
                &mut state.logits[..experts],
            );
            if let Some(given) = call.given {
                given_ids(given, token, experts, &mut state.ids[..top_k], &mut faults);
            }
            state.route(simd);
            for slot in 0..top_k {
                let (id, mut weight) = (state.ids[slot], state.weights[slot] * call.router.scale);
                if let Some(scales) = call.expert_scales.filter(|_| id != NONE) {
                    weight *= rows::float(scales.address, scales.dtype, id as usize);
                }
                write_slot(call, token * slots + slot, id, if id == NONE { 0.0 } else { weight });
            }
            for slot in top_k..slots {
                write_slot(
                    call,
                    token * slots + slot,
                    (experts + slot - top_k) as u32,
                    call.shared_weight,
                );
            }
        }
        host::report(call.status, faults);
    }
}

/// # Safety
///
/// The matrices are valid.
unsafe fn given_ids(
    given: GivenIds,
    token: usize,
    experts: usize,
    ids: &mut [u32],
    faults: &mut Faults,
) {
    // SAFETY: the caller's promise.
    let (table, rows) =
        unsafe { (Integers::of(given.table), given.rows.map(|rows| Integers::of(rows))) };
    let row = in_range(
        rows.map_or(token as i64, |rows| rows.get(token)),
        given.table.rows,
        Faults::BAD_ID,
        faults,
    );
    for (slot, id) in ids.iter_mut().enumerate() {
        let entry = row.map_or(-1, |row| table.get(row * given.table.cols + slot));
        *id = in_range(entry, experts, Faults::BAD_ID, faults).map_or(NONE, |id| id as u32);
    }
}

/// Writes `change(from[i])` to `to[i]`, a vector at a time. Both are padded to whole vectors.
#[inline(always)]
fn map<T: Copy, U>(from: &[T], to: &mut [U], change: impl Fn(T) -> U) {
    for (from, to) in from.as_chunks::<MAX_LANES>().0.iter().zip(to.as_chunks_mut::<MAX_LANES>().0)
    {
        one_at_a_time();
        let from = *from;
        for lane in 0..MAX_LANES {
            to[lane] = change(from[lane]);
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

/// The largest of finite values in whole vectors.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    let mut maxima = [INELIGIBLE; MAX_LANES];
    for row in values.as_chunks::<MAX_LANES>().0 {
        one_at_a_time();
        for lane in 0..MAX_LANES {
            maxima[lane] = maxima[lane].max(key_of(row[lane]));
        }
    }
    value_of(maxima.into_iter().fold(INELIGIBLE, i32::max))
}

/// Scores `logits`, in whole vectors. A softmax's are not yet divided by their sum.
#[inline(always)]
fn score(score: Score, logits: &[f32], largest: f32, scores: &mut [f32]) {
    match score {
        Score::Sigmoid => map(logits, scores, sigmoid),
        Score::SqrtSoftplus => map(logits, scores, sqrt_softplus),
        _ => map(
            logits,
            scores,
            #[inline(always)]
            |x| exp(x - largest),
        ),
    }
}

impl Token<'_> {
    /// From the logits, and the ids if they are given, to the ids and their weights before scaling.
    #[inline(always)]
    fn route<S: Simd>(&mut self, simd: S) {
        let (call, router, experts) = (self.call, self.call.router, self.call.logits.cols);
        self.logits.iter_mut().for_each(|logit| *logit = clean(*logit));
        let chooses_by_score = call.given.is_none() && !call.ranks_by_logit();
        let scores_all =
            chooses_by_score || router.score == Score::Softmax && !call.softmax_of_chosen();
        if scores_all {
            self.score_all();
        }
        if call.given.is_none() {
            if chooses_by_score {
                for ((key, score), bias) in self.keys.iter_mut().zip(&*self.scores).zip(self.bias) {
                    *key = key_of(clean(score + bias));
                }
            } else {
                map(self.logits, self.keys, key_of);
            }
            self.keys[experts..].fill(INELIGIBLE);
            if let Some(groups) = router.groups {
                select::keep_best_groups(&mut self.keys[..experts], groups, &mut self.group_scores);
            }
            select::top(simd, self.keys, self.candidates, &mut self.ids[..call.top_k]);
        }
        match router.score {
            Score::SparseMixer { jitter } => self.mix(jitter),
            _ => self.weigh(scores_all),
        }
    }

    #[inline(always)]
    fn score_all(&mut self) {
        let (kind, experts) = (self.call.router.score, self.call.logits.cols);
        let logits = &self.logits[..experts.next_multiple_of(MAX_LANES)];
        score(
            kind,
            logits,
            if kind == Score::Softmax { largest(logits) } else { 0.0 },
            self.scores,
        );
        if kind == Score::Softmax {
            self.scores[experts..].fill(0.0);
            let total = sum(self.scores);
            self.scores.iter_mut().for_each(|score| *score /= total);
        }
    }

    #[inline(always)]
    fn weigh(&mut self, has_scores: bool) {
        let (router, top_k) = (self.call.router, self.call.top_k);
        let (vectors, whole) =
            (top_k.next_multiple_of(MAX_LANES), top_k.next_multiple_of(PARTIAL_SUMS));
        let values = if has_scores { &*self.scores } else { &*self.logits };
        let mut chosen = [f32::MIN; MAX_TOP_K];
        for (chosen, &id) in chosen.iter_mut().zip(&self.ids[..top_k]) {
            *chosen = values.get(id as usize).copied().unwrap_or(f32::MIN);
        }
        if has_scores {
            self.weights = chosen;
        } else {
            score(router.score, &chosen[..vectors], largest(&chosen[..vectors]), &mut self.weights);
        }
        for (weight, &id) in self.weights.iter_mut().zip(&self.ids) {
            *weight = if id == NONE { 0.0 } else { *weight };
        }
        if let Some(Renormalize { eps, floor, .. }) = router.renormalize {
            let (divisor, weights) = ((sum(&self.weights[..whole]) + eps).max(floor), self.weights);
            map(&weights[..vectors], &mut self.weights, |weight| {
                if divisor == 0.0 { 0.0 } else { weight / divisor }
            });
        }
    }

    #[inline(always)]
    fn mix(&mut self, jitter: f32) {
        let experts = self.call.logits.cols;
        for slot in 0..self.call.top_k {
            let best = self.ids[slot] as usize;
            // A NaN is close to nothing, which takes the expert out of the later shares.
            let largest = std::mem::replace(&mut self.logits[best], f32::NAN);
            map(
                self.logits,
                self.scores,
                #[inline(always)]
                |x: f32| {
                    if largest - x <= 2.0 * jitter * x.abs().max(largest) {
                        exp(x - largest)
                    } else {
                        0.0
                    }
                },
            );
            self.scores[experts..].fill(0.0);
            self.scores[best] = 1.0;
            self.weights[slot] = 1.0 / sum(self.scores);
        }
    }
}
