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
    ("deepseek2", "deepseek_v3", Written(Some(Softmax)), Stated),
    ("deepseek32", "deepseek_v32", Written(None), Stated),
    ("deepseek4", "deepseek_v4", Written(None), Stated),
    ("ernie4_5-moe", "ernie4_5_moe", Fixed(Softmax), Always),
    ("gemma4", "gemma4", Fixed(Softmax), Always),
    ("glm-dsa", "glm_moe_dsa", Written(Some(Sigmoid)), Stated),
    ("glm4moe", "glm4_moe", Written(Some(Sigmoid)), Stated),
    ("gpt-oss", "gpt_oss", Fixed(Softmax), Always),
    ("granitemoe", "granitemoe", Fixed(Softmax), Always),
    ("kimi-k3", "kimi_k3", Written(None), Stated),
    ("kimi-linear", "kimi_linear", Written(None), Scaled),
    ("lfm2moe", "lfm2_moe", Written(None), Always),
    ("llama", "mixtral", Fixed(Softmax), Always),
    ("llama4", "llama4", Fixed(Sigmoid), Never),
    ("minimax-m2", "minimax_m2", Written(None), Always),
    ("nemotron_h_moe", "nemotron_h", Fixed(Sigmoid), Stated),
    ("olmoe", "olmoe", Fixed(Softmax), Never),
    ("qwen2moe", "qwen2_moe", Fixed(Softmax), Never),
    ("qwen35moe", "qwen3_5_moe", Fixed(Softmax), Always),
    ("qwen3moe", "qwen3_moe", Fixed(Softmax), Always),
    ("qwen3next", "qwen3_next", Fixed(Softmax), Always),
];
