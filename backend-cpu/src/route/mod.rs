//! Routing. Each token is scored alone, and then up to eight choose and are weighed at once.

mod elementary;
mod estimate;
mod groups;
mod network;
mod scores;
mod select;
mod weights;

use std::mem::MaybeUninit;
use std::ops::Range;

use estimate::Estimator;
use groups::Grouping;
use moeity_core::limits::{MAX_EXPERTS, MAX_TOP_K};
use moeity_core::ops::{GivenIds, RawStream, RouteCall, Routing};
use moeity_core::{DType, Faults, Result, Score, host};
use scores::Scorer;
use select::{BLOCK, INELIGIBLE, first_blocks};
use weights::{Choices, TOKENS};

use crate::ids::{Integers, in_range};
use crate::simd::{Simd, one_at_a_time};
use crate::{Tuned, filled, rows};

/// A skipped slot. As an i32 it is −1.
const NONE: u32 = u32::MAX;
/// Routing among one expert costs about as much as moving this many bytes.
const EXPERT_COST: usize = 8;
/// The keys of the tokens that choose at once.
const BATCH_KEYS: usize = 2 * MAX_EXPERTS;

impl<S: Simd> Routing for Tuned<S> {
    unsafe fn route(&self, _: RawStream, call: &RouteCall) -> Result<()> {
        let cost = EXPERT_COST * call.logits.cols.max(BLOCK);
        self.pool.share(call.logits.rows, cost, &|mut tokens| {
            // A few tokens do not repay the estimator's set-up.
            if tokens.len() >= TOKENS && Estimator::suits(call) {
                // SAFETY: the caller's promise, and each token's slots are written by one thread.
                self.simd.run(
                    #[inline(always)]
                    || unsafe { route_tokens::<_, true>(self.simd, call, &mut tokens) },
                );
            }
            if !tokens.is_empty() {
                // SAFETY: as above.
                self.simd.run(
                    #[inline(always)]
                    || unsafe { route_tokens::<_, false>(self.simd, call, &mut tokens) },
                );
            }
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

/// Tokens whose estimated choice was in doubt, which wait to fill a batch.
#[derive(Default)]
struct Doubts {
    tokens: [usize; 2 * TOKENS],
    waiting: usize,
    total: usize,
}

impl Doubts {
    #[inline(always)]
    fn push(&mut self, token: usize) {
        self.tokens[self.waiting] = token;
        (self.waiting, self.total) = (self.waiting + 1, self.total + 1);
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<usize> {
        self.waiting = self.waiting.checked_sub(1)?;
        Some(self.tokens[self.waiting])
    }
}

#[repr(align(64))]
struct Memory {
    scorer: scores::Memory,
    group_scores: [MaybeUninit<groups::Scores>; TOKENS],
    values: [MaybeUninit<f32>; BATCH_KEYS],
    keys: [MaybeUninit<i32>; BATCH_KEYS],
    choices: [MaybeUninit<Choices>; MAX_TOP_K],
}

/// Routes the tokens that are `left`. If it `ESTIMATES`, it leaves those where that does not pay.
///
/// # Safety
///
/// The call is valid, and no other thread writes these tokens' slots.
#[inline(always)]
unsafe fn route_tokens<S: Simd, const ESTIMATES: bool>(
    simd: S,
    call: &RouteCall,
    left: &mut Range<usize>,
) {
    // Copies, which the compiler knows that no write changes.
    let (call, mut tokens) = (&{ *call }, left.clone());
    let (experts, top_k, slots) = (call.logits.cols, call.top_k, call.ids.cols);
    let width = experts.next_multiple_of(BLOCK);
    let most = (BATCH_KEYS / width).min(TOKENS).min(tokens.len());
    let mut memory = Memory {
        scorer: [[MaybeUninit::uninit(); _]; _],
        group_scores: [MaybeUninit::uninit(); _],
        values: [MaybeUninit::uninit(); _],
        keys: [MaybeUninit::uninit(); _],
        choices: [MaybeUninit::uninit(); _],
    };
    let values = filled(&mut memory.values, most * width, 0.0);
    let keys = filled(&mut memory.keys, most * width, INELIGIBLE);
    let choices = filled(&mut memory.choices, top_k, Choices::SKIPPED);
    let groups = call.router.groups.filter(|_| call.given.is_none());
    let mut grouping = groups.map(|groups| {
        Grouping::new(groups, experts, filled(&mut memory.group_scores, most, [[0; _]; _]))
    });
    let mut faults = Faults::NONE;
    // SAFETY: the caller's promise, and every id is checked before it is an index.
    unsafe {
        let mut scorer = Scorer::new(simd, call, &mut memory.scorer);
        let real_tokens = call.token_count.map_or(i64::MAX, |count| Integers::of(count).get(0));
        let mut middles = [MaybeUninit::uninit(); MAX_EXPERTS];
        let estimator = match ESTIMATES {
            true => Estimator::new(scorer.bias, experts, &mut middles),
            false => None,
        };
        if ESTIMATES && estimator.is_none() {
            return;
        }
        let mut doubts = Doubts::default();
        loop {
            // Where many keys are tied, estimating only adds work.
            let goes_on =
                !tokens.is_empty() && doubts.total <= TOKENS + (tokens.start - left.start) / 4;
            if !goes_on && doubts.waiting == 0 {
                break;
            }
            let estimator = estimator.as_ref().filter(|_| goes_on && doubts.waiting < most);
            let margin = estimator.map(|it| it.margin);
            let (mut batch, mut count) = ([0; TOKENS], 0);
            while count < most
                && let Some(token) = match estimator {
                    None if ESTIMATES => doubts.pop(),
                    _ => tokens.next(),
                }
            {
                if token as i64 >= real_tokens
                    || call.mask.is_some_and(|mask| mask.pointer::<u8>().add(token).read() == 0)
                {
                    (0..slots).for_each(|slot| write_slot(call, token * slots + slot, NONE, 0.0));
                    continue;
                }
                let row = count * width..(count + 1) * width;
                let (logits, values, keys) =
                    (call.logits.row(token), &mut values[row.clone()], &mut keys[row]);
                match estimator {
                    Some(estimator) => estimator.estimate(simd, (call, logits), values, keys),
                    None => scorer.score(simd, logits, values, keys),
                }
                (batch[count], count) = (token, count + 1);
            }
            let (batch, mut in_doubt) = (&batch[..count], 0_u8);

            if let Some(given) = call.given {
                for (lane, &token) in batch.iter().enumerate() {
                    given_ids(given, token, experts, (choices, lane), &mut faults);
                }
            } else {
                let mut blocks = [first_blocks(width / BLOCK); TOKENS];
                if let Some(grouping) = &mut grouping {
                    // Apart from the choice, which would wait for each token's scores.
                    for lane in 0..count {
                        grouping.score(
                            simd,
                            (lane, &keys[lane * width..][..width]),
                            margin.is_some(),
                        );
                    }
                    for (lane, blocks) in blocks[..count].iter_mut().enumerate() {
                        match grouping.keep_best(
                            simd,
                            (lane, &mut keys[lane * width..][..width]),
                            margin,
                        ) {
                            Some(kept) => *blocks = kept,
                            None => in_doubt |= 1 << lane,
                        }
                    }
                }
                for slots in choices.chunks_mut(8) {
                    in_doubt |=
                        select::take_best(simd, (keys, width), &blocks[..count], slots, margin);
                }
            }
            for lane in 0..count.min(TOKENS) {
                let values = &mut values[lane * width..][..width];
                for slot in choices.iter_mut() {
                    let id = slot.ids[lane] as usize;
                    slot.values[lane] = match call.router.score {
                        Score::SparseMixer { jitter } => scorer.mix(values, id, jitter),
                        _ => *values.get(id).unwrap_or(&f32::MIN),
                    };
                }
            }
            weights::finish(call, scorer.has_scores && estimator.is_none(), choices);
            for (lane, &token) in batch.iter().enumerate() {
                match ESTIMATES && in_doubt >> lane & 1 != 0 {
                    true => doubts.push(token),
                    false => write_token(call, token, (choices, lane % TOKENS)),
                }
            }
        }
        *left = tokens;
        host::report(call.status, faults);
    }
}

/// # Safety
///
/// As for [`write_slot`], and the lane's ids are experts' or [`NONE`].
#[inline(always)]
unsafe fn write_token(call: &RouteCall, token: usize, (choices, lane): (&[Choices], usize)) {
    let (experts, top_k, slots) = (call.logits.cols, call.top_k, call.ids.cols);
    // SAFETY: the caller's promise.
    unsafe {
        for (slot, choice) in choices.iter().enumerate() {
            // Vectorised, this gathers, which is slower.
            one_at_a_time();
            let (id, mut weight) = (choice.ids[lane], choice.values[lane]);
            if let Some(scales) = call.expert_scales.filter(|_| id != NONE) {
                weight *= rows::float(scales.address, scales.dtype, id as usize);
            }
            write_slot(call, token * slots + slot, id, weight);
        }
        for slot in top_k..slots {
            let id = (experts + slot - top_k) as u32;
            write_slot(call, token * slots + slot, id, call.shared_weight);
        }
    }
}

/// # Safety
///
/// The matrices are valid.
unsafe fn given_ids(
    given: GivenIds,
    token: usize,
    experts: usize,
    (choices, lane): (&mut [Choices], usize),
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
    for (slot, choice) in choices.iter_mut().enumerate() {
        let entry = row.map_or(-1, |row| table.get(row * given.table.cols + slot));
        choice.ids[lane] =
            in_range(entry, experts, Faults::BAD_ID, faults).map_or(NONE, |id| id as u32);
    }
}
