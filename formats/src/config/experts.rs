//! What a model's experts compute.

use moeity_core::Activation;

use super::ModelConfig;
use crate::Result;

impl ModelConfig {
    /// The activation of a layer's routed experts. One that they cannot compute is refused.
    pub fn activation(&self, _layer: usize) -> Result<Activation> {
        let keys = &self.keys;
        let limit = |default| Result::Ok(keys.number("swiglu_limit")?.unwrap_or(default));
        let (key, default) = match self.model_type {
            "gpt_oss" => return Ok(Activation::SwigluOai { alpha: 1.702, limit: limit(7.0)? }),
            "gemma4" => ("hidden_activation", "gelu_pytorch_tanh"),
            "nemotron_h" => ("mlp_hidden_act", "relu2"),
            "switch_transformers" => ("dense_act_fn", "relu"),
            _ => ("hidden_act", "silu"),
        };
        Ok(match keys.text(&[key])?.unwrap_or(default) {
            "silu" | "swish" if self.model_type == "deepseek_v4" => {
                Activation::ClampedSilu { limit: limit(10.0)? }
            }
            "silu" | "swish" => Activation::Silu,
            "gelu_pytorch_tanh" | "gelu_new" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            "relu2" => Activation::ReluSquared,
            other => {
                return Err(keys.unsupported(key, other, "silu, gelu_pytorch_tanh, relu or relu2"));
            }
        })
    }

    /// The activation of a layer's shared expert.
    #[allow(dead_code)]
    pub(crate) fn shared_activation(&self, layer: usize) -> Result<Activation> {
        self.activation(layer)
    }

    /// The routed experts' intermediate size.
    #[allow(dead_code)]
    pub(crate) fn expert_width(&self) -> Result<usize> {
        let key = match self.model_type {
            "gpt_oss" | "granitemoe" | "llama4" | "minimax_m2" | "mixtral" | "olmoe" | "phimoe" => {
                "intermediate_size"
            }
            "longcat_flash" => "expert_ffn_hidden_size",
            "switch_transformers" => "d_ff",
            _ => "moe_intermediate_size",
        };
        self.keys.required(&[key], "the experts' intermediate size")
    }

    /// Refuses a block that is more than a router, experts and a shared expert, gated or not.
    #[allow(dead_code)]
    pub(crate) fn check_runnable(&self) -> Result<()> {
        match self.model_type {
            "gemma4" => Err(self.keys.error("is of a model whose router normalises its input")),
            _ => Ok(()),
        }
    }
}
