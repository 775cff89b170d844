//! Choosing the best keys, which are integers in the order of their floats.

use moeity_core::Groups;
use moeity_core::limits::MAX_GROUPS;

use crate::simd::{MAX_LANES, Simd, one_at_a_time};

/// Below every real key.
pub const INELIGIBLE: i32 = i32::MIN;
/// Keys come in whole blocks, padded with [`INELIGIBLE`].
pub const BLOCK: usize = 64;
/// Up to this many candidates are ranked by comparing all pairs, which has no branch.
pub const FEW: usize = 16;

/// Flips the magnitude of negative values, both ways.
#[inline(always)]
fn flip(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

#[inline(always)]
pub fn key_of(x: f32) -> i32 {
    // Adding zero turns −0 into +0.
    flip((x + 0.0).to_bits() as i32)
}

#[inline(always)]
pub fn value_of(key: i32) -> f32 {
    f32::from_bits(flip(key) as u32)
}

/// A value that at least `k` keys reach: the k-th best of the columns' maxima.
#[inline(always)]
fn threshold<const COLUMNS: usize>(keys: &[i32], k: usize) -> i32 {
    let mut maxima = [INELIGIBLE; COLUMNS];
    for row in keys.as_chunks::<COLUMNS>().0 {
        one_at_a_time();
        for column in 0..COLUMNS {
            maxima[column] = maxima[column].max(row[column]);
        }
    }
    let mut reaching = [0; COLUMNS];
    // Broadcasts from memory are free, and shuffles are not.
    for &other in std::hint::black_box(&maxima) {
        one_at_a_time();
        for column in 0..COLUMNS {
            reaching[column] += i32::from(other >= maxima[column]);
        }
    }
    let mut best = INELIGIBLE;
    for column in 0..COLUMNS {
        best = best.max(if reaching[column] >= k as i32 { maxima[column] } else { INELIGIBLE });
    }
    best
}

/// Writes the indices of the best keys, best first and the lowest among equals. There are enough
/// eligible ones, and `candidates` is longer than `keys`.
#[inline(always)]
pub fn top<S: Simd>(simd: S, keys: &[i32], candidates: &mut [u32], best: &mut [u32]) {
    let k = best.len();
    let threshold = match k {
        ..=8 => threshold::<16>(keys, k),
        9..=20 => threshold::<32>(keys, k),
        _ => threshold::<BLOCK>(keys, k),
    };
    let mut count = 0;
    for (block, values) in keys.as_chunks::<BLOCK>().0.iter().enumerate() {
        // Once there are k, a later key that only equals the threshold cannot win.
        let bar = if count < k { threshold.saturating_sub(1) } else { threshold };
        let mut found = 0_u64;
        for (part, values) in values.as_chunks::<MAX_LANES>().0.iter().enumerate() {
            found |= u64::from(simd.above(values, bar)) << (part * MAX_LANES);
        }
        while found != 0 {
            let lane = found.trailing_zeros() as usize;
            found &= found - 1;
            candidates[count] = (block * BLOCK + lane) as u32;
            count += usize::from((count < k) | (values[lane] > threshold));
        }
    }
    match count {
        ..=FEW => rank::<FEW>(keys, &candidates[..count], best),
        17..=32 => rank::<32>(keys, &candidates[..count], best),
        _ => {
            candidates[..count].sort_unstable_by_key(|&index| (!keys[index as usize], index));
            best.copy_from_slice(&candidates[..k]);
        }
    }
}

/// Puts each of up to `N` ascending indices where the number of those that beat it says.
#[inline(always)]
fn rank<const N: usize>(keys: &[i32], candidates: &[u32], best: &mut [u32]) {
    let (mut theirs, mut ranks, mut order) = ([INELIGIBLE; N], [0; N], [0; N]);
    for (key, &index) in theirs.iter_mut().zip(candidates) {
        *key = keys[index as usize];
    }
    for (other, &key) in std::hint::black_box(&theirs).iter().enumerate() {
        one_at_a_time();
        for own in 0..N {
            // An earlier key wins a tie. No real key is the largest integer, so this cannot overflow.
            ranks[own] +=
                u32::from(key.wrapping_add(i32::from((other as i32) < own as i32)) > theirs[own]);
        }
    }
    for (&rank, &index) in ranks.iter().zip(candidates) {
        order[rank as usize % N] = index;
    }
    best.copy_from_slice(&order[..best.len()]);
}

/// The two best of a group's keys.
#[inline(always)]
fn best_two(keys: &[i32]) -> (i32, i32) {
    let (mut first, mut second) = ([INELIGIBLE; 8], [INELIGIBLE; 8]);
    let (rows, rest) = keys.as_chunks::<8>();
    let mut last = [INELIGIBLE; 8];
    if !rest.is_empty() {
        last[..rest.len()].copy_from_slice(rest);
    }
    let mut take = |row: &[i32; 8]| {
        for i in 0..8 {
            second[i] = second[i].max(first[i].min(row[i]));
            first[i] = first[i].max(row[i]);
        }
    };
    rows.iter().for_each(&mut take);
    take(&last);
    let (mut best, mut winners, mut next) = (INELIGIBLE, 0, INELIGIBLE);
    first.iter().for_each(|&key| best = best.max(key));
    for i in 0..8 {
        winners += i32::from(first[i] == best);
        next = next.max(if first[i] == best { second[i] } else { first[i] });
    }
    (best, if winners > 1 { best } else { next })
}

/// Makes the keys outside the best groups ineligible.
#[inline(always)]
pub fn keep_best_groups(keys: &mut [i32], groups: Groups, scores: &mut [i32; MAX_GROUPS]) {
    let (size, scores) = (keys.len() / groups.count, &mut scores[..groups.count]);
    for (score, group) in scores.iter_mut().zip(keys.chunks_exact(size)) {
        let (first, second) = best_two(group);
        *score = if groups.best == 1 { first } else { key_of(value_of(first) + value_of(second)) };
    }
    for (own, group) in keys.chunks_exact_mut(size).enumerate() {
        let mut beaten_by = 0;
        for (other, &score) in scores.iter().enumerate() {
            beaten_by +=
                u32::from((score > scores[own]) | ((score == scores[own]) & (other < own)));
        }
        let ceiling = if (beaten_by as usize) < groups.keep { i32::MAX } else { INELIGIBLE };
        let (rows, rest) = group.as_chunks_mut::<8>();
        for row in rows {
            one_at_a_time();
            *row = row.map(|key| key.min(ceiling));
        }
        rest.iter_mut().for_each(|key| *key = ceiling.min(*key));
    }
}
