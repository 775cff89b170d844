//! Placements, in the files of three engines.

mod read;
mod write;

use std::path::Path;

use moeity_balance::Load;
use moeity_core::limits::{MAX_EXPERT_SLOTS, MAX_LAYERS};
use moeity_core::{Placement, Topology};

use crate::document::Document;
use crate::number::index;
use crate::{Error, ModelConfig, Result};
use read::Map;
pub(crate) use read::is_placement;
pub(crate) use write::write_table;

/// An engine's file for a placement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PlacementFormat {
    /// JSON with `physical_to_logical_map`, which has a row for dense layers too.
    #[default]
    Sglang,
    /// vllm-ascend's expert map: JSON with the layers that have experts, by position.
    Ascend,
    /// TensorRT-LLM's load balancer: YAML with the layers that have experts, by number.
    Trtllm,
}

/// What a file's rows must fit.
struct Model {
    layers: usize,
    experts: usize,
    /// The layers known to have experts.
    expert_layers: Vec<usize>,
    /// Further layers that the file may have.
    draft_layers: usize,
}

impl Model {
    fn of(config: &ModelConfig) -> Result<Self> {
        Ok(Self {
            layers: config.layers()?,
            experts: config.spec.experts,
            expert_layers: config.expert_layers()?,
            draft_layers: config.draft_layers()?,
        })
    }
}

/// Reads a file of any [`PlacementFormat`], or SGLang's as `.pt`, for `ranks` ranks on one node.
///
/// Rows are by layer number, and those that the file leaves out are [trivial](Placement::trivial).
/// Without a `config`, a file that goes by position is taken to start at layer 0.
pub fn read_placement(
    path: impl AsRef<Path>,
    ranks: usize,
    config: Option<&ModelConfig>,
) -> Result<Placement> {
    let (path, model) = (path.as_ref(), config.map(Model::of).transpose()?);
    let map = read_map(path)?;
    let topology = Topology::new(ranks, map.slots).map_err(|why| Error::input(path, why))?;
    place(&map, topology, model).map_err(|why| Error::input(path, why))
}

/// Like [`read_placement`], for a placement of `topology` from which to plan for `load`. Without a
/// `config`, a file may leave out the layers that have no load.
pub fn read_placement_for(
    path: impl AsRef<Path>,
    topology: Topology,
    load: &Load,
    config: Option<&ModelConfig>,
) -> Result<Placement> {
    let (path, layers) = (path.as_ref(), load.layers());
    let loaded = load.rows().enumerate().filter(|(_, row)| row.iter().any(|&count| count > 0.0));
    let expert_layers = match config.map(ModelConfig::dense_layers).transpose()? {
        Some(dense) => (0..layers).filter(|layer| !dense.contains(layer)).collect(),
        None => loaded.map(|(layer, _)| layer).collect(),
    };
    let draft_layers = config.map_or(Ok(0), ModelConfig::draft_layers)?;
    let model = Model { layers, experts: load.experts(), expert_layers, draft_layers };
    let placed = place(&read_map(path)?, topology, Some(model)).and_then(|placement| {
        let table = placement.rows().take(layers).flatten().copied().collect();
        Placement::new(topology, load.experts(), table).map_err(|why| why.to_string())
    });
    placed.map_err(|why| Error::input(path, why))
}

fn read_map(path: &Path) -> Result<Map> {
    read::map(Document::open(path)?.root()).map_err(|why| Error::input(path, why))
}

fn place(map: &Map, topology: Topology, model: Option<Model>) -> Result<Placement, String> {
    let (slots, ranks) = (topology.slots(), topology.ranks());
    if map.slots != slots {
        return Err(format!("has {} slots in a layer, not {slots}", map.slots));
    } else if let Some(devices) = map.ranks.filter(|&devices| devices != ranks) {
        return Err(format!("is for {devices} ranks, not {ranks}"));
    }
    let numbers = layer_numbers(map, model.as_ref())?;
    let layers =
        numbers.iter().map(|layer| layer + 1).chain(model.as_ref().map(|it| it.layers)).max();
    let mut ids = Vec::new();
    for (at, &id) in map.experts.iter().enumerate() {
        let (layer, slot) = (numbers[at / slots], at % slots);
        let fault = || format!("has {id} in slot {slot} of layer {layer}, which is no expert's id");
        ids.push(index(id, MAX_EXPERT_SLOTS).ok_or_else(fault)? as u32);
    }
    let experts =
        model.map_or(ids.iter().max().map_or(0, |&last| last as usize + 1), |it| it.experts);
    let trivial = Placement::trivial(topology, layers.unwrap_or(0), experts);
    let mut table: Vec<_> =
        trivial.map_err(|why| why.to_string())?.rows().flatten().copied().collect();
    for (layer, row) in numbers.into_iter().zip(ids.chunks(slots)) {
        table[layer * slots..][..slots].copy_from_slice(row);
    }
    Placement::new(topology, experts, table).map_err(|why| why.to_string())
}

/// The layer of each of the file's rows.
fn layer_numbers(map: &Map, model: Option<&Model>) -> Result<Vec<usize>, String> {
    let rows = map.experts.len() / map.slots;
    if rows > MAX_LAYERS {
        return Err(format!("has {rows} layers, above the limit of {MAX_LAYERS}"));
    }
    let Some(Model { layers, expert_layers, draft_layers, .. }) = model else {
        return Ok(map.layers.clone().unwrap_or_else(|| (0..rows).collect()));
    };
    let (all, sparse) = (*layers..layers + draft_layers + 1, expert_layers.len());
    match &map.layers {
        Some(numbers) => {
            if let Some(layer) = expert_layers.iter().find(|layer| !numbers.contains(layer)) {
                return Err(format!("lacks layer {layer}"));
            } else if let Some(layer) = numbers.iter().find(|&&it| it >= layers + draft_layers) {
                return Err(format!("has layer {layer}, but there are {layers} layers"));
            }
            Ok(numbers.clone())
        }
        None if all.contains(&rows) && (rows == *layers || map.ranks.is_none()) => {
            Ok((0..rows).collect())
        }
        None if (sparse..=sparse + draft_layers).contains(&rows) => {
            Ok(expert_layers.iter().copied().chain(*layers..).take(rows).collect())
        }
        None => {
            Err(format!("has {rows} layers, expected {layers}, or the {sparse} that have experts"))
        }
    }
}
