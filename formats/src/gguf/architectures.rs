//! What llama.cpp fixes for each architecture, and what it reads from the file instead. The rows
//! follow the calls of `build_moe_ffn` in its `src/models`.

use moeity_core::Score::{self, Sigmoid, Softmax};

/// How logits become scores.
#[derive(Clone, Copy)]
pub(super) enum Gating {
    Fixed(Score),
    /// By `expert_gating_func`, or else this default.
    Written(Option<Score>),
}

/// Whether the chosen experts' weights are scaled to a sum of 1.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Norm {
    Always,
    Never,
    /// By `expert_weights_norm`. These architectures also read `expert_weights_scale`.
    Stated,
    /// Always, and then times `expert_weights_scale`.
    Scaled,
}

use Gating::{Fixed, Written};
use Norm::{Always, Never, Scaled, Stated};

/// `general.architecture`, transformers' `model_type` for it, and its router.
pub(super) const ARCHITECTURES: &[(&str, &str, Gating, Norm)] = &[
    ("afmoe", "afmoe", Written(Some(Sigmoid)), Stated),
    ("bailingmoe", "bailing_moe", Fixed(Softmax), Stated),
    ("bailingmoe2", "bailing_moe", Written(None), Stated),
    ("bailingmoe3", "bailing_hybrid", Written(None), Stated),
    ("dbrx", "dbrx", Fixed(Softmax), Always),
    ("deepseek2", "deepseek_v3", Written(Some(Softmax)), Stated),
    ("deepseek32", "deepseek_v32", Written(None), Stated),
    ("deepseek4", "deepseek_v4", Written(None), Stated),
    ("dots1", "dots1", Written(None), Stated),
    ("dots3note", "dots3_note", Written(None), Stated),
    ("ernie4_5-moe", "ernie4_5_moe", Fixed(Softmax), Always),
    ("exaone-moe", "exaone_moe", Written(None), Stated),
    ("gemma4", "gemma4", Fixed(Softmax), Always),
    ("glm-dsa", "glm_moe_dsa", Written(Some(Sigmoid)), Stated),
    ("glm4moe", "glm4_moe", Written(Some(Sigmoid)), Stated),
    ("glm5-next", "glm5_next", Written(Some(Sigmoid)), Stated),
    ("gpt-oss", "gpt_oss", Fixed(Softmax), Always),
    ("granite_swa", "granitemoe_swa", Fixed(Softmax), Always),
    ("granitehybrid", "granitemoehybrid", Fixed(Softmax), Always),
    ("granitemoe", "granitemoe", Fixed(Softmax), Always),
    ("hunyuan-moe", "hunyuan_v1_moe", Fixed(Softmax), Always),
    ("hy_v4", "hy_v4", Written(None), Stated),
    ("kimi-k3", "kimi_k3", Written(None), Stated),
    ("kimi-linear", "kimi_linear", Written(None), Scaled),
    ("laguna", "laguna", Written(Some(Sigmoid)), Stated),
    ("lfm2moe", "lfm2_moe", Written(None), Always),
    ("llama", "mixtral", Fixed(Softmax), Always),
    ("llama4", "llama4", Fixed(Sigmoid), Never),
    ("mellum", "mellum", Fixed(Softmax), Always),
    ("minimax-01", "minimax", Fixed(Softmax), Always),
    ("minimax-m2", "minimax_m2", Written(None), Always),
    ("minimax-m3", "minimax_m3", Written(None), Stated),
    ("mistral4", "mistral4", Written(Some(Softmax)), Stated),
    ("nemotron_h_moe", "nemotron_h", Fixed(Sigmoid), Stated),
    ("olmoe", "olmoe", Fixed(Softmax), Never),
    ("phimoe", "phimoe", Fixed(Softmax), Always),
    ("qwen2moe", "qwen2_moe", Fixed(Softmax), Never),
    ("qwen35moe", "qwen3_5_moe", Fixed(Softmax), Always),
    ("qwen3moe", "qwen3_moe", Fixed(Softmax), Always),
    ("qwen3next", "qwen3_next", Fixed(Softmax), Always),
    ("qwen3vlmoe", "qwen3_vl_moe", Fixed(Softmax), Always),
    ("qwen4exp", "qwen4_exp", Fixed(Softmax), Always),
    ("step35", "step3p5", Written(Some(Sigmoid)), Stated),
];
