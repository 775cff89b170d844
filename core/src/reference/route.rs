use super::{Cells, Reference, in_range};
use crate::limits::{MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K};
use crate::math::{clean, exp, sigmoid, sqrt_softplus, sum};
use crate::ops::{RawStream, RouteCall, Routing};
use crate::{DType, Faults, Groups, Renormalize, Result, Score, host};

/// A slot's expert and weight, unless it is skipped.
type Slot = Option<(usize, f32)>;

impl Routing for Reference {
    unsafe fn route(&self, _: RawStream, call: &RouteCall) -> Result<()> {
        let (tokens, experts, slots) = (call.logits.rows, call.logits.cols, call.ids.cols);
        // SAFETY: the caller vouches for every matrix of the call.
        let cells = |matrix| unsafe { Cells::of(matrix) };
        // SAFETY: likewise for its addresses.
        let dense = |address, dtype, cols| unsafe { Cells::dense(address, dtype, tokens, cols) };
        let router = TokenRouter {
            call,
            logits: cells(call.logits),
            bias: call.bias.map(cells),
            expert_scales: call.expert_scales.map(cells),
            given: call.given.map(|given| (cells(given.table), given.rows.map(cells))),
        };
        let (ids, weights) = (cells(call.ids), dense(call.weights, DType::F32, slots));
        let real_tokens = call.token_count.map_or(i64::MAX, |count| cells(count).integer(0, 0));
        let mask = call.mask.map(|mask| dense(mask, DType::U8, 1));

        let mut faults = Faults::NONE;
        let mut taken = [0; MAX_EXPERTS];
        for token in 0..tokens {
            if token % call.sequence_length == 0 {
                taken.fill(0);
            }
            let is_real =
                (token as i64) < real_tokens && mask.is_none_or(|mask| mask.integer(token, 0) != 0);
            let routed = is_real.then(|| router.route(token, &mut faults));
            for slot in 0..slots {
                let choice = match &routed {
                    None => None,
                    Some(routed) if slot < call.top_k => routed[slot].filter(|&(expert, _)| {
                        taken[expert] += 1;
                        call.router.expert_capacity.is_none_or(|most| taken[expert] <= most)
                    }),
                    Some(_) => Some((experts + slot - call.top_k, call.shared_weight)),
                };
                ids.set_integer(token, slot, choice.map_or(-1, |(expert, _)| expert as i64));
                weights.set_float(token, slot, choice.map_or(0.0, |(_, weight)| weight));
            }
        }
        // SAFETY: the caller vouches for the status word.
        unsafe { host::report(call.status, faults) };
        Ok(())
    }
}

struct TokenRouter<'a> {
    call: &'a RouteCall,
    logits: Cells,
    bias: Option<Cells>,
    expert_scales: Option<Cells>,
    given: Option<(Cells, Option<Cells>)>,
}

