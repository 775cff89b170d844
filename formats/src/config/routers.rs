//! From a family's row and a config's keys to a router.

use moeity_core::{Router, Score, Spec};

use super::family::{Bias, Grouping, Norm, RENORMALIZE, Routing, Scoring, Special};
use super::keys::Keys;
use super::{ModelConfig, table};
use crate::Result;

const EXPERTS: &[&str] =
    &["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
const TOP_K: &[&str] = &[
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "top_k_experts",
];
const GROUPS: &[&str] = &["n_group", "num_expert_group"];
const NO_GROUPS: (usize, usize) = (1, 1);

pub(super) fn interpret(keys: Keys) -> Result<ModelConfig> {
    let family = table::family_of(&keys)?;
    let Routing { bias, special, .. } = family.routing;
    let experts = keys.uniform(EXPERTS)?.filter(|&experts| experts > 0).ok_or_else(|| {
        let spellings = EXPERTS.join("`, `");
        keys.error(format!("is of a dense model: it gives no experts (`{spellings}`)"))
    })?;
    let top_k = match special {
        Special::Capacity => 1,
        _ => keys
            .uniform(TOP_K)?
            .ok_or_else(|| keys.missing(TOP_K, "the number of experts for each token"))?,
    };
    let has_bias = match bias {
        Bias::If(key, default) => keys.flag(&[key])?.unwrap_or(default),
        _ => bias != Bias::None,
    };
    let router = router(&family.routing, experts, has_bias, &keys)?;
    let mut spec = Spec::new(experts, top_k).router(router);
    match special {
        Special::IdentityExperts => spec = spec.identity_experts(identity_experts(&keys)?),
        Special::WeightOnInput => spec = spec.weight_on_input(),
        Special::Capacity => {
            let capacity = keys.count(&["expert_capacity"])?.unwrap_or(64);
            spec = spec.router(router.expert_capacity(capacity));
        }
        Special::Without(features) => {
            if let Some(key) = features.iter().find(|key| keys.is_on(key)) {
                return Err(keys.error(format!("sets `{key}`, which is not supported")));
            }
        }
        _ => {}
    }
    spec.validate().map_err(|cause| keys.error(cause))?;
    Ok(ModelConfig {
        model_type: family.name,
        spec,
        has_bias,
        has_expert_scales: special == Special::ExpertScales,
        hash_layers: if special == Special::HashLayers { hash_layers(&keys)? } else { 0 },
        family,
        keys,
    })
}

fn router(routing: &Routing, experts: usize, has_bias: bool, keys: &Keys) -> Result<Router> {
    let mut router = Router::new(score(routing, keys)?).scale(scale(routing, keys)?);
    if routing.bias == Bias::OnLogits {
        router = router.bias_on_logits();
    }
    let ((count, keep), by_two) = match routing.groups {
        Grouping::None => (NO_GROUPS, false),
        Grouping::ByTwo(count, keep) => (groups(keys, (count, keep))?, true),
        Grouping::ByBias => (groups(keys, NO_GROUPS)?, has_bias),
        Grouping::ByMethod => match keys.text(&["topk_method"])? {
            None | Some("greedy") => (NO_GROUPS, false),
            Some("group_limited_greedy") => (groups(keys, NO_GROUPS)?, false),
            Some(other) => {
                let expected = "\"greedy\" or \"group_limited_greedy\"";
                return Err(keys.unsupported("topk_method", other, expected));
            }
        },
    };
    if count > 1 {
        // A group of one expert has no second key to add.
        let scored =
            if by_two && count != experts { Router::groups } else { Router::groups_by_best };
        router = scored(router, count, keep);
    }
    let floor = floor(routing.norm, router.score, keys)?;
    Ok(floor.map_or(router, |floor| router.renormalize_with(routing.eps, floor)))
}

fn score(routing: &Routing, keys: &Keys) -> Result<Score> {
    let (key, name) = (keys.spelling(routing.score_keys), keys.text(routing.score_keys)?);
    let written = match name {
        None => None,
        Some("softmax") => Some(Score::Softmax),
        Some("sigmoid") => Some(Score::Sigmoid),
        Some("sqrtsoftplus") => Some(Score::SqrtSoftplus),
        Some(name) => return Err(keys.unsupported(key, name, "softmax, sigmoid or sqrtsoftplus")),
    };
    let score = match routing.score {
        Scoring::Fixed(score) => score,
        Scoring::Written(default) => written.unwrap_or(default),
        Scoring::SparseMixer => {
            Score::SparseMixer { jitter: keys.number("router_jitter_noise")?.unwrap_or(0.01) }
        }
    };
    // transformers would ignore the key and the models' own code obey it, so neither is safe.
    match name {
        Some(name) if written != Some(score) => Err(keys.error(format!(
            "`{key}` is \"{name}\", which is not how this `model_type` scores its experts"
        ))),
        _ => Ok(score),
    }
}

fn scale(routing: &Routing, keys: &Keys) -> Result<f32> {
    let (spellings, default) = routing.scale;
    Ok(keys.number_of(spellings)?.unwrap_or(if keys.is_null(spellings) { 1.0 } else { default }))
}

/// The least divisor, if the weights are renormalised.
fn floor(norm: Norm, score: Score, keys: &Keys) -> Result<Option<f32>> {
    const POWER: &str = "moe_normalize_expert_weights";
    let is_on = match norm {
        Norm::Never => false,
        Norm::Always => true,
        Norm::If(spellings, default) => keys.flag(spellings)?.unwrap_or(default),
        Norm::SoftmaxOrAsked => score == Score::Softmax || keys.flag(RENORMALIZE)?.unwrap_or(true),
        Norm::Floored => return Ok(Some(keys.number("moe_norm_min")?.unwrap_or(1e-12))),
        Norm::ByPower => match keys.number(POWER)? {
            None | Some(1.0) => !keys.is_null(&[POWER]),
            Some(p) => return Err(keys.error(format!("`{POWER}` is {p}, expected 1 or null"))),
        },
    };
    Ok(is_on.then_some(0.0))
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
