//! The ways in which safetensors checkpoints store a block.

use std::collections::BTreeMap;
use std::fs;

use moeity_core::WeightFormat;
use moeity_formats::{Checkpoint, Model, StoredBlock};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::*;

pub const BLOCK: &str = "model.layers.1.mlp.";

fn configs() -> BTreeMap<String, Value> {
    let file = fs::read(data("decoders/dialects.safetensors")).unwrap();
    let (_, header) = SafeTensors::read_metadata(&file).unwrap();
    serde_json::from_str(&header.metadata().as_ref().unwrap()["configs"]).unwrap()
}

/// A model whose every projection is the dialect's matrix, and the same in f32.
pub fn models(dialect: &str) -> [Draft; 2] {
    let mut tensors = read(data("decoders/dialects.safetensors"));
    let values = tensors.remove(&format!("{dialect}.values")).unwrap();
    let size = values.shape[0];
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 2, "num_experts_per_tok": 1,
        "hidden_size": size, "moe_intermediate_size": size,
    });
    let mut plain = Draft { config, tensors: BTreeMap::new() }
        .with(&format!("{BLOCK}gate.weight"), Raw::zeros(Dtype::BF16, &[2, size]));
    let mut quantised = plain.clone().set("quantization_config", configs()[dialect].clone());
    for (id, projection) in (0..2).flat_map(|id| ["gate", "up", "down"].map(|it| (id, it))) {
        let module = format!("{BLOCK}experts.{id}.{projection}_proj");
        plain = plain.with(&format!("{module}.weight"), values.clone());
        for (name, tensor) in &tensors {
            if let Some(part) = name.strip_prefix(&format!("{dialect}.")) {
                quantised = quantised.with(&format!("{module}.{part}"), tensor.clone());
            }
        }
    }
    [quantised, plain]
}

fn outputs(block: &StoredBlock) -> Vec<Vec<u32>> {
    block.experts.iter().map(|expert| output(expert, block.gate.cols())).collect()
}

#[test]
fn each_dialect_computes_what_its_librarys_values_do() {
    assert_eq!(configs().len(), 10);
    for dialect in configs().keys() {
        let [quantised, plain] = models(dialect).map(|model| model.block().unwrap());
        assert!(quantised.experts[1].formats().iter().all(|it| it.float_type().is_none()));
        assert!(outputs(&quantised) == outputs(&plain), "{dialect}");
    }
}

#[test]
fn a_projection_may_be_left_unquantised_in_all_experts_but_not_in_one() {
    let [mut model, plain] = models("mxfp4_ct");
    for id in 0..2 {
        let name = format!("{BLOCK}experts.{id}.down_proj.weight");
        model = model.without(&name).with(&name, plain.tensors[&name].clone());
        if id == 0 {
            assert_refused(model.block(), "mlp.experts` must all be stored alike");
        }
    }
    let block = model.block().unwrap();
    assert_eq!(block.experts[0].formats()[1..], [WeightFormat::Mxfp4, WeightFormat::F32]);
    assert!(outputs(&block) == outputs(&plain.block().unwrap()));
}

#[test]
fn fp8_experts_in_one_tensor_compute_the_same() {
    let apart = Draft::of("fp8_block");
    let mut fused = apart.clone().without(".experts.");
    for (name, parts) in [("gate_up_proj", &["gate", "up"][..]), ("down_proj", &["down"])] {
        for (ending, old) in [("", "weight"), ("_scale_inv", "weight_scale_inv")] {
            let names = (0..6).flat_map(|id| {
                parts.iter().map(move |it| format!("{BLOCK}experts.{id}.{it}_proj.{old}"))
            });
            let tensors: Vec<_> = names.map(|name| &apart.tensors[&name]).collect();
            let shape = vec![6, parts.len() * tensors[0].shape[0], tensors[0].shape[1]];
            let bytes = tensors.iter().flat_map(|it| it.bytes.clone()).collect();
            fused = fused.with(
                &format!("{BLOCK}experts.{name}{ending}"),
                Raw { dtype: tensors[0].dtype, shape, bytes },
            );
        }
    }
    assert!(outputs(&fused.block().unwrap()) == outputs(&apart.block().unwrap()));
}

