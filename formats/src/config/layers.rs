//! Which of a model's layers have experts.

use moeity_core::limits::MAX_LAYERS;

use super::ModelConfig;
use super::family::Dense;
use crate::Result;

/// A step, or a flag for each layer.
const FREQUENCY: &str = "moe_layer_freq";
const ENUMERATED: &str = "moe_layers_enum";

impl ModelConfig {
    /// The number of layers, dense ones included. For Switch, they are the encoder's.
    pub fn layers(&self) -> Result<usize> {
        let layers = match self.family.dense {
            Dense::Pattern if let Some((_, kinds)) = self.listed()? => kinds.len(),
            // LongCat's `num_hidden_layers` may count two for each block of experts.
            _ if let Some(layers) = self.keys.count(&["num_layers"])? => layers,
            _ => self.keys.required(&["num_hidden_layers", "n_layers"], "the number of layers")?,
        };
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(self
                .keys
                .error(format!("has {layers} layers, expected 1 to {MAX_LAYERS}")));
        }
        Ok(layers)
    }

    /// The layers that have no experts, in order.
    pub fn dense_layers(&self) -> Result<Vec<usize>> {
        let dense = |layer| self.is_dense(layer).map(|is_dense| is_dense.then_some(layer));
        (0..self.layers()?).filter_map(|layer| dense(layer).transpose()).collect()
    }

    /// The layers that have experts, in order.
    pub(crate) fn expert_layers(&self) -> Result<Vec<usize>> {
        let dense = self.dense_layers()?;
        Ok((0..self.layers()?).filter(|layer| !dense.contains(layer)).collect())
    }

    /// The layers after the last, which predict further tokens and have experts of their own.
    #[doc(hidden)]
    pub fn draft_layers(&self) -> Result<usize> {
        let spellings = [
            "num_nextn_predict_layers",
            "num_mtp_layers",
            "mtp_num_hidden_layers",
            "num_mtp_modules",
        ];
        let first = spellings.into_iter().find(|key| self.keys.has(key));
        Ok(self.keys.count(first.as_slice())?.unwrap_or(0).min(MAX_LAYERS))
    }

    /// A key counts only for the models that read it, and an absent one has transformers' default.
    pub(crate) fn is_dense(&self, layer: usize) -> Result<bool> {
        let keys = &self.keys;
        if let Some((key, has_experts)) = self.listed()? {
            let short = || keys.error(format!("`{key}` ends before layer {layer}"));
            return has_experts.get(layer).map(|it| !it).ok_or_else(short);
        }
        let from = |key, default| Result::Ok(layer >= keys.count(&[key])?.unwrap_or(default));
        let step_or = |key, default| match keys.count(&[key])? {
            Some(0) => Err(keys.error(format!("`{key}` is 0, expected at least 1"))),
            step => Ok(step.unwrap_or(default)),
        };
        let step = |key| step_or(key, 1);
        let ends_step = |key| Result::Ok(layer.wrapping_add(1).is_multiple_of(step(key)?));
        let has_experts = match self.family.dense {
            Dense::None | Dense::Pattern => true,
            Dense::First(key, default) => from(key, default)?,
            Dense::Enumerated(..) if let Some(layers) = keys.indices(ENUMERATED)? => {
                layers.contains(&layer)
            }
            // transformers ignores the frequency, which the models' own code and the engines obey.
            Dense::Listed(key, default) | Dense::Enumerated(key, default) => {
                from(key, default)? && layer.is_multiple_of(step(FREQUENCY)?)
            }
            Dense::Interval => {
                // It writes −1 for the last layer.
                let last = keys.number("moe_layer_end_index")?.filter(|&last| last >= 0.0);
                from("moe_layer_start_index", 1)?
                    && last.is_none_or(|last| layer <= last as usize)
                    && ends_step("moe_layer_interval")?
            }
            Dense::Unless(key) => keys.flag(&[key])?.unwrap_or(false),
            Dense::Interleaved => match keys.counts("moe_layers")? {
                Some(layers) => layers.contains(&layer),
                None => ends_step("interleave_moe_layer_step")?,
            },
            Dense::Stepped(default) => {
                !keys.counts("mlp_only_layers")?.as_deref().unwrap_or(default).contains(&layer)
                    && ends_step("decoder_sparse_step")?
            }
            Dense::Periodic => {
                let period = step_or("expert_layer_period", 2)?;
                layer % period == keys.count(&["expert_layer_offset"])?.unwrap_or(1)
            }
            Dense::Encoder => {
                let step = self.encoder_sparse_step()?;
                step == 1 || layer.checked_rem(step) == Some(1)
            }
        };
        Ok(!has_experts)
    }

    /// Whether each layer has experts, if the config lists that, and the key that does.
    fn listed(&self) -> Result<Option<(&'static str, Vec<bool>)>> {
        let keys = &self.keys;
        let kinds = |key, has_experts: fn(&str) -> bool| {
            Ok(keys.texts(key)?.map(|kinds| (key, kinds.into_iter().map(has_experts).collect())))
        };
        if let Dense::Pattern = self.family.dense {
            const PATTERN: &str = "hybrid_override_pattern";
            match ["layers_block_type", "layer_types"].into_iter().find(|key| keys.has(key)) {
                Some(key) => kinds(key, |kind| kind == "moe"),
                None => Ok(keys
                    .text(&[PATTERN])?
                    .map(|pattern| (PATTERN, pattern.chars().map(|kind| kind == 'E').collect()))),
            }
        } else if !matches!(self.family.dense, Dense::Listed(..) | Dense::Enumerated(..)) {
            Ok(None)
        } else if keys.has("mlp_layer_types") || keys.has(ENUMERATED) || !keys.is_list(FREQUENCY) {
            kinds("mlp_layer_types", |kind| kind != "dense")
        } else {
            Ok(keys.flags(FREQUENCY)?.map(|flags| (FREQUENCY, flags)))
        }
    }

    fn encoder_sparse_step(&self) -> Result<usize> {
        if let Some(step) = self.keys.count(&["encoder_sparse_step"])? {
            return Ok(step);
        }
        let (layers, sparse) = (self.layers()?, self.keys.count(&["num_sparse_encoder_layers"])?);
        Ok(layers.checked_div(sparse.unwrap_or(3)).unwrap_or(layers))
    }
}
