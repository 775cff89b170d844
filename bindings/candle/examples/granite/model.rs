//! Granite MoE in f32, for one sequence at a time.

use candle_core::{D, DType, Module, Result, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::rotary_emb::rope;
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, embedding, linear_no_bias, rms_norm};
use moeity_candle::{MoeBlock, Workspace};

#[derive(Clone, serde::Deserialize)]
pub struct Config {
    pub hidden_size: usize,
    vocab_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
    attention_multiplier: f64,
    embedding_multiplier: f64,
    residual_multiplier: f64,
}

struct Decoder {
    attention_norm: RmsNorm,
    /// Query, key, value and output.
    attention: [Linear; 4],
    moe_norm: RmsNorm,
    moe: MoeBlock,
}

pub struct Granite {
    config: Config,
    embedding: Embedding,
    layers: Vec<Decoder>,
    norm: RmsNorm,
}

/// What every layer's attention needs to know of the new tokens' positions.
struct Positions {
    cos: Tensor,
    sin: Tensor,
    mask: Tensor,
}

impl Granite {
    pub fn new(config: &Config, workspace: &Workspace, vb: VarBuilder<'_>) -> Result<Self> {
        let (vb, hidden) = (vb.pp("model"), config.hidden_size);
        let keys = hidden / config.num_attention_heads * config.num_key_value_heads;
        let norm = |vb| rms_norm(hidden, config.rms_norm_eps, vb);
        let decoder = |layer: usize| {
            let vb = vb.pp("layers").pp(layer);
            let linear =
                |name, outputs| linear_no_bias(hidden, outputs, vb.pp("self_attn").pp(name));
            Ok(Decoder {
                attention_norm: norm(vb.pp("input_layernorm"))?,
                attention: [
                    linear("q_proj", hidden)?,
                    linear("k_proj", keys)?,
                    linear("v_proj", keys)?,
                    linear("o_proj", hidden)?,
                ],
                moe_norm: norm(vb.pp("post_attention_layernorm"))?,
                // As the checkpoint has them: half the bytes, and the same f32 products.
                moe: workspace.block(layer, vb.pp("block_sparse_moe").to_dtype(DType::BF16))?,
            })
        };
        Ok(Self {
            config: config.clone(),
            embedding: embedding(config.vocab_size, hidden, vb.pp("embed_tokens"))?,
            layers: (0..config.num_hidden_layers).map(decoder).collect::<Result<_>>()?,
            norm: norm(vb.pp("norm"))?,
        })
    }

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
        let (table, residual) = (self.embedding.embeddings(), self.config.residual_multiplier);
        let positions = self.positions(first, tokens.len())?;
        let mut x = (self.embedding.forward(&Tensor::new(tokens, table.device())?)?
            * self.config.embedding_multiplier)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = (self.attend(layer, &layer.attention_norm.forward(&x)?, &positions, cache)?
                * residual
                + x)?;
            x = (layer.moe.forward(&layer.moe_norm.forward(&x)?)? * residual + x)?;
        }
        let last = self.norm.forward(&x.narrow(0, tokens.len() - 1, 1)?)?;
        last.matmul(&table.t()?)?.squeeze(0)?.argmax(0)?.to_scalar()
    }

    fn positions(&self, first: usize, count: usize) -> Result<Positions> {
        let (config, device, end) =
            (&self.config, self.embedding.embeddings().device(), first + count);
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
        let split = |linear: &Linear| {
            linear
                .forward(x)?
                .reshape((1, tokens, (), hidden / heads))?
                .transpose(1, 2)?
                .contiguous()
        };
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
