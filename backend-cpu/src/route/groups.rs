//! Keeping a token to its best groups of experts.

use moeity_core::Groups;
use moeity_core::limits::MAX_GROUPS;

use super::network::across;
use super::select::{BLOCK, Blocks, INELIGIBLE, first_blocks, key_of, value_of};
use crate::simd::{Keys, Simd, one_at_a_time};

pub struct Grouping {
    groups: Groups,
    size: usize,
    scores: [[i32; 8]; MAX_GROUPS / 8],
}

impl Grouping {
    #[inline(always)]
    pub fn new(groups: Groups, experts: usize) -> Self {
        Self { groups, size: experts / groups.count, scores: [[INELIGIBLE; _]; _] }
    }

    /// Returns the blocks that hold the best groups, and makes the other keys in those ineligible.
    #[inline(always)]
    pub fn keep_best<S: Simd>(&mut self, simd: S, keys: &mut [i32]) -> Blocks {
        let (Groups { count, keep, .. }, size) = (self.groups, self.size);
        for set in 0..count.div_ceil(8) {
            self.score(simd, keys, set);
        }
        let (are_blocks, mut blocks) = (size.is_multiple_of(BLOCK), 0);
        for set in 0..count.div_ceil(8) {
            let kept = simd.keys([keep as i32; 8]).above(self.ranks(simd, set)).signs();
            let kept = Blocks::from(kept) & first_blocks(8.min(count - 8 * set));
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
        if are_blocks { blocks } else { first_blocks(keys.len() / BLOCK) }
    }

    /// Scores a set of eight groups.
    #[inline(always)]
    fn score<S: Simd>(&mut self, simd: S, keys: &[i32], set: usize) {
        let mut lists = [[simd.keys([INELIGIBLE; 8]); 2]; 8];
        for (own, list) in (8 * set..self.groups.count).zip(&mut lists) {
            let keys = &keys[own * self.size..][..self.size];
            *list = match self.size {
                BLOCK => best_two(simd, &keys[..BLOCK]),
                _ => best_two(simd, keys),
            };
        }
        let [first, second] = across(&mut lists, 8);
        let (first, second, scores) = (first.lanes(), second.lanes(), &mut self.scores[set]);
        *scores = first;
        if self.groups.best > 1 {
            for lane in 0..8 {
                scores[lane] = key_of(value_of(first[lane]) + value_of(second[lane]));
            }
        }
    }

    /// How many groups beat each of a set.
    #[inline(always)]
    fn ranks<S: Simd>(&self, simd: S, set: usize) -> S::Keys {
        let (ours, mut ranks) = (simd.keys(self.scores[set]), simd.keys([0; 8]));
        let mut distance = simd.keys([0, 1, 2, 3, 4, 5, 6, 7]).sub(simd.keys([-8 * set as i32; 8]));
        for &score in &self.scores.as_flattened()[..self.groups.count] {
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
