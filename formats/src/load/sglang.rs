//! SGLang's dumps, and its files of `logical_count`.

use moeity_core::limits::{MAX_EXPERT_SLOTS, MAX_LAYERS};

use super::{Counts, LoadFormat};
use crate::document::Node;
use crate::error::Reason;
use crate::number::index;
use crate::table::Table;

const LOGICAL: &str = "logical_count";
const PHYSICAL: &str = "global_physical_count";
const IDS: &str = "topk_ids_of_layer";
const MAP: &str = "last_physical_to_logical_map";

pub(super) fn read(root: Node) -> Result<Counts, Reason> {
    if let Some(counts) = root.get(LOGICAL)? {
        let mut sum = None;
        counts.tables(LOGICAL, &mut |step| {
            let zeros = || Table { values: vec![0.0; step.values.len()], ..*step };
            add(sum.get_or_insert_with(zeros), step, LOGICAL, "expert")
        })?;
        let sum = sum.filter(|sum| !sum.values.is_empty()).ok_or("`logical_count` is empty")?;
        return Ok(Counts { format: LoadFormat::LogicalCount, by_expert: sum, by_slot: None });
    } else if let Some(records) = root.get("records")? {
        return passes(records, &root.require(MAP)?.table(MAP)?);
    }
    let keys = root.describe();
    Err(match crate::placement::is_placement(root) {
        true => format!("is a placement, not a load: {keys}"),
        false => format!("has no load: expected `logical_count` or `records`, and {keys}"),
    })
}

/// Sums the slots over all passes, and gives each slot's sum to its expert in `map`.
fn passes(records: Node, map: &Table) -> Result<Counts, Reason> {
    if map.values.is_empty() || map.rows > MAX_LAYERS {
        return Err(format!("`{MAP}` has shape [{}, {}]", map.rows, map.cols));
    }
    let mut slots = Table { values: vec![0.0; map.values.len()], ..*map };
    records.for_each("records", &mut |record| match record.get(PHYSICAL)? {
        Some(counts) => counts.tables(PHYSICAL, &mut |it| add(&mut slots, it, PHYSICAL, "slot")),
        None if let Some(ids) = record.get(IDS)? => count_ids(&mut slots, ids),
        None => Err(format!("has a record with neither `{PHYSICAL}` nor `{IDS}`")),
    })?;
    let expert = |(at, &value): (usize, &f64)| {
        let (layer, slot) = (at / map.cols, at % map.cols);
        index(value, map.cols.min(MAX_EXPERT_SLOTS))
            .ok_or_else(|| format!("`{MAP}` has expert {value} in slot {slot} of layer {layer}"))
    };
    let experts: Vec<_> = map.values.iter().enumerate().map(expert).collect::<Result<_, _>>()?;
    let cols = experts.iter().max().map_or(0, |last| last + 1);
    let mut values = vec![0.0; map.rows * cols];
    for (at, (expert, count)) in experts.into_iter().zip(&slots.values).enumerate() {
        values[at / map.cols * cols + expert] += count;
    }
    let by_expert = Table { rows: map.rows, cols, values };
    Ok(Counts { format: LoadFormat::SglangPasses, by_expert, by_slot: Some(slots) })
}

fn count_ids(slots: &mut Table, ids: Node) -> Result<(), Reason> {
    let mut layers = slots.values.chunks_mut(slots.cols);
    ids.tables(IDS, &mut |ids| {
        let counts = layers.next().ok_or(format!("`{IDS}` has more layers than `{MAP}`"))?;
        for &id in ids.values.iter().filter(|&&id| id != -1.0) {
            let slots = counts.len();
            let fault = || format!("`{IDS}` has the id {id}, but there are {slots} slots");
            counts[index(id, slots).ok_or_else(fault)?] += 1.0;
        }
        Ok(())
    })
}

/// Checks each step by itself, since a sum can hide a negative count.
fn add(sum: &mut Table, step: &Table, name: &str, column: &str) -> Result<(), Reason> {
    let [found, expected] = [step, sum].map(|table| [table.rows, table.cols]);
    if found != expected {
        return Err(format!("`{name}` is ragged: a pass has shape {found:?}, not {expected:?}"));
    }
    super::check_counts(&step.values).map_err(|(at, fault)| {
        format!("`{name}` {fault} for {column} {} of layer {}", at % step.cols, at / step.cols)
    })?;
    sum.values.iter_mut().zip(&step.values).for_each(|(sum, count)| *sum += count);
    Ok(())
}
