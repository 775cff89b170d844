//! The layers of a plan: those of the load, and those that only `--from` has.

use moeity::balance::Load;
use moeity::{Placement, Topology};
use moeity_formats::{ModelConfig, PlacementFile, PlacementFormat};

use super::Args;
use super::engine::Format;
use crate::failure::{Result, warn};

pub struct Problem {
    /// It has zeros for a layer that only `--from` has, which the planner leaves as it is.
    pub load: Load,
    pub before: Placement,
    /// The layers that get no row, in the formats that can leave some out.
    pub omitted: Vec<usize>,
}

impl Problem {
    pub fn read(args: &Args, topology: Topology, config: Option<&ModelConfig>) -> Result<Self> {
        let mut load = crate::load::read(&args.files, config)?.load;
        // SGLang's map has no rows for the layers that draft further tokens.
        let sglang_layers = config.filter(|_| args.format == Format::Sglang);
        let sglang_layers = sglang_layers.map(ModelConfig::layers).transpose()?;
        if let Some(layers) = sglang_layers {
            load = load.with_layers(layers)?;
        }
        let mut omitted = config.map_or(Ok(Vec::new()), ModelConfig::dense_layers)?;
        let before = match args.start_file() {
            None => Placement::trivial(topology, load.layers(), load.experts())?,
            Some(path) => {
                let file = PlacementFile::read(path, topology, &load, config)?;
                let all = file.placement.layers();
                let layers =
                    sglang_layers.filter(|_| file.format != PlacementFormat::Sglang).unwrap_or(all);
                if layers < all {
                    warn(format!("SGLang's map has no row for layer {layers}, a draft layer"));
                }
                load = load.with_layers(layers)?;
                omitted = (0..layers)
                    .filter(|layer| omitted.contains(layer) || !file.layers.contains(layer))
                    .collect();
                let table = file.placement.rows().take(layers).flatten().copied().collect();
                Placement::new(topology, load.experts(), table)?
            }
        };
        if let Some(config) = config.filter(|_| args.format == Format::Trtllm)
            && load.layers() < config.layers()? + config.draft_layers()?
        {
            warn(format!(
                "the plan lacks layer {}, which TensorRT-LLM needs for multi-token prediction; \
                 to use that, record the load with it on",
                load.layers()
            ));
        }
        Ok(Self { load, before, omitted })
    }
}
