//! Keeping a token to its best groups of experts.

use moeity_core::Groups;
use moeity_core::limits::MAX_GROUPS;

use super::network::across;
use super::select::{BLOCK, Blocks, INELIGIBLE, first_blocks, key_of, value_of};
use crate::simd::{Keys, Simd, one_at_a_time};

pub type Scores = [[i32; 8]; MAX_GROUPS / 8];

pub struct Grouping<'a> {
    groups: Groups,
    size: usize,
    scores: &'a mut [Scores],
    /// A bit for each group.
    kept: [u8; MAX_GROUPS / 8],
}

impl<'a> Grouping<'a> {
    /// It needs `scores` for each token of a batch.
    #[inline(always)]
    pub fn new(groups: Groups, experts: usize, scores: &'a mut [Scores]) -> Self {
        Self { groups, size: experts / groups.count, scores, kept: [0; _] }
    }

    /// Returns the blocks that hold a scored token's best groups, and makes their other keys ineligible.
    /// If the keys are estimates with a `margin`, it returns `None` when the best are in doubt.
    #[inline(always)]
    pub fn keep_best<S: Simd>(
        &mut self,
        simd: S,
        (token, keys): (usize, &mut [i32]),
        margin: Option<i32>,
    ) -> Option<Blocks> {
        let (Groups { count, keep, .. }, size) = (self.groups, self.size);
        // A score that is lowered by the margin of its two keys also loses to itself.
        let (lowering, places) = margin.map_or((0, keep), |margin| (2 * margin, keep + 1));
        let mut total = 0;
        for set in 0..count.div_ceil(8) {
            let kept = simd
                .keys([places as i32; 8])
                .above(self.ranks(simd, (token, set), lowering))
                .signs();
            self.kept[set] = kept & first_blocks(8.min(count - 8 * set)) as u8;
            total += self.kept[set].count_ones() as usize;
        }
        if margin.is_some() && total < keep {
            return None;
        }
        let (are_blocks, mut blocks) = (size.is_multiple_of(BLOCK), 0);
        for set in 0..count.div_ceil(8) {
            let kept = Blocks::from(self.kept[set]);
            if size == BLOCK {
                blocks |= kept << (8 * set);
                continue;
            }
            for own in 8 * set..count.min(8 * set + 8) {
                let is_kept = kept >> (own % 8) & 1;
                if are_blocks {
                    blocks |= (first_blocks(size / BLOCK) * is_kept) << (own * size / BLOCK);
                } else {
                    let ceiling = if is_kept == 1 { i32::MAX } else { INELIGIBLE };
                    keys[own * size..][..size].iter_mut().for_each(|key| *key = ceiling.min(*key));
                }
            }
        }
        Some(if are_blocks { blocks } else { first_blocks(keys.len() / BLOCK) })
    }

    /// Scores the groups of the batch's `token`.
    #[inline(always)]
    pub fn score<S: Simd>(&mut self, simd: S, (token, keys): (usize, &[i32]), are_estimates: bool) {
        for set in 0..self.groups.count.div_ceil(8) {
            self.scores[token][set] = self.of_set(simd, keys, set, are_estimates);
        }
    }

    /// The scores of a set of eight groups.
    #[inline(always)]
    fn of_set<S: Simd>(&self, simd: S, keys: &[i32], set: usize, are_estimates: bool) -> [i32; 8] {
        let mut lists = [[simd.keys([INELIGIBLE; 8]); 2]; 8];
        for (own, list) in (8 * set..self.groups.count).zip(&mut lists) {
            let keys = &keys[own * self.size..][..self.size];
            *list = match self.size {
                BLOCK => best_two(simd, &keys[..BLOCK]),
                _ => best_two(simd, keys),
            };
        }
        let [first, second] = across(&mut lists, 8);
        if self.groups.best == 1 {
            first.lanes()
        } else if are_estimates {
            first.sub(simd.keys([0; 8]).sub(second)).lanes()
        } else {
            let (mut scores, second) = (first.lanes(), second.lanes());
            for (score, second) in scores.iter_mut().zip(second) {
                *score = key_of(value_of(*score) + value_of(second));
            }
            scores
        }
    }

    /// How many groups beat each of a set, whose scores are lowered.
    #[inline(always)]
    fn ranks<S: Simd>(&self, simd: S, (token, set): (usize, usize), lowering: i32) -> S::Keys {
        let ours = simd.keys(self.scores[token][set]).sub(simd.keys([lowering; 8]));
        let mut ranks = simd.keys([0; 8]);
        let mut distance = simd.keys([0, 1, 2, 3, 4, 5, 6, 7]).sub(simd.keys([-8 * set as i32; 8]));
        for &score in &self.scores[token].as_flattened()[..self.groups.count] {
            one_at_a_time();
            // An earlier score wins a tie. None is the largest integer, so this cannot overflow.
            let score = simd.keys([score; 8]).sub(distance.above(simd.keys([0; 8])));
            (ranks, distance) = (ranks.sub(score.above(ours)), distance.sub(simd.keys([1; 8])));
        }
        ranks
    }
}

/// The best two keys of each lane.
#[inline(always)]
fn best_two<S: Simd>(simd: S, keys: &[i32]) -> [S::Keys; 2] {
    let ((rows, rest), mut last) = (keys.as_chunks(), [INELIGIBLE; 8]);
    for (lane, last) in last.iter_mut().enumerate() {
        *last = rest.get(lane).copied().unwrap_or(INELIGIBLE);
    }
    let (mut first, mut second) = (simd.keys(last), simd.keys([INELIGIBLE; 8]));
    for &row in rows {
        let row = simd.keys(row);
        (first, second) = (first.max(row), second.max(first.min(row)));
    }
    [first, second]
}
