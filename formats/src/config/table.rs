//! The families of models, one row each.

use moeity_core::Activation::{GeluTanh, Relu, ReluSquared, Silu};
use moeity_core::Score::{Sigmoid, Softmax, SqrtSoftplus};

use super::family::Scoring::{Fixed, SparseMixer, Written};
use super::family::{Bias, Dense, Extra, Family, Grouping, Inner, Norm, Routing, Special, row};
use super::keys::Keys;
use crate::Result;

const SOFTMAX: Routing = Routing::by(Fixed(Softmax));
const SIGMOID: Routing = Routing::by(Fixed(Sigmoid));
const MIXTRAL: Routing = SOFTMAX.norm(Norm::Always);
const MINIMAX: Routing = SIGMOID.bias(Bias::OnScores).norm(Norm::Always);
const V2: Routing = SOFTMAX.asked(false).groups(Grouping::ByMethod).scale(1.0);
const V3: Routing = MINIMAX.asked(true).eps(1e-20).groups(Grouping::ByTwo(1, 1)).scale(1.0);
const V3_GROUPED: Routing = V3.groups(Grouping::ByTwo(8, 4)).scale(2.5);
const V4: Routing =
    Routing::by(Written(SqrtSoftplus)).bias(Bias::OnScores).norm(Norm::Always).eps(1e-20);
const BAILING: Routing = Routing { score: Written(Softmax), ..V3 }
    .named_by(&["score_function"])
    .bias(Bias::If("moe_router_enable_expert_bias", false))
    .groups(Grouping::ByBias);
const COHERE: Routing =
    Routing::by(Written(Softmax)).named_by(&["expert_selection_fn"]).norm(Norm::SoftmaxOrAsked);
const ERNIE: Routing = SOFTMAX.bias(Bias::OnScores).norm(Norm::Floored);
const GEMMA: Routing = MIXTRAL.special(Special::ExpertScales);
const INKLING: Routing = Routing { score: Written(Sigmoid), ..V4 }
    .scale_by(&["route_scale", "routed_scaling_factor"], 8.0);
const KOLIBRI: Routing = SIGMOID.bias(Bias::OnLogits).asked(false);
const LAGUNA: Routing =
    MINIMAX.scale_by(&["moe_routed_scaling_factor"], 1.0).special(Special::Without(&[
        "moe_router_logit_softcapping",
        "moe_apply_router_weight_on_input",
    ]));
const MISTRAL: Routing = SOFTMAX.asked(true).eps(1e-20).groups(Grouping::ByTwo(1, 1)).scale(1.0);
// transformers ignores the keys for the norm and the groups below, which vLLM obeys.
const AFMOE: Routing = V3
    .named_by(&["score_func"])
    .norm(Norm::If(&["route_norm"], true))
    .scale_by(&["route_scale"], 1.0);
const HY_V3: Routing = MINIMAX
    .norm(Norm::If(&["route_norm"], true))
    .eps(1e-20)
    .scale_by(&["router_scaling_factor"], 2.826);
const STEP: Routing = MINIMAX
    .named_by(&["moe_router_activation", "scoring_func"])
    .norm(Norm::If(&["norm_expert_weight"], true))
    .scale_by(&["moe_router_scaling_factor"], 1.0);

const FIRST_K: &str = "first_k_dense_replace";
const STEPPED: Dense = Dense::Stepped(&[]);
const GELU: Inner = Inner::Named("hidden_activation", GeluTanh);
const NORM_ON_EXPERTS: Extra = Extra::Always("normalises each expert's output");
const NORM_IN_ROUTER: Extra =
    Extra::Always("normalises the router's and the experts' inputs apart");

const fn first_k(default: usize) -> Dense {
    Dense::Listed(FIRST_K, default)
}

