//! What it costs to go from one row to another, and how to pay less for the same balance.

use std::cmp::Reverse;

use super::layer::{Layer, Row};
use super::pack::VACANT;

/// Reorders each rank of `row` so that what it had in `old` stays in its slot. Returns the moves:
/// the pairs of a rank and an expert that are new.
pub(crate) fn keep_slots(layer: &Layer, old: &[u32], row: &mut [u32]) -> usize {
    let (mut unplaced, mut is_held) =
        (vec![0_u32; layer.weights.len()], vec![false; layer.weights.len()]);
    let (mut wanted, mut moves) = (Vec::new(), 0);
    for (old, new) in old.chunks(layer.width()).zip(row.chunks_mut(layer.width())) {
        wanted.clear();
        wanted.extend(new.iter().map(|&expert| expert as usize));
        wanted.iter().for_each(|&expert| unplaced[expert] += 1);
        for (slot, &expert) in new.iter_mut().zip(old) {
            let stays = unplaced[expert as usize] > 0;
            unplaced[expert as usize] -= u32::from(stays);
            is_held[expert as usize] = stays || is_held[expert as usize];
            *slot = if stays { expert } else { VACANT };
        }
        let mut vacancies = new.iter_mut().filter(|slot| **slot == VACANT);
        for &expert in &wanted {
            if unplaced[expert] > 0
                && let Some(slot) = vacancies.next()
            {
                unplaced[expert] -= 1;
                moves += usize::from(!std::mem::replace(&mut is_held[expert], true));
                *slot = expert as u32;
            }
        }
        wanted.iter().for_each(|&expert| is_held[expert] = false);
    }
    moves
}

/// Gives each rank's set of experts in `row` to the rank of its pool that has most of it in `old`.
pub(super) fn keep_ranks(layer: &Layer, old: &[u32], row: &[u32]) -> Row {
    let (width, ranks) = (layer.width(), layer.pool_size());
    let mut kept = vec![VACANT; row.len()];
    for start in (0..row.len()).step_by(ranks * width) {
        let pool = start..start + ranks * width;
        let mut holders = vec![Vec::new(); layer.weights.len()];
        for (slot, &expert) in old[pool.clone()].iter().enumerate() {
            holders[expert as usize].push(slot / width);
        }
        let mut pairs = Vec::new();
        for (slot, &expert) in row[pool.clone()].iter().enumerate() {
            pairs.extend(holders[expert as usize].iter().map(|&rank| (slot / width, rank)));
        }
        for (set, rank) in row[pool].chunks(width).zip(match_greedily(pairs, ranks, 1)) {
            kept[start + rank * width..][..width].copy_from_slice(set);
        }
    }
    kept
}

/// A place for each of `items` items, `room` in each place, taking the commonest `pairs` of an
/// item and a place first.
pub(super) fn match_greedily(
    mut pairs: Vec<(usize, usize)>,
    items: usize,
    room: usize,
) -> Vec<usize> {
    pairs.sort_unstable();
    let mut ranked: Vec<_> =
        pairs.chunk_by(|a, b| a == b).map(|run| (Reverse(run.len()), run[0])).collect();
    ranked.sort_unstable();
    let (mut places, mut room) = (vec![None; items], vec![room; items / room]);
    for (_, (item, place)) in ranked {
        if places[item].is_none() && room[place] > 0 {
            places[item] = Some(place);
            room[place] -= 1;
        }
    }
    let mut left = room.iter().enumerate().flat_map(|(place, &room)| (0..room).map(move |_| place));
    places.into_iter().filter_map(|place| place.or_else(|| left.next())).collect()
}
