//! A block of any family gives that family's output, or is refused by the name of a tensor.

use std::collections::HashMap;
use std::fs;

use candle_core::safetensors::load;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use moeity::Spec;
use moeity_candle::MoeBlock;
use moeity_formats::ModelConfig;

use crate::{distance, says, values};

const CPU: &Device = &Device::Cpu;
const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data");
const LAYER: &str = "model.layers.1";

/// Layer 1 of a folder in `tests/data/checkpoints`, to be altered.
#[derive(Clone)]
struct Case {
    spec: Spec,
    tensors: HashMap<String, Tensor>,
    prefix: String,
    hidden: Tensor,
}

impl Case {
    fn new(model: &str) -> Result<Self> {
        let folder = format!("{DATA}/checkpoints/{model}");
        let module = if model == "granitemoe" { "block_sparse_moe" } else { "mlp" };
        Ok(Self {
            spec: ModelConfig::read(&folder).unwrap().spec,
            tensors: load(format!("{folder}/model.safetensors"), CPU)?,
            prefix: format!("{LAYER}.{module}"),
            hidden: load(format!("{folder}/case.safetensors"), CPU)?["hidden"]
                .to_dtype(DType::F32)?,
        })
    }

    fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.insert(format!("{}.{name}", self.prefix), tensor);
        self
    }

    fn renamed(self, old: &str, new: &str) -> Self {
        assert!(self.tensors.keys().any(|name| name.contains(old)), "{old}");
        let tensors = self.tensors.into_iter().map(|(name, it)| (name.replace(old, new), it));
        Self { tensors: tensors.collect(), ..self }
    }

    fn output(self) -> Result<Vec<f32>> {
        let vb = VarBuilder::from_tensors(self.tensors, DType::BF16, CPU).pp(self.prefix);
        Ok(values(&MoeBlock::new(&self.spec, vb)?.forward(&self.hidden)?))
    }
}

#[test]
fn every_case_of_other_experts_matches_or_is_refused() -> Result<()> {
    for entry in fs::read_dir(format!("{DATA}/experts"))? {
        let folder = entry?.path();
        let Ok(bytes) = fs::read(folder.join("model.safetensors")) else { continue };
        let name = folder.file_name().unwrap().to_str().unwrap();
        let vb = VarBuilder::from_buffered_safetensors(bytes, DType::BF16, CPU)?.pp(match name {
            "llama4" => "language_model.model.layers.1.feed_forward",
            "nemotron_h" => "backbone.layers.1.mixer",
            _ => "model.layers.1.mlp",
        });
        let block = MoeBlock::new(&ModelConfig::read(&folder).unwrap().spec, vb);
        let tensor = match name {
            "fp8_block" => "experts.0.gate_proj.weight_scale_inv`",
            "fp8_channel" | "nvfp4_modelopt" => "experts.0.gate_proj.weight_scale`",
            "int4" | "nvfp4_ct" => "experts.0.gate_proj.weight_packed`",
            "gpt_oss" | "mxfp4_gpt_oss" => "experts.gate_up_proj_bias`",
            "llama4" => "experts.gate_up_proj`",
            "nemotron_h" => "experts.0.gate_proj.weight",
            _ => {
                let case = load(folder.join("case.safetensors"), CPU)?;
                let output = block?.forward(&case["hidden"].to_dtype(DType::F32)?)?;
                assert!(distance(&output, &case["output"]) < 1e-4, "{name}");
                continue;
            }
        };
        says(block, tensor);
    }
    Ok(())
}

#[test]
fn other_names_of_the_selection_bias_and_the_shared_expert_are_read() -> Result<()> {
    let case = Case::new("deepseek_v3")?;
    let expected = case.clone().output()?;
    let (bias, shared) = ("mlp.gate.e_score_correction_bias", "shared_experts");
    assert_ne!(case.clone().renamed(bias, "unknown").output()?, expected);
    for (old, new) in [
        (bias, "mlp.e_score_correction_bias"),
        (bias, "mlp.moe_statics.e_score_correction_bias"),
        (bias, "mlp.expert_bias"),
        (bias, "mlp.gate.expert_bias"),
        (bias, "mlp.router_bias"),
        (bias, "moe.router.expert_bias"),
        (shared, "shared_mlp"),
        (shared, "share_expert"),
    ] {
        assert_eq!(case.clone().renamed(old, new).output()?, expected, "{new}");
    }
    let numbered = [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")];
    let case = numbered.into_iter().fold(case, |case, (old, new)| case.renamed(old, new));
    assert_eq!(case.output()?, expected);
    Ok(())
}

#[test]
fn a_routers_bias_is_added_to_the_logits() -> Result<()> {
    let mut case = Case::new("granitemoe")?;
    case.hidden = case.hidden.narrow(0, 0, 1)?;
    let router = &case.tensors[&format!("{}.router.layer.weight", case.prefix)];
    // One token's logits, as the bias of a router that gives none.
    let logits = case.hidden.matmul(&router.to_dtype(DType::F32)?.t()?)?.squeeze(0)?;
    let moved = case.clone().with("router.layer.weight", router.zeros_like()?);
    let found = Tensor::new(moved.with("router.layer.bias", logits).output()?, CPU)?;
    assert!(distance(&found, &Tensor::new(case.output()?, CPU)?) < 1e-4);
    Ok(())
}

#[test]
fn a_tensor_that_would_change_the_result_is_refused_by_name() -> Result<()> {
    let any = Tensor::ones(1, DType::F32, CPU)?;
    for (model, name) in [
        ("qwen2_moe", "gate.bias"),
        ("qwen2_moe", "gate.weight_scale"),
        ("qwen2_moe", "gate.tid2eid"),
        ("qwen2_moe", "router.per_expert_scale"),
        ("qwen2_moe", "fc1_latent_proj.weight"),
        ("qwen2_moe", "post_mlp_layernorm.weight"),
        ("qwen2_moe", "experts.3.down_proj.bias"),
        ("qwen2_moe", "shared_expert.up_proj.bias"),
        ("qwen2_moe", "shared_expert.down_proj.weight_scale_inv"),
        ("qwen2_moe", "shared_expert_gate.bias"),
        ("granitemoe", "bias"),
        ("granitemoe", "output_linear.weight_scale"),
        ("granitemoe", "shared_mlp.output_linear.weight"),
    ] {
        let case = Case::new(model)?.with(name, any.clone());
        let name = format!("`{}.{name}`", case.prefix);
        says(case.output(), &name);
    }
    Ok(())
}
