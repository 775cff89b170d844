//! Granite from a checkpoint of transformers.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use candle_core::DType;
use candle_core::quantized::QMatMul;
use candle_nn::rotary_emb::rope;
use candle_nn::{VarBuilder, rms_norm};
use moeity_candle::Workspace;
use moeity_formats::Checkpoint;
use tokenizers::Tokenizer;

use crate::Source;
use crate::model::{Config, Decoder, Granite};

pub fn open(path_or_id: &Path) -> Result<Source> {
    let checkpoint = Checkpoint::find(path_or_id)?;
    ensure!(checkpoint.config().model_type == "granitemoe", "the model is not a granitemoe");
    let files = checkpoint.weight_files()?;
    Ok(Source {
        spec: checkpoint.config().spec,
        config: serde_json::from_slice(&std::fs::read(checkpoint.file("config.json")?)?)?,
        tokenizer: Tokenizer::from_file(checkpoint.file("tokenizer.json")?)
            .map_err(|why| anyhow!(why))?,
        load: Box::new(move |config, workspace, _, device| {
            // SAFETY: nothing changes the files while they are mapped.
            let vb = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::F32, &device) }?;
            load(config, workspace, &vb.pp("model"))
        }),
    })
}

fn load(config: Config, workspace: &Workspace, vb: &VarBuilder<'_>) -> Result<Granite> {
    let norm = |vb| rms_norm(config.hidden_size, config.rms_norm_eps, vb);
    let matrix = |vb: VarBuilder<'_>| vb.get_unchecked("weight").map(QMatMul::Tensor);
    let decoder = |layer: usize| {
        let vb = vb.pp("layers").pp(layer);
        let [query, key, value, output] =
            ["q_proj", "k_proj", "v_proj", "o_proj"].map(|it| matrix(vb.pp("self_attn").pp(it)));
        Ok(Decoder {
            attention_norm: norm(vb.pp("input_layernorm"))?,
            attention: [query?, key?, value?, output?],
            moe_norm: norm(vb.pp("post_attention_layernorm"))?,
            // As the checkpoint has them: half the bytes, and the same f32 products.
            moe: workspace.block(layer, vb.pp("block_sparse_moe").to_dtype(DType::BF16))?,
        })
    };
    let embedding = matrix(vb.pp("embed_tokens"))?;
    Ok(Granite {
        layers: (0..config.num_hidden_layers).map(decoder).collect::<Result<_>>()?,
        norm: norm(vb.pp("norm"))?,
        head: embedding.clone(),
        embedding,
        rope,
        device: vb.device().clone(),
        config,
    })
}
