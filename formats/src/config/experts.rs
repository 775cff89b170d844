//! What a model's experts compute.

use moeity_core::Activation;

use super::ModelConfig;
use super::family::{Extra, HIDDEN_ACT, Inner};
use crate::Result;

const LIMIT: &str = "swiglu_limit";

impl ModelConfig {
    /// The activation of a layer's routed experts. One that they cannot compute is refused.
    pub fn activation(&self, layer: usize) -> Result<Activation> {
        self.activation_of(self.family.inner, layer)
    }

    /// The activation of a layer's shared expert.
    pub(crate) fn shared_activation(&self, layer: usize) -> Result<Activation> {
        match self.family.inner {
            Inner::Fixed(_) | Inner::Clamped { shared_too: false } => {
                self.activation_of(HIDDEN_ACT, layer)
            }
            Inner::Capped => {
                self.capped(&["swiglu_limits_shared", "share_expert_swiglu_limit_list"], layer)
            }
            inner => self.activation_of(inner, layer),
        }
    }

    /// The routed experts' intermediate size.
    pub(crate) fn expert_width(&self) -> Result<usize> {
        self.keys.required(&[self.family.width], "the experts' intermediate size")
    }

    /// Refuses a block that is more than a router, experts and a shared expert, gated or not.
    pub(crate) fn check_runnable(&self) -> Result<()> {
        let (keys, model_type) = (&self.keys, self.model_type);
        let does = match self.family.extra {
            Extra::Always(does) => does,
            Extra::MayAverage
                if keys.count(&["num_shared_experts"])?.unwrap_or(0) > 0
                    && keys.text(&["shared_expert_combination_strategy"])? != Some("sum") =>
            {
                "averages its routed and shared experts"
            }
            _ => return Ok(()),
        };
        Err(keys.error(format!("{model_type} can be routed, but not run: its block {does}")))
    }

    fn activation_of(&self, inner: Inner, layer: usize) -> Result<Activation> {
        let required = |key, default| {
            self.bound(key, Some(default))?.ok_or_else(|| {
                self.keys.error(format!("`{key}` is 0 or null, expected more than 0"))
            })
        };
        Ok(match inner {
            Inner::Named(key, default) => self.named(key)?.unwrap_or(default),
            Inner::Fixed(activation) => activation,
            Inner::Clamped { .. } => self.silu_within(self.bound(LIMIT, Some(10.0))?, |limit| {
                Activation::ClampedSilu { limit }
            })?,
            Inner::Capped => self.capped(&["swiglu_limits", "expert_swiglu_limit_list"], layer)?,
            Inner::Oai => Activation::SwigluOai {
                alpha: required("swiglu_alpha", 1.702)?,
                limit: required(LIMIT, 7.0)?,
            },
            Inner::Softcapped => Activation::Situ {
                gate_cap: required("mlp_gate_softcap", 4.0)?,
                up_cap: Some(required("mlp_up_softcap", 25.0)?),
            },
        })
    }

    fn named(&self, key: &str) -> Result<Option<Activation>> {
        let Some(name) = self.keys.name(key)? else { return Ok(None) };
        Ok(Some(match name {
            "silu" | "swish" => Activation::Silu,
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            "relu2" => Activation::ReluSquared,
            "situ" => Activation::Situ {
                gate_cap: self.bound("activation_situ_beta", None)?.unwrap_or(1.0),
                up_cap: self.bound("activation_situ_linear_beta", None)?,
            },
            _ => {
                let expected = "silu, gelu_pytorch_tanh, relu, relu2 or situ";
                return Err(self.keys.unsupported(key, name, expected));
            }
        }))
    }

    fn capped(&self, spellings: &[&str], layer: usize) -> Result<Activation> {
        let key = self.keys.spelling(spellings);
        let short = || self.keys.error(format!("`{key}` ends before layer {layer}"));
        let limit = match self.keys.numbers(key)? {
            Some(limits) => self.switched(key, *limits.get(layer).ok_or_else(short)?)?,
            None => None,
        };
        self.silu_within(limit, |limit| Activation::CappedSilu { limit })
    }

    /// `hidden_act` if there is no limit. With one, it must be SiLU.
    fn silu_within(
        &self,
        limit: Option<f32>,
        limited: fn(f32) -> Activation,
    ) -> Result<Activation> {
        const KEY: &str = "hidden_act";
        match (self.named(KEY)?.unwrap_or_default(), limit) {
            (activation, None) => Ok(activation),
            (Activation::Silu, Some(limit)) => Ok(limited(limit)),
            _ => {
                let name = self.keys.name(KEY)?.unwrap_or_default();
                Err(self.keys.unsupported(KEY, name, "silu, since it has a limit"))
            }
        }
    }

    /// A limit or a cap, unless a null or a 0 switches it off.
    fn bound(&self, key: &str, default: Option<f32>) -> Result<Option<f32>> {
        match self.keys.number(key)? {
            Some(bound) => self.switched(key, bound),
            None => Ok(default.filter(|_| !self.keys.is_null(&[key]))),
        }
    }

    fn switched(&self, key: &str, bound: f32) -> Result<Option<f32>> {
        if bound.is_finite() && bound >= 0.0 {
            return Ok((bound > 0.0).then_some(bound));
        }
        Err(self.keys.error(format!("`{key}` has {bound}, expected a finite number, not negative")))
    }
}
