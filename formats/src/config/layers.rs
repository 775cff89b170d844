//! Which of a model's layers have experts.

use moeity_core::limits::MAX_LAYERS;

use super::ModelConfig;
use crate::Result;

/// A step, or a flag for each layer.
const FREQUENCY: &str = "moe_layer_freq";

impl ModelConfig {
    /// The number of layers, dense ones included. For Switch, they are the encoder's.
    pub fn layers(&self) -> Result<usize> {
        let layers = match self.model_type {
            "nemotron_h" if let Some((_, kinds)) = self.listed()? => kinds.len(),
            // LongCat's `num_hidden_layers` may count two for each block of experts.
            _ if let Some(layers) = self.keys.count(&["num_layers"])? => layers,
            _ => self.keys.required(&["num_hidden_layers"], "the number of layers")?,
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
        let step = |key| match keys.count(&[key])? {
            Some(0) => Err(keys.error(format!("`{key}` is 0, expected at least 1"))),
            step => Ok(step.unwrap_or(1)),
        };
        let ends_step = |key| Result::Ok(layer.wrapping_add(1).is_multiple_of(step(key)?));
        let is_in =
            |key| Result::Ok(keys.counts(key)?.is_some_and(|layers| layers.contains(&layer)));
        let has_experts = match self.model_type {
            // transformers ignores the frequency, which the models' own code and the engines obey.
            _ if let Some(first) = self.default_first_k() => {
                from("first_k_dense_replace", first)? && layer.is_multiple_of(step(FREQUENCY)?)
            }
            "ernie4_5_moe" => {
                // It writes −1 for the last layer.
                let last = keys.number("moe_layer_end_index")?.filter(|&last| last >= 0.0);
                from("moe_layer_start_index", 1)?
                    && last.is_none_or(|last| layer <= last as usize)
                    && ends_step("moe_layer_interval")?
            }
            "gemma4" => keys.flag(&["enable_moe_block"])?.unwrap_or(false),
            "lfm2_moe" => from("num_dense_layers", 2)?,
            "llama4" if keys.has("moe_layers") => is_in("moe_layers")?,
            "llama4" => ends_step("interleave_moe_layer_step")?,
            "qwen2_moe" | "qwen3_moe" | "qwen3_next" => {
                !is_in("mlp_only_layers")? && ends_step("decoder_sparse_step")?
            }
            "switch_transformers" => {
                let step = self.encoder_sparse_step()?;
                step == 1 || layer.checked_rem(step) == Some(1)
            }
            _ => true,
        };
        Ok(!has_experts)
    }

    /// Whether each layer has experts, if the config lists that, and the key that does.
    fn listed(&self) -> Result<Option<(&'static str, Vec<bool>)>> {
        let keys = &self.keys;
        let kinds = |key, has_experts: fn(&str) -> bool| {
            Ok(keys.texts(key)?.map(|kinds| (key, kinds.into_iter().map(has_experts).collect())))
        };
        if self.model_type == "nemotron_h" {
            const PATTERN: &str = "hybrid_override_pattern";
            match ["layers_block_type", "layer_types"].into_iter().find(|key| keys.has(key)) {
                Some(key) => kinds(key, |kind| kind == "moe"),
                None => Ok(keys
                    .text(&[PATTERN])?
                    .map(|pattern| (PATTERN, pattern.chars().map(|kind| kind == 'E').collect()))),
            }
        } else if self.default_first_k().is_none() {
            Ok(None)
        } else if keys.has("mlp_layer_types") || !keys.is_list(FREQUENCY) {
            kinds("mlp_layer_types", |kind| kind != "dense")
        } else {
            Ok(keys.flags(FREQUENCY)?.map(|flags| (FREQUENCY, flags)))
        }
    }

    /// The default of `first_k_dense_replace`, for the models that follow DeepSeek's layout.
    fn default_first_k(&self) -> Option<usize> {
        match self.model_type {
            "deepseek_v2" => Some(0),
            "glm4_moe" | "kimi_k3" | "kimi_linear" => Some(1),
            "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa" | "kimi_k2" => Some(3),
            _ => None,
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
