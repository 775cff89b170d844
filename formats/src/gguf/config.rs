//! A [`ModelConfig`] from a GGUF file's metadata.
//!
//! Sizes, layers and clamps are written as a `config.json` would have them. The router is built
//! here as llama.cpp builds it, since one architecture can serve several model types.

use moeity_core::limits::MAX_LAYERS;
use moeity_core::{Router, Score};
use serde_json::{Value, json};

use super::Part;
use super::architectures::{ARCHITECTURES, Gating, Norm};
use crate::{ModelConfig, Result};

/// llama.cpp divides the weights by their sum or by this, the least normal f16.
const LEAST_SUM: f32 = 1.0 / 16384.0;

pub(super) fn read(file: &Part) -> Result<ModelConfig> {
    let name = file.get("general.architecture", "a string", Value::as_str)?;
    let name = name.ok_or_else(|| file.error("has no `general.architecture`"))?;
    let keys = Metadata { file, name };
    let Some(experts @ 1..) = keys.count("expert_count")? else {
        return Err(file.error(format!("is of a dense model: it gives no `{name}.expert_count`")));
    };
    let Some(&(_, model_type, gating, norm)) = ARCHITECTURES.iter().find(|it| it.0 == name) else {
        let known = ARCHITECTURES.iter().map(|it| it.0).collect::<Vec<_>>().join(", ");
        return Err(file.error(format!("has the unknown architecture \"{name}\". Known: {known}")));
    };
    let router = keys.router(gating, norm, experts)?;
    let is_v2 = name == "deepseek2" && router.score == Score::Softmax;
    let mut object = keys.sizes_and_layers()?;
    object.insert("model_type".to_owned(), if is_v2 { "deepseek_v2" } else { model_type }.into());
    object.insert(
        "moe_router_enable_expert_bias".to_owned(),
        (router.score == Score::Sigmoid).into(),
    );

    let mut config = ModelConfig::from_object(file.path.clone(), object)?;
    config.spec = config.spec.router(router);
    config.spec.validate().map_err(|cause| file.error(cause))?;
    Ok(config)
}

/// The keys that start with the architecture's name.
struct Metadata<'a> {
    file: &'a Part,
    name: &'a str,
}

