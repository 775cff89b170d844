//! How a block's experts lie in stacked arrays, and their activation, from Python's words for them.

use moeity::{Activation, MlpWeights, View, Weight};

use crate::error::{Result, invalid};

type Pairing = fn(Weight<'static>, Weight<'static>) -> MlpWeights<'static>;

#[derive(Clone, Copy)]
enum Format {
    Float,
    Transposed,
    /// The rows and columns of a scale's block, for the first product and the second.
    Fp8([[usize; 2]; 2]),
    Mxfp4,
}

/// Reads pairs of arrays, each for the first product and the second: the values, then the scales if
/// the format has any, then perhaps the biases.
#[derive(Clone, Copy)]
pub struct Stacked {
    experts: usize,
    pairing: Pairing,
    format: Format,
}

impl Stacked {
    pub fn new(
        experts: usize,
        gate: &str,
        format: &str,
        blocks: Option<[[usize; 2]; 2]>,
        has_scales: bool,
    ) -> Result<Self> {
        let pairing: Pairing = match gate {
            "concatenated" => MlpWeights::concatenated,
            "interleaved" => MlpWeights::interleaved,
            "ungated" => MlpWeights::ungated,
            _ => {
                let reason = format!("is {gate:?}, not concatenated, interleaved or ungated");
                return Err(invalid("gate", reason));
            }
        };
        let format = match (format, blocks, has_scales) {
            ("float", None, false) => Format::Float,
            ("transposed", None, false) => Format::Transposed,
            ("fp8", Some(blocks), true) => Format::Fp8(blocks),
            ("mxfp4", None, true) => Format::Mxfp4,
            _ => return Err(invalid("scales", format!("do not suit {format} weights"))),
        };
        Ok(Self { experts, pairing, format })
    }

    pub fn unstack(&self, views: &[View<'static>]) -> moeity::Result<Vec<MlpWeights<'static>>> {
        let [up, down] = [0, 1].map(|product| {
            let of_pair = |pair: usize| views[2 * pair + product];
            let (weight, pairs) = match self.format {
                Format::Float => (Weight::float(of_pair(0)), 1),
                Format::Transposed => (Weight::transposed(of_pair(0)), 1),
                Format::Fp8(blocks) => (Weight::fp8(of_pair(0), of_pair(1), blocks[product]), 2),
                Format::Mxfp4 => (Weight::mxfp4(of_pair(0), of_pair(1)), 2),
            };
            views.get(2 * pairs + product).map_or(weight, |&bias| weight.bias(bias))
        });
        (self.pairing)(up, down).unstack(self.experts)
    }
}

pub fn activation_named(name: &str, numbers: &[f32]) -> Result<Activation> {
    Ok(match (name, numbers) {
        ("silu", []) => Activation::Silu,
        ("gelu_tanh", []) => Activation::GeluTanh,
        ("relu", []) => Activation::Relu,
        ("relu_squared", []) => Activation::ReluSquared,
        ("clamped_silu", &[limit]) => Activation::ClampedSilu { limit },
        ("capped_silu", &[limit]) => Activation::CappedSilu { limit },
        ("swiglu_oai", &[alpha, limit]) => Activation::SwigluOai { alpha, limit },
        ("situ", &[gate_cap]) => Activation::Situ { gate_cap, up_cap: None },
        ("situ", &[gate_cap, up_cap]) => Activation::Situ { gate_cap, up_cap: Some(up_cap) },
        _ => {
            let reason = format!("is {name:?} with the constants {numbers:?}, which is not known");
            return Err(invalid("activation", reason));
        }
    })
}
