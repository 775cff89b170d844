//! What each `model_type` implies. An absent key has transformers' default.

use moeity_core::{Router, Score, Spec};

use super::ModelConfig;
use super::keys::Keys;
use crate::Result;

const EXPERTS: &[&str] =
    &["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
const TOP_K: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_k",
    "moe_topk",
    "top_k_experts",
];
const GROUPS: &[&str] = &["n_group", "num_expert_group"];
const RENORMALIZE: &[&str] = &["norm_topk_prob", "moe_renormalize"];
const SCORE: &[&str] = &["scoring_func", "moe_router_activation_func"];
const SCALE: &str = "routed_scaling_factor";

#[derive(Clone, Copy, PartialEq)]
enum Family {
    /// Always renormalised.
    Mixtral,
    /// Renormalised if the config says so, or else by this default.
    Qwen(bool),
    Gemma4,
    DeepseekV2,
    /// With the default scale, and the default groups and groups kept.
    DeepseekV3(f32, (usize, usize)),
    DeepseekV4,
    MiniMax,
    Lfm2,
    Ernie,
    LongCat,
    Llama4,
    Phi,
    Switch,
}

const NO_GROUPS: (usize, usize) = (1, 1);

const MODELS: &[(&str, Family)] = &[
    ("deepseek_v2", Family::DeepseekV2),
    ("deepseek_v3", Family::DeepseekV3(2.5, (8, 4))),
    ("deepseek_v32", Family::DeepseekV3(2.5, (8, 4))),
    ("deepseek_v4", Family::DeepseekV4),
    ("ernie4_5_moe", Family::Ernie),
    ("gemma4", Family::Gemma4),
    ("glm4_moe", Family::DeepseekV3(1.0, NO_GROUPS)),
    ("glm_moe_dsa", Family::DeepseekV3(2.5, NO_GROUPS)),
    ("gpt_oss", Family::Mixtral),
    ("granitemoe", Family::Mixtral),
    ("kimi_k2", Family::DeepseekV3(2.5, (8, 4))),
    ("kimi_k3", Family::DeepseekV3(2.446, NO_GROUPS)),
    ("kimi_linear", Family::DeepseekV3(2.446, NO_GROUPS)),
    ("lfm2_moe", Family::Lfm2),
    ("llama4", Family::Llama4),
    ("longcat_flash", Family::LongCat),
    ("minimax_m2", Family::MiniMax),
    ("mixtral", Family::Mixtral),
    ("nemotron_h", Family::DeepseekV3(1.0, NO_GROUPS)),
    ("olmoe", Family::Qwen(false)),
    ("phimoe", Family::Phi),
    ("qwen2_moe", Family::Qwen(false)),
    ("qwen3_5_moe", Family::Mixtral),
    ("qwen3_moe", Family::Qwen(false)),
    ("qwen3_next", Family::Qwen(true)),
    ("switch_transformers", Family::Switch),
];

pub(super) fn interpret(keys: Keys) -> Result<ModelConfig> {
    let (model_type, family) = model(&keys)?;
    let experts = keys.count(EXPERTS)?.filter(|&experts| experts > 0).ok_or_else(|| {
        let spellings = EXPERTS.join("`, `");
        keys.error(format!("is of a dense model: it gives no experts (`{spellings}`)"))
    })?;
    let top_k = match family {
        Family::Switch => 1,
        _ => keys.required(TOP_K, "the number of experts for each token")?,
    };
    let mut spec = Spec::new(experts, top_k).router(router(family, experts, &keys)?);
    match family {
        Family::LongCat => spec = spec.identity_experts(identity_experts(&keys)?),
        Family::Llama4 => spec = spec.weight_on_input(),
        _ => {}
    }
    spec.validate().map_err(|cause| keys.error(cause))?;
    let has_bias = match family {
        Family::DeepseekV3(..) | Family::DeepseekV4 => true,
        Family::MiniMax | Family::Ernie | Family::LongCat => true,
        Family::Lfm2 => keys.flag(&["use_expert_bias"])?.unwrap_or(true),
        _ => false,
    };
    let hash_layers = if family == Family::DeepseekV4 { hash_layers(&keys)? } else { 0 };
    let has_expert_scales = family == Family::Gemma4;
    Ok(ModelConfig { model_type, spec, has_bias, has_expert_scales, hash_layers, keys })
}

pub(super) fn is_known(model_type: &str) -> bool {
    by_type(model_type).is_some()
}

fn by_type(written: &str) -> Option<(&'static str, Family)> {
    // The language model of a multimodal one is also published alone, as `NAME_text`.
    let name = written.strip_suffix("_text").unwrap_or(written);
    MODELS.iter().copied().find(|&(known, _)| known == name)
}

/// `DeepseekV3ForCausalLM` is `deepseek_v3`.
fn by_architecture(class: &str) -> Option<(&'static str, Family)> {
    let name = match class {
        "LongcatCausalLM" | "LongcatFlashNgramForCausalLM" => "LongcatFlash",
        _ => class.strip_suffix("ForCausalLM")?,
    };
    let letters = |name: &str| name.replace('_', "").to_lowercase();
    MODELS.iter().copied().find(|&(known, _)| letters(known) == letters(name))
}

