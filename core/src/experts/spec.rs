//! What the bundled experts compute, apart from their weights.

use std::fmt;

use crate::math::{GELU_CUBIC, GELU_SLOPE, sigmoid, tanh};
use crate::{Error, Result};

/// The activation and the precision of a [`GatedMlp`](crate::GatedMlp). By default, SiLU in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct MlpSpec {
    /// The function between the gate and up projections and the down projection.
    pub activation: Activation,
    /// What the inputs of the matrix products are rounded to.
    pub precision: Precision,
}

impl MlpSpec {
    /// SiLU in f32.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the activation function.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Sets what the inputs of the matrix products are rounded to.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

/// What an expert rounds the inputs of its matrix products to: the token, and the activation's
/// output. The products are always summed in f32, or exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is rounded.
    #[default]
    F32,
    /// bf16, to which quantised weights may be rounded too. With f16 weights it means [`Self::F16`].
    BF16,
    /// Like [`Self::BF16`], for models in f16. With bf16 weights it means [`Self::BF16`].
    F16,
    /// 8-bit integers, with a scale for each 32 values. Only CPUs have it. It applies to weights in
    /// the integer and 4-bit formats; those in floats or FP8 are multiplied as in [`Self::BF16`].
    Int8,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::Int8 => "int8",
        })
    }
}

/// An expert's activation function, whose result is the input of the down projection.
///
/// Below, g is an output of the gate projection, u is the matching output of the up projection, and
/// σ is the sigmoid. An [ungated](crate::MlpWeights::ungated) expert applies only the function of g,
/// and applies it to u: `ReluSquared` is then relu(u)².
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// silu(g) · u, which is SwiGLU.
    #[default]
    Silu,
    /// gelu(g) · u, with the tanh approximation (Gemma).
    GeluTanh,
    /// relu(g) · u.
    Relu,
    /// relu(g)² · u (Nemotron).
    ReluSquared,
    /// silu(min(g, limit)) · clamp(u, ±limit) (DeepSeek-V4).
    ClampedSilu {
        /// The model's `swiglu_limit`.
        limit: f32,
    },
    /// min(silu(g), limit) · clamp(u, ±limit) (Step).
    CappedSilu {
        /// The layer's entry of `swiglu_limits`.
        limit: f32,
    },
    /// c · σ(alpha · c) · (clamp(u, ±limit) + 1), where c is min(g, limit) (gpt-oss).
    SwigluOai {
        /// The slope inside the sigmoid: 1.702 in gpt-oss.
        alpha: f32,
        /// The bound on g and u: 7 in gpt-oss.
        limit: f32,
    },
    /// a · tanh(g / a) · σ(g) · b · tanh(u / b) (Kimi K3).
    Situ {
        /// The soft cap on g, which is a above.
        gate_cap: f32,
        /// The soft cap on u, which is b above. Without it, u replaces b · tanh(u / b).
        up_cap: Option<f32>,
    },
}

impl Activation {
    /// For backends: the factor that depends on the gate's product.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of_gate(self, g: f32) -> f32 {
        let silu = |x: f32| x * sigmoid(x);
        match self {
            Self::Silu => silu(g),
            Self::GeluTanh => g * sigmoid(GELU_SLOPE * (g + GELU_CUBIC * g * g * g)),
            Self::Relu => at_least(g, 0.0),
            Self::ReluSquared => at_least(g, 0.0) * at_least(g, 0.0),
            Self::ClampedSilu { limit } => silu(at_most(g, limit)),
            Self::CappedSilu { limit } => at_most(silu(g), limit),
            Self::SwigluOai { alpha, limit } => {
                at_most(g, limit) * sigmoid(alpha * at_most(g, limit))
            }
            Self::Situ { gate_cap, .. } => gate_cap * tanh(g / gate_cap) * sigmoid(g),
        }
    }

    /// For backends: the factor that depends on the up product.
    #[doc(hidden)]
    #[inline(always)]
    pub fn of_up(self, u: f32) -> f32 {
        let clamped = |limit: f32| at_least(at_most(u, limit), -limit);
        match self {
            Self::ClampedSilu { limit } | Self::CappedSilu { limit } => clamped(limit),
            Self::SwigluOai { limit, .. } => clamped(limit) + 1.0,
            Self::Situ { up_cap: Some(cap), .. } => cap * tanh(u / cap),
            _ => u,
        }
    }

    pub(super) fn validate(self) -> Result<()> {
        let numbers = match self {
            Self::Silu | Self::GeluTanh | Self::Relu | Self::ReluSquared => return Ok(()),
            Self::ClampedSilu { limit } | Self::CappedSilu { limit } => [limit; 2],
            Self::SwigluOai { alpha, limit } => [alpha, limit],
            Self::Situ { gate_cap, up_cap } => [gate_cap, up_cap.unwrap_or(gate_cap)],
        };
        if numbers.iter().all(|number| number.is_finite() && *number > 0.0) {
            return Ok(());
        }
        let reason = format!("is {self:?}, but its numbers must be finite and positive");
        Err(Error::invalid("activation", reason))
    }
}

// Unlike `min` and `max`, these keep a NaN.

#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn at_least(x: f32, limit: f32) -> f32 {
    if x < limit { limit } else { x }
}