#[rustfmt::skip]
const FAMILIES: &[Family] = &[
    row("deepseek_v2", V2, first_k(0)),
    row("deepseek_v3", V3_GROUPED, first_k(3)),
    row("deepseek_v32", V3_GROUPED, first_k(3)),
    row("deepseek_v4", V4.scale(1.5).special(Special::HashLayers), Dense::None)
        .inner(Inner::Clamped { shared_too: true }),
    row("deepseek_ocr2", V2, first_k(0)),

    row("afmoe", AFMOE, Dense::First("num_dense_layers", 1)),
    row("aria", MIXTRAL, Dense::None).full_width().inner(Inner::Fixed(Silu)),
    row("axk1", V3_GROUPED, first_k(1)).extra(Extra::Always("normalises its output")),
    row("axk2", V3.scale(2.5), first_k(1)),
    row("bailing_hybrid", V3_GROUPED, first_k(2)).inner(Inner::Capped),
    row("bailing_moe", BAILING, first_k(0)),
    row("beam", V3_GROUPED, first_k(3)),
    row("cohere2_moe", COHERE, first_k(0)).full_width().extra(Extra::MayAverage),
    row("dbrx", SOFTMAX.norm(Norm::ByPower), Dense::None)
        .width("ffn_hidden_size").inner(Inner::Named("ffn_act_fn", Silu)),
    row("diffusion_gemma", GEMMA, Dense::None).inner(GELU).extra(NORM_IN_ROUTER),
    row("dots1", V3.asked(false), first_k(0)),
    row("dots3_note", V3, first_k(1)),
    row("ergo", MINIMAX.eps(1e-20).scale_by(&["moe_routed_scaling_factor"], 2.828_427),
        Dense::Listed("num_dense_blocks", 1)).inner(Inner::Fixed(ReluSquared)).extra(NORM_ON_EXPERTS),
    row("ernie4_5_moe", ERNIE, Dense::Interval),
    row("ernie4_5_vl_moe", ERNIE, first_k(1))
        .extra(Extra::Always("has one set of experts for text and another for images")),
    row("exaone_moe", V3.scale(2.5), first_k(1)),
    row("flex_olmo", SOFTMAX.asked(false), Dense::None).full_width(),
    row("flint", SIGMOID.asked(true), Dense::Stepped(&[0, 1])),
    row("gemma4", GEMMA, Dense::Unless("enable_moe_block")).inner(GELU).extra(NORM_IN_ROUTER),
    row("glm4_moe", V3, first_k(1)),
    row("glm4_moe_lite", V3.scale(1.8), first_k(1)),
    row("glm4v_moe", V3, first_k(1)),
    row("glm5_next", V3.scale(2.5), first_k(3)).inner(Inner::Clamped { shared_too: true }),
    row("glm_moe_dsa", V3.scale(2.5), first_k(3)),
    row("gpt_oss", MIXTRAL, Dense::None).full_width().inner(Inner::Oai),
    row("granitemoe", MIXTRAL, Dense::None).full_width(),
    row("granitemoe_swa", MIXTRAL, Dense::None).full_width(),
    row("granitemoehybrid", MIXTRAL, Dense::None).full_width(),
    row("granitemoeshared", MIXTRAL, Dense::None).full_width(),
    row("hunyuan_v1_moe", MIXTRAL, Dense::None).full_width(),
    row("hy_v3", HY_V3, first_k(1)),
    row("hy_v4", V3.scale(2.827), first_k(1)).inner(Inner::Clamped { shared_too: false }),
    row("hy_v4_vl", V3.scale(2.827), first_k(1)).inner(Inner::Clamped { shared_too: false }),
    row("inkling2", INKLING, Dense::None).inner(Inner::Softcapped),
    row("inkling2_loop", INKLING, Dense::None).inner(Inner::Softcapped),
    row("jamba", SOFTMAX, Dense::Periodic).full_width(),
    row("jetmoe", MIXTRAL, Dense::None).full_width().inner(Inner::Named("activation_function", Silu))
        .extra(Extra::Always("adds a bias to its output")),
    row("kimi_k2", V3_GROUPED, first_k(3)),
    row("kimi_k3", V3.scale(2.446), first_k(1)),
    row("kimi_linear", V3.scale(2.446), first_k(1)),
    row("kolibri1", KOLIBRI, Dense::None),
    row("kolibri1_1", KOLIBRI, Dense::Stepped(&[0, 1])),
    row("laguna", LAGUNA, first_k(1)),
    row("lara_mini", SOFTMAX.asked(true), Dense::None),
    row("lfm2_moe", SIGMOID.bias(Bias::If("use_expert_bias", true)).asked(true).eps(1e-6).scale(1.0),
        Dense::First("num_dense_layers", 2)).inner(Inner::Fixed(Silu)),
    row("llama4", SIGMOID.special(Special::WeightOnInput), Dense::Interleaved).full_width(),
    row("longcat_flash", SOFTMAX.bias(Bias::OnScores).scale(6.0).special(Special::IdentityExperts),
        Dense::None).width("expert_ffn_hidden_size"),
    row("mellum", SOFTMAX.asked(true), first_k(0)),
    row("mimo_v2_flash", V3, first_k(1)),
    row("minicpm5_moe", V3.scale(3.66), first_k(1)),
    row("minimax", MIXTRAL, Dense::None).full_width(),
    row("minimax_m2", MINIMAX, Dense::None).full_width(),
    row("minimax_m3", MINIMAX.scale(2.0), first_k(0)).full_width().inner(Inner::Oai),
    row("minimax_m3_vl", MINIMAX.scale(2.0), first_k(0)).full_width().inner(Inner::Oai),
    row("mistral4", MISTRAL, first_k(0)),
    row("mistral_large4", MISTRAL.norm(Norm::Always), first_k(1)),
    row("mixtral", MIXTRAL, Dense::None).full_width(),
    row("muse_spark", MINIMAX.eps(1e-15).scale(1.0), first_k(0)).extra(NORM_ON_EXPERTS),
    row("nemotron_h", V3, Dense::Pattern).inner(Inner::Named("mlp_hidden_act", ReluSquared)),
    row("olmoe", SOFTMAX.asked(false), Dense::None).full_width(),
    row("openai_privacy_filter", MIXTRAL, Dense::None).full_width().inner(Inner::Oai),
    row("phimoe", Routing::by(SparseMixer), Dense::None).full_width(),
    row("qwen2_moe", SOFTMAX.asked(false), STEPPED),
    row("qwen3_5_moe", MIXTRAL, Dense::None),
    row("qwen3_moe", SOFTMAX.asked(false), STEPPED),
    row("qwen3_next", SOFTMAX.asked(true), STEPPED),
    row("qwen3_omni_moe", SOFTMAX.asked(true), STEPPED),
    row("qwen3_vl_moe", MIXTRAL, STEPPED),
    row("qwen4_exp", SOFTMAX.asked(true), Dense::None),
    row("qwen4_moe", SOFTMAX.asked(true), Dense::None),
    row("sarvam_moe", BAILING, first_k(0)),
    row("solar_open", V3, Dense::None),
    row("step3p5", STEP, Dense::Enumerated(FIRST_K, 3)).inner(Inner::Capped),
    row("step3p7", STEP, Dense::Enumerated(FIRST_K, 3)).inner(Inner::Capped),
    row("switch_transformers", SOFTMAX.special(Special::Capacity), Dense::Encoder)
        .width("d_ff").inner(Inner::Named("dense_act_fn", Relu)),
    row("unlimited_ocr", V2, first_k(1)),
];

