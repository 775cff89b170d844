//! Choosing the best keys of up to eight tokens. Keys are integers in the order of their floats.
//!
//! Sorting networks see each key with its expert's number in place of its last bits, which settles
//! exact ties at no cost. Their choice is then checked against the whole keys, and mended for a
//! token whose near ties those bits would have settled.

use moeity_core::limits::MAX_EXPERTS;

use super::network::{across, merged, sorted};
use super::weights::{Choices, TOKENS};
use crate::simd::{Keys, Simd, one_at_a_time};

/// Below every real key, also without its last bits.
pub const INELIGIBLE: i32 = i32::MIN;
/// Keys come in whole blocks, padded with [`INELIGIBLE`].
pub const BLOCK: usize = 32;

/// A bit for each block that a token may choose from.
pub type Blocks = u64;

static NUMBERS: [i32; MAX_EXPERTS] = {
    assert!(MAX_EXPERTS <= BLOCK * Blocks::BITS as usize);
    let (mut numbers, mut expert) = ([0; MAX_EXPERTS], 0);
    while expert < MAX_EXPERTS {
        numbers[expert] = expert as i32;
        expert += 1;
    }
    numbers
};

/// Flips the magnitude of negative values, both ways.
#[inline(always)]
fn flip(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

/// The key of a value that is neither NaN nor −0.
#[inline(always)]
pub fn key_of(x: f32) -> i32 {
    flip(x.to_bits() as i32)
}

#[inline(always)]
pub fn value_of(key: i32) -> f32 {
    f32::from_bits(flip(key) as u32)
}

/// The first `count` blocks, which is at least one.
#[inline(always)]
pub fn first_blocks(count: usize) -> Blocks {
    Blocks::MAX >> (Blocks::BITS as usize - count)
}

/// The first expert of each block.
#[inline(always)]
fn starts(mut blocks: Blocks) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let start = (blocks != 0).then(|| blocks.trailing_zeros() as usize * BLOCK)?;
        blocks &= blocks - 1;
        Some(start)
    })
}

#[inline(always)]
fn vectors(values: &[i32], start: usize) -> &[[i32; 8]] {
    values[start..start + BLOCK].as_chunks().0
}

/// Takes two more blocks, if there are, and sorts their numbered keys in each lane.
#[inline(always)]
fn next_list<S: Simd>(
    simd: S,
    keys: &[i32],
    starts: &mut impl Iterator<Item = usize>,
    last_bits: S::Keys,
) -> [S::Keys; 8] {
    let mut list = [simd.keys([INELIGIBLE; 8]); 8];
    for half in 0..2 {
        if let Some(start) = starts.next() {
            let (keys, numbers) = (vectors(keys, start), vectors(&NUMBERS, start));
            for i in 0..4 {
                list[4 * half + i] = simd.keys(keys[i]).or(last_bits).sub(simd.keys(numbers[i]));
            }
        }
    }
    sorted(list)
}

/// Writes the ids of up to eight slots, best first and the lowest among equals, and makes those
/// keys ineligible. Each token has a row of `width` keys, with enough eligible ones in its `blocks`.
///
/// If the keys are estimates with a `margin`, it returns a bit for each token that is in doubt.
#[inline(always)]
pub fn take_best<S: Simd>(
    simd: S,
    (keys, width): (&mut [i32], usize),
    blocks: &[Blocks],
    slots: &mut [Choices],
    margin: Option<i32>,
) -> u8 {
    let (last_bits, lowest) = (width.next_power_of_two() as i32 - 1, simd.keys([INELIGIBLE; 8]));
    let mut lists = [[lowest; 8]; TOKENS];
    for (token, (list, &blocks)) in lists.iter_mut().zip(blocks).enumerate() {
        let (keys, starts) = (&keys[token * width..][..width], &mut starts(blocks));
        let mut best = next_list(simd, keys, starts, simd.keys([last_bits; 8]));
        for _ in 1..blocks.count_ones().div_ceil(2) {
            best = merged(best, next_list(simd, keys, starts, simd.keys([last_bits; 8])));
        }
        *list = best;
    }

    let mut taken = [[INELIGIBLE; TOKENS]; 8];
    for ((slot, best), taken) in
        slots.iter_mut().zip(&across(&mut lists, blocks.len())).zip(&mut taken)
    {
        slot.ids = best.or(simd.keys([last_bits; 8])).sub(*best).lanes().map(i32::cast_unsigned);
        one_at_a_time();
        for (token, (taken, &id)) in taken.iter_mut().zip(&slot.ids).enumerate().take(blocks.len())
        {
            *taken = std::mem::replace(&mut keys[token * width + id as usize], INELIGIBLE);
        }
    }

    // The choice is right if the keys taken never rise, and none that is left is above them.
    let mut left = [[lowest]; TOKENS];
    for (token, ([left], &blocks)) in left.iter_mut().zip(blocks).enumerate() {
        let (keys, mut best) = (&keys[token * width..][..width], lowest);
        for start in starts(blocks) {
            let keys = vectors(keys, start);
            let (a, b) = (simd.keys(keys[0]), simd.keys(keys[1]));
            best = best.max(a.max(b).max(simd.keys(keys[2]).max(simd.keys(keys[3]))));
        }
        *left = best;
    }
    let ([mut next], mut wrong) = (across(&mut left, blocks.len()), simd.keys([0; 8]));
    let lowering = simd.keys([margin.unwrap_or(0); 8]);
    for &taken in taken[..slots.len()].iter().rev() {
        wrong = wrong.or(next.above(simd.keys(taken).sub(lowering)));
        next = simd.keys(taken);
    }
    let wrong = wrong.signs();
    if margin.is_some() {
        return wrong;
    }
    if wrong != 0 {
        for (token, &blocks) in
            blocks.iter().enumerate().filter(|(token, _)| wrong >> token & 1 != 0)
        {
            let keys = &mut keys[token * width..][..width];
            for (slot, taken) in slots.iter().zip(taken) {
                keys[slot.ids[token] as usize] = taken[token];
            }
            let floor =
                taken[..slots.len()].iter().fold(i32::MAX, |floor, taken| floor.min(taken[token]));
            for (slot, id) in slots.iter_mut().zip(best_from(simd, floor, keys, blocks)) {
                (slot.ids[token], keys[id]) = (id as u32, INELIGIBLE);
            }
        }
    }
    0
}

/// The ids of the eight best keys that reach `floor`, which is a real key.
#[inline(always)]
fn best_from<S: Simd>(simd: S, floor: i32, keys: &[i32], blocks: Blocks) -> [usize; 8] {
    // A key above the complement of its id.
    let mut best = [i64::MIN; 8];
    for start in starts(blocks) {
        let mut found = 0_u32;
        for (i, &keys) in vectors(keys, start).iter().enumerate() {
            found |= u32::from(!simd.keys([floor; 8]).above(simd.keys(keys)).signs()) << (8 * i);
        }
        while found != 0 {
            let id = start + found.trailing_zeros() as usize;
            found &= found - 1;
            let mut carried = i64::from(keys[id]) << 32 | i64::from(!(id as u32));
            for place in &mut best {
                (*place, carried) = (carried.max(*place), carried.min(*place));
            }
        }
    }
    best.map(|entry| !(entry as u32) as usize)
}
