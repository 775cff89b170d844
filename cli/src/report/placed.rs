//! Another engine's load as a recording, which needs the ranks that held its experts.

use std::path::Path;

use moeity::Recording;
use moeity::balance::Load;
use moeity_core::ops::Split;
use moeity_formats::{LoadFiles, read_placement, read_placement_for};

use crate::failure::Result;

/// The recording, and whether the experts had to be taken to be in order.
pub fn recording(
    files: &LoadFiles,
    placement: Option<&Path>,
    ranks: usize,
) -> Result<(Recording, bool)> {
    let load = &files.load;
    let by_slot = match (placement, &files.by_slot) {
        (Some(path), _) => Some(shared_out(load, path, ranks)?),
        (None, by_slot) => by_slot.as_ref().map(values),
    };
    let (is_assumed, logical) = (by_slot.is_none(), values(load));
    let physical = by_slot.unwrap_or_else(|| logical.clone());
    let slots = physical.len() / load.layers();
    let mut recording = Recording::new(load.layers(), load.experts(), slots, ranks)?;

    // Shares and averages are scaled to whole numbers that keep their ratios.
    let (most, largest) = (logical.iter().copied().fold(0.0, f64::max), 1e12);
    let are_counts = most > 1.0 && most <= largest && logical.iter().all(|it| it.fract() == 0.0);
    let whole = |rows: f64| (if are_counts { rows } else { rows / most * largest }).round() as u64;
    let totals = &mut recording.totals;
    [totals.logical, totals.physical] =
        [logical, physical].map(|values| values.into_iter().map(whole).collect());
    let owners = Split::new(slots, ranks);
    for (layer, by_rank) in totals.physical.chunks(slots).zip(totals.by_rank.chunks_mut(ranks)) {
        for (rank, rows) in by_rank.iter_mut().enumerate() {
            *rows = layer[owners.of(rank)].iter().copied().fold(0, u64::saturating_add);
        }
    }
    Ok((recording, is_assumed))
}

fn values(load: &Load) -> Vec<f64> {
    load.rows().flatten().copied().collect()
}

/// Each slot's rows, if an expert's replicas share its rows evenly.
fn shared_out(load: &Load, placement: &Path, ranks: usize) -> Result<Vec<f64>> {
    let topology = read_placement(placement, ranks, None)?.topology();
    let placement = read_placement_for(placement, topology, load, None)?;
    let mut by_slot = Vec::new();
    for (experts, rows) in placement.rows().zip(load.rows()) {
        let mut replicas = vec![0.0; rows.len()];
        experts.iter().for_each(|&expert| replicas[expert as usize] += 1.0);
        by_slot.extend(experts.iter().map(|&it| rows[it as usize] / replicas[it as usize]));
    }
    Ok(by_slot)
}