/// The families of transformers that no [`moeity_core::Router`] describes, and what theirs does.
const UNROUTED: &[(&str, &str)] = &[
    ("doge", "chooses by the product of two sets of keys"),
    ("inkling", "normalises over the shared experts' logits too"),
    ("inkling_mm_model", "normalises over the shared experts' logits too"),
    ("nllb-moe", "fills its capacity with first choices before second ones"),
    ("zaya", "may choose an expert that skips the token"),
];

pub(super) fn is_known(model_type: &str) -> bool {
    by_type(model_type).is_some()
}

/// The language model of a multimodal one is also published alone, as `NAME_text`.
fn without_suffix(written: &str) -> &str {
    written.strip_suffix("_text").unwrap_or(written)
}

fn by_type(written: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.name == without_suffix(written))
}

/// `DeepseekV3ForCausalLM` is `deepseek_v3`.
fn by_architecture(class: &str) -> Option<&'static Family> {
    let name = match class {
        "LongcatCausalLM" | "LongcatFlashNgramForCausalLM" => "LongcatFlash",
        _ => class.strip_suffix("ForCausalLM")?,
    };
    let letters = |name: &str| name.replace('_', "").to_lowercase();
    FAMILIES.iter().find(|family| letters(family.name) == letters(name))
}

pub(super) fn family_of(keys: &Keys) -> Result<&'static Family> {
    let written = keys.text(&["model_type"])?;
    let found = match written {
        Some(name) => by_type(name),
        None => keys.texts("architectures")?.into_iter().flatten().find_map(by_architecture),
    };
    found.ok_or_else(|| {
        if let Some((name, does)) =
            UNROUTED.iter().find(|(name, _)| Some(*name) == written.map(without_suffix))
        {
            return keys.error(format!("is of {name}, which cannot be routed: its router {does}"));
        }
        let fault = written.map_or("has no `model_type`".to_owned(), |name| {
            format!("has the unknown `model_type` \"{name}\"")
        });
        let known = FAMILIES.iter().map(|family| family.name).collect::<Vec<_>>().join(", ");
        keys.error(format!(
            "{fault}. Known types: {known}. For another model, describe its router with the \
             builder: `Spec::new(experts, top_k).router(Router::...)`"
        ))
    })
}
