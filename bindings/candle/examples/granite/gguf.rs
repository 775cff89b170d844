//! Granite from a GGUF file, which has its config and its tokenizer too.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_core::quantized::gguf_file::{Content, TensorInfo};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::quantized::{QMatMul, QTensor};
use candle_nn::RmsNorm;
use candle_nn::rotary_emb::rope_i;
use moeity::{MlpSpec, Precision};
use moeity_candle::Workspace;
use moeity_formats::{Model, ModelConfig};
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::Source;
use crate::model::{Config, Decoder, Granite};

type Tensors = HashMap<String, Arc<QTensor>>;

pub fn open(path: PathBuf, precision: Option<Precision>) -> Result<Source> {
    let ModelConfig { model_type, spec, .. } = *Model::open(&path)?.config();
    ensure!(model_type == "granitemoe", "the model is not a granitemoe");
    let content = Content::read(&mut BufReader::new(File::open(&path)?))
        .with_context(|| format!("candle cannot read {}", path.display()))?;
    let parts = content.metadata.get("split.count").map_or(Ok(1), |count| count.to_u64())?;
    ensure!(parts < 2, "the file is one of {parts} parts: join them with llama-gguf-split --merge");
    let mut tokenizer = Tokenizer::from_gguf(&content)?;
    // candle's default puts a space before the prompt, which Granite's own tokenizer does not.
    tokenizer.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(false)));
    Ok(Source {
        spec,
        config: config(&content)?,
        tokenizer,
        load: Box::new(move |config, workspace, experts, device| {
            let usual = if device.is_cpu() { Precision::Int8 } else { Precision::BF16 };
            let mlp = MlpSpec::new().precision(precision.unwrap_or(usual));
            let tensors = read(&path, &content, experts, &device)?;
            load(config, workspace, &tensors, mlp, device)
        }),
    })
}

fn config(content: &Content) -> Result<Config> {
    let get = |key: &str| {
        let key = format!("granitemoe.{key}");
        content.metadata.get(&key).with_context(|| format!("the file has no `{key}`"))
    };
    let count = |key| anyhow::Ok(usize::try_from(get(key)?.to_u64()?)?);
    let number = |key| anyhow::Ok(get(key)?.to_f32()?);
    Ok(Config {
        hidden_size: count("embedding_length")?,
        num_hidden_layers: count("block_count")?,
        num_attention_heads: count("attention.head_count")?,
        num_key_value_heads: count("attention.head_count_kv")?,
        rms_norm_eps: number("attention.layer_norm_rms_epsilon")?.into(),
        rope_theta: number("rope.freq_base")?,
        attention_multiplier: number("attention.scale")?.into(),
        embedding_multiplier: number("embedding_scale")?.into(),
        residual_multiplier: number("residual_scale")?.into(),
    })
}

/// Every tensor, but of a stack of experts only `experts`, which lie together in the file.
fn read(path: &Path, content: &Content, experts: Range<usize>, device: &Device) -> Result<Tensors> {
    let (mut file, mut tensors) = (File::open(path)?, Tensors::new());
    for (name, info) in &content.tensor_infos {
        let (ggml_dtype, mut offset, mut shape) =
            (info.ggml_dtype, info.offset, info.shape.clone());
        if name.ends_with("_exps.weight") {
            let (count, rows, cols) = shape.dims3()?;
            ensure!(experts.end <= count, "`{name}` has only {count} experts");
            let bytes = rows * cols / ggml_dtype.block_size() * ggml_dtype.type_size();
            offset += (experts.start * bytes) as u64;
            shape = (experts.len(), rows, cols).into();
        }
        let tensor = TensorInfo { ggml_dtype, shape, offset }
            .read(&mut file, content.tensor_data_offset, device)
            .with_context(|| format!("cannot read `{name}`"))?;
        tensors.insert(name.clone(), Arc::new(tensor));
    }
    Ok(tensors)
}

fn load(
    config: Config,
    workspace: &Workspace,
    tensors: &Tensors,
    mlp: MlpSpec,
    device: Device,
) -> Result<Granite> {
    let get = |name: &str| {
        let name = format!("{name}.weight");
        tensors.get(&name).with_context(|| format!("the file has no `{name}`"))
    };
    let matrix = |name: &str| anyhow::Ok(QMatMul::from_arc(get(name)?.clone())?);
    let norm =
        |name: &str| anyhow::Ok(RmsNorm::new(get(name)?.dequantize(&device)?, config.rms_norm_eps));
    let decoder = |layer: usize| {
        let [query, key, value, output] =
            ["q", "k", "v", "output"].map(|it| matrix(&format!("blk.{layer}.attn_{it}")));
        Ok(Decoder {
            attention_norm: norm(&format!("blk.{layer}.attn_norm"))?,
            attention: [query?, key?, value?, output?],
            moe_norm: norm(&format!("blk.{layer}.ffn_norm"))?,
            moe: workspace.gguf_block(layer, tensors, mlp)?,
        })
    };
    let embedding = matrix("token_embd")?;
    Ok(Granite {
        layers: (0..config.num_hidden_layers).map(decoder).collect::<Result<_>>()?,
        norm: norm("output_norm")?,
        head: if get("output").is_ok() { matrix("output")? } else { embedding.clone() },
        embedding,
        // llama.cpp's converter puts the two values of each rotated pair side by side.
        rope: rope_i,
        device,
        config,
    })
}
