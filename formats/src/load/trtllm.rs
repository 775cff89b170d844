//! TensorRT-LLM's expert statistics: `meta_info.json`, and `rank<N>.safetensors` for each rank.

use std::path::Path;

use moeity_core::limits::{MAX_EXPERT_SLOTS, MAX_LAYERS};

use crate::document::Document;
use crate::number::{index, widen};
use crate::table::Table;
use crate::{Error, Result, TensorFile};

pub(super) const META: &str = "meta_info.json";

pub(super) fn is_rank_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let rank = name.strip_prefix("rank").and_then(|rest| rest.strip_suffix(".safetensors"));
    rank.is_some_and(|rank| rank.parse::<u32>().is_ok())
}

/// A row for each layer up to the last that has counts.
pub(super) fn read(path: &Path, file: &TensorFile) -> Result<Table> {
    let (mut experts, mut sums, mut counts) = (experts_beside(path)?, Vec::new(), Vec::new());
    for name in file.names() {
        let Some(layer) = layer_of(&name) else { continue };
        let (info, bytes) = file.raw(&name)?;
        let fault = |why: String| Err(file.error(format!("`{name}` {why}")));
        let cols = *experts.get_or_insert(info.shape.last().copied().unwrap_or(0));
        counts.clear();
        if layer >= MAX_LAYERS || cols > MAX_EXPERT_SLOTS {
            let limits = format!("{MAX_LAYERS} layers or {MAX_EXPERT_SLOTS} experts");
            return fault(format!("is beyond the limit of {limits}"));
        } else if info.shape != [cols] {
            return fault(format!("has shape {:?}, expected [{cols}]", info.shape));
        } else if !widen(info.dtype, bytes, &mut counts) {
            return fault(format!("has type {}, expected integers", info.dtype));
        } else if let Err((expert, why)) = super::check_counts(&counts) {
            return fault(format!("{why} for expert {expert}"));
        }
        sums.resize(sums.len().max((layer + 1) * cols), 0.0);
        sums[layer * cols..].iter_mut().zip(&counts).for_each(|(sum, count)| *sum += count);
    }
    match experts.filter(|_| !sums.is_empty()) {
        Some(cols) => Ok(Table { rows: sums.len() / cols, cols, values: sums }),
        None => Err(file.error(
            "has no load: it is not a moeity recording, and no tensor is called <iteration>_<layer>",
        )),
    }
}

fn layer_of(name: &str) -> Option<usize> {
    let (iteration, layer) = name.split_once('_')?;
    iteration.parse::<u64>().and(layer.parse()).ok()
}

fn experts_beside(path: &Path) -> Result<Option<usize>> {
    let meta = path.with_file_name(META);
    if !meta.is_file() {
        return Ok(None);
    }
    let document = Document::open(&meta)?;
    let experts = document.root().require("num_experts").and_then(|it| it.number("num_experts"));
    let experts = experts.map_err(|why| Error::input(&meta, why))?;
    let fault = || format!("`num_experts` is {experts}, expected 1 to {MAX_EXPERT_SLOTS}");
    let count = index(experts, MAX_EXPERT_SLOTS + 1).filter(|&count| count > 0);
    count.map(Some).ok_or_else(|| Error::input(&meta, fault()))
}
