//! Granite MoE with f32 activations, for one sequence at a time.

use candle_core::quantized::QMatMul;
use candle_core::{D, Device, Module, Result, Tensor};
use candle_nn::RmsNorm;
use candle_nn::kv_cache::ConcatKvCache;
use moeity_candle::MoeBlock;

#[derive(Clone, serde::Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f32,
    pub attention_multiplier: f64,
    pub embedding_multiplier: f64,
    pub residual_multiplier: f64,
}

pub struct Decoder {
    pub attention_norm: RmsNorm,
    /// Query, key, value and output.
    pub attention: [QMatMul; 4],
    pub moe_norm: RmsNorm,
    pub moe: MoeBlock,
}

pub struct Granite {
    pub config: Config,
    pub device: Device,
    pub embedding: QMatMul,
    pub layers: Vec<Decoder>,
    pub norm: RmsNorm,
    pub head: QMatMul,
    /// Rotates the queries and keys, whose order within a head depends on the kind of file.
    pub rope: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
}

/// What every layer's attention needs to know of the new tokens' positions.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Granite {
    /// The `count` likeliest tokens, one after another, that follow `prompt`.
    pub fn generate(&self, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
        let mut caches = vec![ConcatKvCache::new(2); self.layers.len()];
        let (mut tokens, mut seen) = (prompt.to_vec(), 0);
        for _ in 0..count {
            let next = self.next_token(&tokens[seen..], seen, &mut caches)?;
            seen = tokens.len();
            tokens.push(next);
        }
        Ok(tokens.split_off(prompt.len()))
    }

    fn next_token(
        &self,
        tokens: &[u32],
        first: usize,
        caches: &mut [ConcatKvCache],
    ) -> Result<u32> {
        let residual = self.config.residual_multiplier;
        let positions = self.positions(first, tokens.len())?;
        let mut x = (self.embedding.embedding(&Tensor::new(tokens, &self.device)?)?
            * self.config.embedding_multiplier)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = (self.attend(layer, &layer.attention_norm.forward(&x)?, &positions, cache)?
                * residual
                + x)?;
            x = (layer.moe.forward(&layer.moe_norm.forward(&x)?)? * residual + x)?;
        }
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?;
        self.head.forward(&last)?.squeeze(0)?.argmax(0)?.to_scalar()
    }

    fn positions(&self, first: usize, count: usize) -> Result<Positions> {
        let (config, device, end) = (&self.config, &self.device, first + count);
        let pairs = config.hidden_size / config.num_attention_heads / 2;
        let rate = |pair: usize| 1.0 / config.rope_theta.powf(pair as f32 / pairs as f32);
        let angles = (first..end).flat_map(|at| (0..pairs).map(move |pair| at as f32 * rate(pair)));
        let angles = Tensor::from_iter(angles, device)?.reshape((count, pairs))?;
        let mask = (first..end)
            .flat_map(|at| (0..end).map(move |key| if key > at { f32::MIN } else { 0.0 }));
        Ok(Positions {
            cos: angles.cos()?,
            sin: angles.sin()?,
            mask: Tensor::from_iter(mask, device)?.reshape((count, end))?,
        })
    }

    fn attend(
        &self,
        layer: &Decoder,
        x: &Tensor,
        at: &Positions,
        cache: &mut ConcatKvCache,
    ) -> Result<Tensor> {
        let ([query, key, value, output], (tokens, hidden)) = (&layer.attention, x.dims2()?);
        let (heads, groups) = (self.config.num_attention_heads, self.config.num_key_value_heads);
        let split = |linear: &QMatMul| {
            linear
                .forward(x)?
                .reshape((1, tokens, (), hidden / heads))?
                .transpose(1, 2)?
                .contiguous()
        };
        let rope = self.rope;
        let (keys, values) =
            cache.append(&rope(&split(key)?, &at.cos, &at.sin)?, &split(value)?)?;
        // The heads that share a key are more rows of one product.
        let queries =
            rope(&split(query)?, &at.cos, &at.sin)?.reshape((1, groups, (), hidden / heads))?;
        let scores = (queries.matmul(&keys.t()?)? * self.config.attention_multiplier)?;
        let masked = scores.reshape((heads, tokens, ()))?.broadcast_add(&at.mask)?;
        let mixed = candle_nn::ops::softmax(&masked, D::Minus1)?
            .reshape(scores.shape())?
            .matmul(&values)?;
        output.forward(
            &mixed.reshape((heads, tokens, ()))?.transpose(0, 1)?.reshape((tokens, hidden))?,
        )
    }
}