impl Metadata<'_> {
    fn router(&self, gating: Gating, norm: Norm, experts: usize) -> Result<Router> {
        const GATING: &str = "expert_gating_func";
        let mut is_normalized = match norm {
            Norm::Stated => self.get("expert_weights_norm", "true or false", Value::as_bool)?,
            _ => Some(norm != Norm::Never),
        } == Some(true);
        let score = match (gating, self.count(GATING)?) {
            (Gating::Fixed(score), _) => score,
            (_, Some(1)) => Score::Softmax,
            (_, Some(2)) => Score::Sigmoid,
            // The softmax of the chosen logits.
            (_, Some(3)) => {
                is_normalized = true;
                Score::Softmax
            }
            (_, Some(4)) => Score::SqrtSoftplus,
            (_, None | Some(0)) if self.is_early_glm_lite()? => Score::Sigmoid,
            (Gating::Written(Some(score)), None | Some(0)) => score,
            (_, other) => {
                let found = other.map_or("missing".to_owned(), |number| number.to_string());
                let name = self.name;
                return Err(self
                    .file
                    .error(format!("`{name}.{GATING}` is {found}, expected 1 to 4")));
            }
        };
        let mut router = Router::new(score);
        if let Some(groups @ 2..) = self.count("expert_group_count")? {
            let keep = self.required("expert_group_used_count")?;
            // A group of one expert has no second score to add.
            let scored = if groups == experts { Router::groups_by_best } else { Router::groups };
            router = scored(router, groups, keep);
        }
        if is_normalized {
            // The best softmax score is at least 1 / experts.
            router = match score {
                Score::Softmax => router.renormalize(),
                _ => router.renormalize_with(0.0, LEAST_SUM),
            };
        }
        let scale = self.get("expert_weights_scale", "a number", Value::as_f64)?;
        let scale = scale.filter(|&it| it != 0.0 && matches!(norm, Norm::Stated | Norm::Scaled));
        Ok(scale.map_or(router, |scale| router.scale(scale as f32)))
    }

    /// The first files of GLM-4.7-Flash lack a gating function; llama.cpp knows them by these sizes.
    fn is_early_glm_lite(&self) -> Result<bool> {
        Ok(self.name == "deepseek2"
            && matches!(self.count("block_count")?, Some(47 | 48))
            && self.count("vocab_size")? == Some(154_880))
    }

    /// Each value under every name that a model type reads it by.
    fn sizes_and_layers(&self) -> Result<crate::json::Object> {
        let (blocks, drafts) = (self.required("block_count")?, self.count("nextn_predict_layers")?);
        let layers = blocks.saturating_sub(drafts.unwrap_or(0));
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(self
                .file
                .error(format!("has {layers} layers, expected 1 to {MAX_LAYERS}")));
        }
        let width = match self.count("expert_feed_forward_length")? {
            Some(width @ 1..) => width,
            _ => self.required("feed_forward_length")?,
        };
        let leading = self.count("leading_dense_block_count")?.unwrap_or(0);
        let step = self.count("interleave_moe_layer_step")?.unwrap_or(1);
        let has_experts = match self.name {
            "nemotron_h_moe" => {
                self.by_layer("feed_forward_length", layers)?.iter().map(|&it| it > 0.0).collect()
            }
            _ => {
                Vec::from_iter((0..layers).map(|it| it >= leading && (it + 1).is_multiple_of(step)))
            }
        };
        let kinds = |names: [&str; 2]| {
            Value::from_iter(has_experts.iter().map(|&it| names[usize::from(it)]))
        };
        let mut config = json!({
            "hidden_size": self.required("embedding_length")?,
            "moe_latent_size": self.count("moe_latent_size")?.or(self.count("expert_latent_length")?).filter(|&it| it > 0),
            "num_experts": self.required("expert_count")?,
            "num_experts_per_tok": self.required("expert_used_count")?,
            "n_group": 1,
            "intermediate_size": width,
            "moe_intermediate_size": width,
            "ffn_hidden_size": width,
            "num_hidden_layers": layers,
            "num_nextn_predict_layers": drafts,
            "enable_moe_block": true,
            "first_k_dense_replace": leading,
            "num_dense_layers": leading,
            "moe_layer_start_index": leading,
            "moe_layer_interval": step,
            "interleave_moe_layer_step": step,
            "num_hash_layers": self.count("hash_layer_count")?.unwrap_or(0),
        });
        match self.name {
            "nemotron_h_moe" => config["layers_block_type"] = kinds(["mamba", "moe"]),
            // Its `mlp_layer_types` would say which layers are hashed.
            "deepseek4" => {}
            _ => config["mlp_layer_types"] = kinds(["dense", "sparse"]),
        }
        self.add_activation(&mut config, &has_experts)?;
        let Value::Object(mut config) = config else { unreachable!("it was written as one") };
        config.retain(|_, value| !value.is_null());
        Ok(config)
    }

    fn add_activation(&self, config: &mut Value, has_experts: &[bool]) -> Result<()> {
        const CLAMP: &str = "swiglu_clamp_exp";
        let limits = self.by_layer(CLAMP, has_experts.len())?;
        match self.name {
            "bailingmoe3" | "step35" => {
                let shared = self.by_layer("swiglu_clamp_shexp", limits.len())?;
                config["swiglu_limits_shared"] = shared.into();
                config["swiglu_limits"] = limits.into();
            }
            "deepseek4" | "glm5-next" | "hy_v4" => {
                let mut limits = limits.iter().zip(has_experts).filter(|it| *it.1).map(|it| *it.0);
                let first = limits.next().unwrap_or(0.0);
                if limits.any(|limit| limit != first) {
                    let reason = format!("`{}.{CLAMP}` differs between layers", self.name);
                    return Err(self.file.error(reason + ", expected one limit"));
                }
                config["swiglu_limit"] = first.into();
            }
            "kimi-k3" => {
                config["hidden_act"] = "situ".into();
                for cap in ["situ_beta", "situ_linear_beta"] {
                    let value =
                        self.get(&format!("activation.{cap}"), "a number", Value::as_f64)?;
                    config[format!("activation_{cap}")] = value.into();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A list or one number for all. It is 0 if the key is absent.
    fn by_layer(&self, key: &str, layers: usize) -> Result<Vec<f64>> {
        let found = self.get(key, "a number, or one for each layer", |value| match value {
            Value::Array(list) => list.get(..layers)?.iter().map(Value::as_f64).collect(),
            one => Some(vec![one.as_f64()?; layers]),
        })?;
        Ok(found.unwrap_or_else(|| vec![0.0; layers]))
    }

    /// A list counts too, if the layers that have the thing at all agree.
    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number, the same in all layers", |value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let counts = list.iter().map(Value::as_u64).collect::<Option<Vec<_>>>()?;
            let most = counts.iter().copied().max()?;
            counts.iter().all(|&it| it == 0 || it == most).then(|| usize::try_from(most).ok())?
        })
    }

    fn required(&self, key: &str) -> Result<usize> {
        self.count(key)?.ok_or_else(|| self.file.error(format!("has no `{}.{key}`", self.name)))
    }

    fn get<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.file.get(&format!("{}.{key}", self.name), expected, read)
    }
}