fn model(keys: &Keys) -> Result<(&'static str, Family)> {
    let written = keys.text(&["model_type"])?;
    let found = match written {
        Some(name) => by_type(name),
        None => keys.texts("architectures")?.into_iter().flatten().find_map(by_architecture),
    };
    found.ok_or_else(|| {
        let fault = written.map_or("has no `model_type`".to_owned(), |name| {
            format!("has the unknown `model_type` \"{name}\"")
        });
        let known = MODELS.iter().map(|&(known, _)| known).collect::<Vec<_>>().join(", ");
        keys.error(format!(
            "{fault}. Known types: {known}. For another model, describe its router with the \
             builder: `Spec::new(experts, top_k).router(Router::...)`"
        ))
    })
}

fn router(family: Family, experts: usize, keys: &Keys) -> Result<Router> {
    let renormalized = |router: Router, default, eps| -> Result<Router> {
        let is_on = keys.flag(RENORMALIZE)?.unwrap_or(default);
        Ok(if is_on { router.renormalize_with(eps, 0.0) } else { router })
    };
    let scale = |default| -> Result<f32> {
        Ok(keys.number(SCALE)?.unwrap_or(if keys.is_null(&[SCALE]) { 1.0 } else { default }))
    };
    let router = match family {
        Family::Mixtral | Family::Gemma4 => Router::softmax().renormalize(),
        Family::Qwen(default) => renormalized(Router::softmax(), default, 0.0)?,
        Family::DeepseekV2 => {
            let (count, keep) = match keys.text(&["topk_method"])? {
                None | Some("greedy") => NO_GROUPS,
                Some("group_limited_greedy") => groups(keys, NO_GROUPS)?,
                Some(other) => {
                    let expected = "\"greedy\" or \"group_limited_greedy\"";
                    return Err(keys.unsupported("topk_method", other, expected));
                }
            };
            let router = grouped(Router::softmax(), (count, keep), Router::groups_by_best);
            renormalized(router, false, 0.0)?.scale(scale(1.0)?)
        }
        Family::DeepseekV3(default_scale, default_groups) => {
            let groups = groups(keys, default_groups)?;
            // A group of one expert has no second key to add.
            let scored = if groups.0 == experts { Router::groups_by_best } else { Router::groups };
            let router = grouped(Router::sigmoid(), groups, scored);
            renormalized(router, true, 1e-20)?.scale(scale(default_scale)?)
        }
        Family::DeepseekV4 => Router::new(written_score(keys)?.unwrap_or(Score::SqrtSoftplus))
            .renormalize_with(1e-20, 0.0)
            .scale(scale(1.5)?),
        Family::MiniMax => Router::sigmoid().renormalize(),
        Family::Lfm2 => renormalized(Router::sigmoid(), true, 1e-6)?.scale(scale(1.0)?),
        Family::Ernie => {
            Router::softmax().renormalize_with(0.0, keys.number("moe_norm_min")?.unwrap_or(1e-12))
        }
        Family::LongCat => Router::softmax().scale(scale(6.0)?),
        Family::Llama4 => Router::sigmoid(),
        Family::Phi => Router::sparse_mixer(keys.number("router_jitter_noise")?.unwrap_or(0.01)),
        Family::Switch => {
            Router::softmax().expert_capacity(keys.count(&["expert_capacity"])?.unwrap_or(64))
        }
    };
    // transformers would ignore the key and the models' own code obey it, so neither is safe.
    match keys.text(SCORE)? {
        Some(name) if written_score(keys)? != Some(router.score) => Err(keys.error(format!(
            "`{}` is \"{name}\", which is not how this `model_type` scores its experts",
            score_key(keys)
        ))),
        _ => Ok(router),
    }
}

fn written_score(keys: &Keys) -> Result<Option<Score>> {
    let score = keys.text(SCORE)?.map(|name| match name {
        "softmax" => Ok(Score::Softmax),
        "sigmoid" => Ok(Score::Sigmoid),
        "sqrtsoftplus" => Ok(Score::SqrtSoftplus),
        _ => Err(keys.unsupported(score_key(keys), name, "softmax, sigmoid or sqrtsoftplus")),
    });
    score.transpose()
}

fn score_key(keys: &Keys) -> &'static str {
    if keys.has(SCORE[0]) { SCORE[0] } else { SCORE[1] }
}

fn groups(keys: &Keys, default: (usize, usize)) -> Result<(usize, usize)> {
    match (keys.count(GROUPS)?, keys.count(&["topk_group"])?) {
        (Some(count), Some(keep)) if count > 1 => Ok((count, keep)),
        (Some(count), None) if count > 1 => Err(keys.error(format!(
            "has {count} groups of experts, but not how many to keep (`topk_group`)"
        ))),
        (None, keep) if !keys.is_null(GROUPS) => Ok((default.0, keep.unwrap_or(default.1))),
        _ => Ok(NO_GROUPS),
    }
}

fn grouped(
    router: Router,
    (count, keep): (usize, usize),
    with_groups: fn(Router, usize, usize) -> Router,
) -> Router {
    if count > 1 { with_groups(router, count, keep) } else { router }
}

fn identity_experts(keys: &Keys) -> Result<usize> {
    if let Some(other) = keys.text(&["zero_expert_type"])?.filter(|&kind| kind != "identity") {
        return Err(keys.unsupported("zero_expert_type", other, "\"identity\""));
    }
    let key = &["zero_expert_num"];
    Ok(keys.count(key)?.unwrap_or(if keys.is_null(key) { 0 } else { 256 }))
}

/// transformers saves `num_hash_layers` as a list of layer types.
fn hash_layers(keys: &Keys) -> Result<usize> {
    match keys.texts("mlp_layer_types")? {
        Some(kinds) => Ok(kinds.iter().take_while(|&&kind| kind == "hash_moe").count()),
        None => Ok(keys.count(&["num_hash_layers"])?.unwrap_or(3)),
    }
}
