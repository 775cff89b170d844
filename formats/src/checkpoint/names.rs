//! What checkpoints call the parts of a block, as published and as transformers saves them. In
//! each list, the first name that a checkpoint has is taken.

/// Before `layers.N.`. A model saved without its head has no `model.`.
pub const MODELS: [&str; 10] = [
    "model.",
    "",
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.language_model.model.",
    "model.text_model.",
    "thinker.model.",
    "backbone.",
    "language_model.backbone.",
];

/// After `layers.N.`. Mistral's own names have no block.
pub const BLOCKS: [&str; 7] =
    ["mlp.", "block_sparse_moe.", "feed_forward.", "mixer.", "ffn.", "moe.", ""];

// The rest follow the block's name.

pub const ROUTERS: [&str; 7] = [
    "gate.weight",
    "router.layer.weight",
    "router.weight",
    "gate.wg.weight",
    "router.gate.weight",
    "router.classifier.weight",
    "gate_weight",
];

pub const SELECTION_BIASES: [&str; 11] = [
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
    "gate.bias",
];

/// Kolibri keeps its selection bias beside the block, in the layer.
pub const BIAS_IN_LAYER: &str = "moe.router.expert_bias";

/// Some models keep it beside the block, in the layer.
pub const SHARED_EXPERTS: [&str; 4] =
    ["shared_experts.", "shared_expert.", "shared_mlp.", "share_expert."];

pub const SHARED_GATE: &str = "shared_expert_gate.weight";

/// The gate, up and down projections of an expert or of all. Without a name of its own, the gate
/// is in the up projection.
pub const PROJECTIONS: [(Option<&str>, &str, &str); 8] = [
    (Some("gate_proj"), "up_proj", "down_proj"),
    (Some("linear_gate"), "up_proj", "down_proj"),
    (Some("w1"), "w3", "w2"),
    (Some("fc1"), "fc3", "fc2"),
    (None, "gate_up_proj", "down_proj"),
    (None, "input_linear", "output_linear"),
    (None, "fc1", "fc2"),
    (None, INTERLEAVED, "w2_weight"),
];

/// Inkling publishes its gate as the even rows of this, and transformers saves it either way.
pub const INTERLEAVED: &str = "w13_weight";

/// Endings of tensors that do not change the result, most because activations stay unquantised.
pub const IGNORED: [&str; 6] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "input_scale_ub",
    "activation_scale",
    "weight_shape",
];

/// Config keys whose value is above 0 if there is a shared expert.
pub const SHARED_KEYS: [&str; 6] = [
    "n_shared_experts",
    "num_shared_experts",
    "moe_num_shared_experts",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
];
