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
    /// Whether it is known only from a load, in which a layer with experts may have been idle.
    is_guess: bool,
}

impl Model {
    fn of(config: &ModelConfig) -> Result<Self> {
        Ok(Self {
            layers: config.layers()?,
            experts: config.spec.experts,
            expert_layers: config.expert_layers()?,
            draft_layers: config.draft_layers()?,
            is_guess: false,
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
    let file = place(&map, topology, model).map_err(|why| Error::input(path, why))?;
    Ok(file.placement)
}

/// Like [`read_placement`], for a placement of `topology` from which to plan for `load`. Without a
/// `config`, a file may leave out the layers that have no load.
pub fn read_placement_for(
    path: impl AsRef<Path>,
    topology: Topology,
    load: &Load,
    config: Option<&ModelConfig>,
) -> Result<Placement> {
    let whole = PlacementFile::read(path.as_ref(), topology, load, config)?.placement;
    let table = whole.rows().take(load.layers()).flatten().copied().collect();
    Placement::new(topology, load.experts(), table).map_err(|why| Error::input(path, why))
}

/// All of a file from which to plan.
#[derive(Debug)]
pub struct PlacementFile {
    /// By layer number. It goes on past the load's last layer if the file does.
    pub placement: Placement,
    /// The layers that the file has a row for.
    pub layers: Vec<usize>,
    /// The engine whose file it is.
    pub format: PlacementFormat,
}

impl PlacementFile {
    /// Takes the arguments of [`read_placement_for`].
    pub fn read(
        path: &Path,
        topology: Topology,
        load: &Load,
        config: Option<&ModelConfig>,
    ) -> Result<Self> {
        let (map, layers) = (read_map(path)?, load.layers());
        let has_load = |(_, row): &(usize, &[f64])| row.iter().any(|&count| count > 0.0);
        let (expert_layers, draft_layers) = match config {
            Some(config) => {
                let dense = config.dense_layers()?;
                let drafts = (config.layers()? + config.draft_layers()?).saturating_sub(layers);
                ((0..layers).filter(|layer| !dense.contains(layer)).collect(), drafts)
            }
            // Only rows that have numbers can be told to lie past the load's.
            None => (
                load.rows().enumerate().filter(has_load).map(|(layer, _)| layer).collect(),
                if map.layers.is_some() { MAX_LAYERS } else { 0 },
            ),
        };
        let is_guess = config.is_none();
        let model =
            Model { layers, experts: load.experts(), expert_layers, draft_layers, is_guess };
        place(&map, topology, Some(model)).map_err(|why| Error::input(path, why))
    }
}

/// Whether the file holds only a placement of `format`, unlike a dump or an engine's options.
pub fn is_only_placement(path: &Path, format: PlacementFormat) -> bool {
    path.is_file() && Document::open(path).is_ok_and(|it| read::has_nothing_else(it.root(), format))
}

fn read_map(path: &Path) -> Result<Map> {
    read::map(Document::open(path)?.root()).map_err(|why| Error::input(path, why))
}

fn place(map: &Map, topology: Topology, model: Option<Model>) -> Result<PlacementFile, String> {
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
    for (layer, row) in numbers.iter().zip(ids.chunks(slots)) {
        table[layer * slots..][..slots].copy_from_slice(row);
    }
    let placement = Placement::new(topology, experts, table).map_err(|why| why.to_string())?;
    let format = match (&map.layers, map.ranks) {
        (Some(_), _) => PlacementFormat::Trtllm,
        (None, Some(_)) => PlacementFormat::Ascend,
        (None, None) => PlacementFormat::Sglang,
    };
    Ok(PlacementFile { placement, layers: numbers, format })
}

/// The layer of each of the file's rows.
fn layer_numbers(map: &Map, model: Option<&Model>) -> Result<Vec<usize>, String> {
    let rows = map.experts.len() / map.slots;
    if rows > MAX_LAYERS {
        return Err(format!("has {rows} layers, above the limit of {MAX_LAYERS}"));
    }
    let Some(Model { layers, expert_layers, draft_layers, is_guess, .. }) = model else {
        return Ok(map.layers.clone().unwrap_or_else(|| (0..rows).collect()));
    };
    let sparse = expert_layers.len();
    let fits_all = (*layers..=layers + draft_layers).contains(&rows);
    let fits_sparse = (sparse..=sparse + draft_layers).contains(&rows);
    // With as many draft layers as dense ones both fit, and the file's engine decides.
    let is_sparse = fits_sparse && (map.ranks.is_some() || !fits_all);
    match &map.layers {
        Some(numbers) => {
            if let Some(layer) = expert_layers.iter().find(|layer| !numbers.contains(layer)) {
                return Err(format!("lacks layer {layer}"));
            } else if let Some(layer) = numbers.iter().find(|&&it| it >= layers + draft_layers) {
                return Err(format!("has layer {layer}, but there are {layers} layers"));
            }
            Ok(numbers.clone())
        }
        None if is_sparse => {
            Ok(expert_layers.iter().copied().chain(*layers..).take(rows).collect())
        }
        None if fits_all && (rows == *layers || map.ranks.is_none()) => Ok((0..rows).collect()),
        None => Err(format!(
            "has {rows} layers, expected {layers}, or the {sparse} that have experts{}",
            if *is_guess { "; the model's config would say which layers they are" } else { "" }
        )),
    }
}
