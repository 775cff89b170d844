//! What each engine's file says, before it is fitted to a model.

use moeity_core::limits::MAX_LAYERS;

use super::PlacementFormat;
use crate::document::Node;
use crate::error::Reason;
use crate::number::index;

const SGLANG: [&str; 2] = ["physical_to_logical_map", "last_physical_to_logical_map"];
const ASCEND: &str = "layer_list";
const TRTLLM: &str = "initial_global_assignments";

#[derive(Default)]
pub(super) struct Map {
    /// Never 0.
    pub slots: usize,
    /// `[rows, slots]`.
    pub experts: Vec<f64>,
    /// Each row's layer, if the file numbers them.
    pub layers: Option<Vec<usize>>,
    /// The ranks, if the file says.
    pub ranks: Option<usize>,
}

pub(crate) fn is_placement(root: Node) -> bool {
    [SGLANG[0], ASCEND, TRTLLM].iter().any(|key| root.get(key).is_ok_and(|it| it.is_some()))
}

/// Whether a new placement of `format` in its place would lose nothing else.
pub(super) fn has_nothing_else(root: Node, format: PlacementFormat) -> bool {
    let is_rewritten = |(key, value): &(String, Node)| match (format, &**key) {
        (PlacementFormat::Sglang, key) => key == SGLANG[0],
        (PlacementFormat::Ascend, key) => [ASCEND, "moe_layer_count"].contains(&key),
        // Ours says 0, which turns the engine's own rebalancing off.
        (PlacementFormat::Trtllm, "layer_updates_per_iter") => {
            value.number(key).is_ok_and(|updates| updates == 0.0)
        }
        (PlacementFormat::Trtllm, key) => [TRTLLM, "num_slots"].contains(&key),
    };
    root.entries().is_ok_and(|entries| entries.iter().all(is_rewritten))
}

pub(super) fn map(mut root: Node) -> Result<Map, Reason> {
    // TensorRT-LLM also takes the balancer's keys inside its options.
    for key in ["moe_config", "load_balancer"] {
        root = root.get(key)?.unwrap_or(root);
    }
    let map = if let Some(table) = root.get(SGLANG[0])?.or(root.get(SGLANG[1])?) {
        let table = table.table(SGLANG[0])?;
        Map { slots: table.cols, experts: table.values, ..Map::default() }
    } else if root.get(ASCEND)?.is_some() {
        ascend(root)?
    } else if root.get(TRTLLM)?.is_some() {
        trtllm(root)?
    } else {
        let expected = format!("`{}`, `{ASCEND}` or `{TRTLLM}`", SGLANG[0]);
        return Err(format!("has no placement: expected {expected}, and {}", root.describe()));
    };
    if map.experts.is_empty() { Err("has an empty placement".to_owned()) } else { Ok(map) }
}

/// Like the engine, it goes by position and ignores `layer_id` and `device_id`.
fn ascend(root: Node) -> Result<Map, Reason> {
    let (mut map, mut layers, mut width) = (Map::default(), 0, None);
    root.require(ASCEND)?.for_each(ASCEND, &mut |layer| {
        let mut devices = 0;
        layer.require("device_list")?.for_each("device_list", &mut |device| {
            let start = map.experts.len();
            device.require("device_expert")?.numbers("device_expert", &mut map.experts)?;
            let found = map.experts.len() - start;
            let first = *width.get_or_insert(found);
            if found != first {
                let place = format!("device {devices} of layer {layers}");
                return Err(format!(
                    "is ragged: {place} has {found} experts, the first has {first}"
                ));
            }
            devices += 1;
            Ok(())
        })?;
        check_count(layer, "device_count", devices)?;
        let first = *map.ranks.get_or_insert(devices);
        if devices != first {
            return Err(format!(
                "is ragged: layer {layers} has {devices} devices, the first has {first}"
            ));
        }
        map.slots = devices * width.unwrap_or(0);
        layers += 1;
        Ok(())
    })?;
    check_count(root, "moe_layer_count", layers)?;
    Ok(map)
}

fn trtllm(root: Node) -> Result<Map, Reason> {
    let (mut map, mut layers) = (Map::default(), Vec::new());
    for (key, row) in root.require(TRTLLM)?.entries()? {
        let layer = key.parse().ok().and_then(|layer| index(layer, MAX_LAYERS));
        let layer = layer.filter(|layer| !layers.contains(layer)).ok_or_else(|| {
            format!("`{TRTLLM}` has the key {key:.40?}, expected a new layer below {MAX_LAYERS}")
        })?;
        let start = map.experts.len();
        row.numbers(TRTLLM, &mut map.experts)?;
        let (slots, first) = (map.experts.len() - start, map.slots);
        if !layers.is_empty() && slots != first {
            return Err(format!("is ragged: layer {layer} has {slots} slots, another has {first}"));
        }
        map.slots = slots;
        layers.push(layer);
    }
    check_count(root, "num_slots", map.slots)?;
    Ok(Map { layers: Some(layers), ..map })
}

fn check_count(node: Node, key: &str, found: usize) -> Result<(), Reason> {
    match node.get(key)?.map(|count| count.number(key)).transpose()? {
        Some(count) if count != found as f64 => {
            Err(format!("`{key}` is {count}, but it lists {found}"))
        }
        _ => Ok(()),
    }
}