impl TokenRouter<'_> {
    fn route(&self, token: usize, faults: &mut Faults) -> [Slot; MAX_TOP_K] {
        let router = self.call.router;
        let mut logits = [0.0; MAX_EXPERTS];
        let logits = &mut logits[..self.logits.cols()];
        for (expert, logit) in logits.iter_mut().enumerate() {
            *logit = clean(self.logits.float(token, expert));
        }
        let mut routed = [None; MAX_TOP_K];
        let slots = &mut routed[..self.call.top_k];
        match router.score {
            Score::SparseMixer { jitter } => sparse_mixer(logits, jitter, slots),
            _ => self.by_score(token, logits, slots, faults),
        }
        for (expert, weight) in slots.iter_mut().flatten() {
            *weight *= router.scale;
            if let Some(scales) = self.expert_scales {
                *weight *= scales.float(0, *expert);
            }
        }
        routed
    }

    fn by_score(&self, token: usize, logits: &[f32], slots: &mut [Slot], faults: &mut Faults) {
        let router = self.call.router;
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total = sum(logits.iter().map(|logit| exp(logit - largest)));
        let score = |expert: usize| match router.score {
            Score::Sigmoid => sigmoid(logits[expert]),
            Score::SqrtSoftplus => sqrt_softplus(logits[expert]),
            _ => exp(logits[expert] - largest) / total,
        };

        let mut keys = [None; MAX_EXPERTS];
        let keys = &mut keys[..logits.len()];
        for (expert, key) in keys.iter_mut().enumerate() {
            let by_logit = router.bias_on_logits || self.call.ranks_by_logit();
            let rank = if by_logit { logits[expert] } else { score(expert) };
            *key = Some(self.bias.map_or(rank, |bias| clean(rank + bias.float(0, expert))));
        }
        if let Some(groups) = router.groups {
            keep_best_groups(keys, groups);
        }
        for (index, slot) in slots.iter_mut().enumerate() {
            let expert = match self.given {
                Some(given) => given_id(given, token, index, logits.len(), faults),
                None => take_best(keys),
            };
            *slot = expert.map(|expert| (expert, score(expert)));
        }

        if self.call.softmax_of_chosen() {
            let chosen = slots.iter().flatten().map(|&(expert, _)| logits[expert]);
            let largest = chosen.fold(f32::MIN, f32::max);
            for (expert, weight) in slots.iter_mut().flatten() {
                *weight = exp(logits[*expert] - largest);
            }
        }
        if let Some(Renormalize { eps, floor }) = router.renormalize {
            let total = sum(slots.iter().map(|slot| slot.map_or(0.0, |(_, weight)| weight)));
            let divisor = (total + eps).max(floor);
            for (_, weight) in slots.iter_mut().flatten() {
                *weight = if divisor == 0.0 { 0.0 } else { *weight / divisor };
            }
        }
    }
}

fn given_id(
    (table, rows): (Cells, Option<Cells>),
    token: usize,
    slot: usize,
    experts: usize,
    faults: &mut Faults,
) -> Option<usize> {
    let row = rows.map_or(token as i64, |rows| rows.integer(0, token));
    let row = in_range(row, table.rows(), Faults::BAD_ID, faults)?;
    in_range(table.integer(row, slot), experts, Faults::BAD_ID, faults)
}

/// Removes the largest key and returns its index, the lowest among equals.
fn take_best(keys: &mut [Option<f32>]) -> Option<usize> {
    let best = (0..keys.len()).reduce(|best, i| if keys[i] > keys[best] { i } else { best })?;
    keys[best].take().map(|_| best)
}

fn keep_best_groups(keys: &mut [Option<f32>], groups: Groups) {
    let size = keys.len() / groups.count;
    let mut scores = [None; MAX_GROUPS];
    for (score, group) in scores.iter_mut().zip(keys.chunks(size)) {
        let (mut first, mut second) = (f32::MIN, f32::MIN);
        for &key in group.iter().flatten() {
            second = second.max(first.min(key));
            first = first.max(key);
        }
        *score = Some(if groups.best == 1 { first } else { first + second });
    }
    for _ in 0..groups.keep {
        take_best(&mut scores);
    }
    for (rejected, group) in scores.iter().zip(keys.chunks_mut(size)) {
        if rejected.is_some() {
            group.fill(None);
        }
    }
}

fn sparse_mixer(logits: &[f32], jitter: f32, slots: &mut [Slot]) {
    let mut keys = [None; MAX_EXPERTS];
    let keys = &mut keys[..logits.len()];
    for (key, &logit) in keys.iter_mut().zip(logits) {
        *key = Some(logit);
    }
    for slot in slots {
        *slot = take_best(keys).map(|best| {
            let largest = logits[best];
            let is_close = |x: f32| largest - x <= 2.0 * jitter * x.abs().max(largest);
            let shares = keys.iter().enumerate().map(|(expert, key)| match *key {
                _ if expert == best => 1.0,
                Some(x) if is_close(x) => exp(x - largest),
                _ => 0.0,
            });
            (best, 1.0 / sum(shares))
        });
    }
}
