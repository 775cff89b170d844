//! Which of a model's layers have experts.

use moeity_core::limits::MAX_LAYERS;

use super::ModelConfig;
use crate::Result;

impl ModelConfig {
    /// The number of layers, dense ones included.
    pub fn layers(&self) -> Result<usize> {
        let layers = match self.layer_kinds()? {
            Some(kinds) if self.model_type == "nemotron_h" => kinds.len(),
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
    pub(crate) fn draft_layers(&self) -> Result<usize> {
        Ok(self.keys.count(&["num_nextn_predict_layers"])?.unwrap_or(0).min(MAX_LAYERS))
    }

    pub(crate) fn is_dense(&self, layer: usize) -> Result<bool> {
        let keys = &self.keys;
        if let Some(&is_dense) = self.layer_kinds()?.as_ref().and_then(|kinds| kinds.get(layer)) {
            return Ok(is_dense);
        } else if let Some(with_experts) = keys.counts("moe_layers")? {
            return Ok(!with_experts.contains(&layer));
        }
        let first = ["first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"];
        let step = ["decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"];
        // Ernie writes −1 for the last layer.
        let last = keys.number("moe_layer_end_index")?.filter(|&last| last >= 0.0);
        Ok(layer < keys.count(&first)?.unwrap_or(self.default_dense_layers())
            || last.is_some_and(|last| layer > last as usize)
            || keys.counts("mlp_only_layers")?.is_some_and(|dense| dense.contains(&layer))
            || !layer.wrapping_add(1).is_multiple_of(keys.count(&step)?.unwrap_or(1)))
    }

    /// Whether each layer is dense, if the config lists their kinds.
    fn layer_kinds(&self) -> Result<Option<Vec<bool>>> {
        let keys = &self.keys;
        Ok(if let Some(kinds) = keys.texts("mlp_layer_types")? {
            Some(kinds.iter().map(|&kind| kind == "dense").collect())
        } else if let Some(kinds) = keys.texts("layers_block_type")? {
            Some(kinds.iter().map(|&kind| kind != "moe").collect())
        } else {
            let pattern = keys.text(&["hybrid_override_pattern"])?;
            pattern.map(|pattern| pattern.chars().map(|kind| kind != 'E').collect())
        })
    }

    /// transformers' defaults.
    fn default_dense_layers(&self) -> usize {
        match self.model_type {
            "deepseek_v3" | "deepseek_v32" | "glm_moe_dsa" => 3,
            "lfm2_moe" => 2,
            "ernie4_5_moe" | "glm4_moe" | "kimi_linear" => 1,
            _ => 0,
        }
    }
}
