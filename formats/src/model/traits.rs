//! What a `model_type` implies about a block's tensors. Their presence cannot tell, since a
//! checkpoint that has lost one would then pass for a model without it.

use crate::ModelConfig;

pub(crate) struct Traits {
    /// Whether the router's linear layer and every projection have a bias.
    pub has_biases: bool,
    pub is_gated: bool,
    /// Whether the gate has the even rows of a fused projection, and not the first half.
    pub is_interleaved: bool,
    pub needs_shared: bool,
    /// Whether a sigmoid weighs the shared expert, if there is one.
    pub has_shared_gate: bool,
}

impl Traits {
    pub fn of(config: &ModelConfig) -> Self {
        let model = config.model_type;
        Self {
            has_biases: matches!(model, "gpt_oss" | "openai_privacy_filter"),
            is_gated: !model.starts_with("nemotron_h"),
            is_interleaved: model == "gpt_oss",
            needs_shared: model == "llama4",
            has_shared_gate: model.starts_with("qwen"),
        }
    }
}