#[test]
fn other_names_give_the_same_block() {
    let model = Draft::of("int4");
    let expected = model.block().unwrap();
    for names in [
        &[("model.", "model.language_model.")][..],
        &[("model.", "language_model.model."), (".mlp.", ".block_sparse_moe.")],
        &[("gate.e_score_correction_bias", "expert_bias"), ("gate.weight", "router.gate.weight")],
        &[("mlp.shared_experts.", "share_expert."), (".mlp.", ".moe.")],
        // DeepSeek-V4's own.
        &[
            ("model.", ""),
            (".mlp.", ".ffn."),
            ("e_score_correction_bias", "bias"),
            ("gate_proj", "w1"),
            ("up_proj", "w3"),
            ("down_proj", "w2"),
        ],
    ] {
        let renamed = names.iter().fold(model.clone(), |it, (from, to)| it.renamed(from, to));
        assert!(renamed.block().unwrap() == expected, "{names:?}");
    }
}

#[test]
fn modelopts_own_file_is_enough_however_it_was_saved() {
    let expected = block(data("experts/nvfp4_modelopt")).unwrap();
    let directory = Draft::of("nvfp4_modelopt").set("quantization_config", Value::Null).save();
    assert_refused(block(&directory), "gate_proj.weight` has type u8");
    let text = fs::read_to_string(data("experts/nvfp4_modelopt/hf_quant_config.json")).unwrap();
    let path = directory.path().join("hf_quant_config.json");
    fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert!(block(&directory).unwrap() == expected);
    assert_refused(Checkpoint::open(&directory).unwrap().block(1), "use `Model`");
    fs::write(&path, text.replace("NVFP4", "W4A8_AWQ")).unwrap();
    assert_refused(block(&directory), "hf_quant_config.json: is quantised with \"W4A8_AWQ\"");
}

#[test]
fn every_tensor_is_a_part_of_the_mapped_file() {
    for entry in fs::read_dir(data("experts")).unwrap().map(|it| it.unwrap().path()) {
        let files = ["model.gguf", "model.safetensors"].map(|name| entry.join(name));
        let Some(file) = files.iter().find(|it| it.exists()) else { continue };
        let block = block(if *file == files[0] { file } else { &entry }).unwrap();
        // With the file's bytes at one offset from their addresses, none of them is a copy.
        let (content, router) = (fs::read(file).unwrap(), block.gate.bytes());
        let offset = content.windows(64).position(|it| it == &router[..64]).unwrap();
        for tensor in block.experts.iter().chain(&block.shared).flat_map(|it| it.tensors()) {
            let start = (tensor.bytes().as_ptr().addr() + offset) - router.as_ptr().addr();
            assert!(content[start..].starts_with(tensor.bytes()), "{file:?}: {tensor:?}");
        }
    }
}

#[test]
fn the_first_releases_reader_gives_no_block_that_its_callers_would_run_wrongly() {
    for case in ["fp8_block", "int4", "mxfp4_gpt_oss", "gpt_oss", "llama4", "nemotron_h"] {
        assert_refused(Checkpoint::open(data(&format!("experts/{case}"))), "`Model`");
    }
    let [_, mut model] = models("tensor");
    Checkpoint::open(model.save().path()).unwrap().block(1).unwrap();
    for id in 0..2 {
        model =
            model.with(&format!("{BLOCK}experts.{id}.up_proj.bias"), Raw::zeros(Dtype::F32, &[64]));
    }
    assert_refused(Checkpoint::open(model.save().path()).unwrap().block(1), "has biases");
    model.block().unwrap();
}

#[test]
fn a_config_says_whether_its_model_is_in_f16() {
    let is_f16 = |key, dtype: &str| {
        let [model, _] = models("tensor");
        Model::open(model.set(key, dtype.into()).save().path()).unwrap().is_f16()
    };
    assert!(is_f16("dtype", "float16") && is_f16("torch_dtype", "float16"));
    assert!(!is_f16("dtype", "bfloat16"));
}

#[test]
fn a_shared_expert_of_no_width_is_none() {
    for model_type in ["qwen2_moe", "qwen3_next"] {
        let model = Draft::of("qwen3_next").set("model_type", model_type.into());
        let mut model = model.set("shared_expert_intermediate_size", 0.into());
        for (name, shape) in [("gate", [0, 96]), ("up", [0, 96]), ("down", [96, 0])] {
            let name = format!("{BLOCK}shared_expert.{name}_proj.weight");
            model = model.with(&name, Raw::zeros(Dtype::BF16, &shape));
        }
        let block = model.block().unwrap();
        assert!(block.shared.is_none() && block.shared_gate.is_none());
    }
}
