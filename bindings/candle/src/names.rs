//! What checkpoints call a block's tensors, after the block's prefix.
//!
//! A `VarBuilder` cannot list its tensors, so those that a block cannot use are looked for by name
//! too. The lists follow `formats/src/checkpoint` and transformers' models.

/// Before `.weight` and `.bias`.
pub const ROUTERS: [&str; 3] = ["gate", "router.layer", "router"];

pub const SELECTION_BIASES: [&str; 10] = [
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "router.e_score_correction_bias",
    "experts.e_score_correction_bias",
    "moe_statics.e_score_correction_bias",
    "gate.moe_statics.e_score_correction_bias",
    "expert_bias",
    "gate.expert_bias",
    "router.expert_bias",
    "router_bias",
];

/// Kolibri keeps its selection bias beside the block, in the layer.
pub const BIAS_IN_LAYER: &str = "moe.router.expert_bias";

/// Gate and up rows, then down, of all experts in one tensor each.
pub const FUSED: [[&str; 2]; 2] = [
    ["input_linear.weight", "output_linear.weight"],
    ["experts.gate_up_proj", "experts.down_proj"],
];

pub const PROJECTIONS: [[&str; 3]; 2] = [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]];

pub const SHARED_EXPERTS: [&str; 4] =
    ["shared_experts", "shared_expert", "shared_mlp", "share_expert"];

pub const SHARED_GATE: &str = "shared_expert_gate";

/// Every expert has one of these, also in the layouts that are not read.
pub const DOWN_PROJECTIONS: [&str; 5] = ["down_proj", "w2", "fc2", "output_linear", "w2_weight"];

/// After a projection's name.
pub const BIASES: [&str; 2] = [".bias", "_bias"];

/// After a projection's name: packed weights, and scales.
pub const QUANTISED: [&str; 12] = [
    ".weight_packed",
    ".qweight",
    "_blocks",
    ".weight_scale_inv",
    ".weight_scale",
    ".scale",
    ".scales",
    ".SCB",
    "_scale_inv",
    "_scale",
    "_scales",
    "_weight_scale",
];

/// Other tensors that change a block's result, and what they are.
pub const UNSUPPORTED: [(&str, &[&str]); 6] = [
    // It is the selection bias in DeepSeek's own naming, and only a config could tell.
    ("a bias for either the logits or the selection", &["gate.bias"]),
    ("a bias of the block's output", &["bias"]),
    ("a table that routes by token ids", &["gate.tid2eid"]),
    (
        "a scale in the router",
        &[
            "per_expert_scale",
            "gate.per_expert_scale",
            "router.per_expert_scale",
            "gate.global_scale",
        ],
    ),
    (
        "a latent projection",
        &[
            "fc1_latent_proj.weight",
            "fc2_latent_proj.weight",
            "routed_expert_down_proj.weight",
            "routed_expert_up_proj.weight",
            "pre_expert_proj.weight",
            "post_expert_proj.weight",
        ],
    ),
    (
        "a norm inside the block",
        &[
            "pre_expert_norm.weight",
            "experts.post_expert_norm.weight",
            "routed_expert_norm.weight",
            "post_mlp_layernorm.weight",
        ],
    ),
];
