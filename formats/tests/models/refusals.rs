//! Safetensors checkpoints that cannot be run, or not rightly.

use std::fs;

use moeity_formats::Model;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::dialects::{BLOCK, models};
use crate::support::*;

const CASES: [&str; 10] = [
    "fp8_block",
    "fp8_channel",
    "gpt_oss",
    "int4",
    "llama4",
    "mxfp4_gpt_oss",
    "nemotron_h",
    "nvfp4_ct",
    "nvfp4_modelopt",
    "qwen3_next",
];

#[test]
fn any_tensor_that_is_missing_misshapen_or_mistyped_is_refused_by_name() {
    let [asymmetric, _] = models("int4_asymmetric");
    for model in CASES.map(Draft::of).into_iter().chain([asymmetric]) {
        let is_like_another = |name: &str| {
            name.split_once(".experts.").is_some_and(|(_, rest)| {
                rest.starts_with(char::is_numeric) && !rest.starts_with("1.up_proj")
            })
        };
        let is_unused = |name: &str| name.contains(".input_") || name.ends_with("weight_shape");
        for (name, tensor) in
            model.tensors.iter().filter(|it| !is_like_another(it.0) && !is_unused(it.0))
        {
            let mut lacking = model.clone();
            lacking.tensors.remove(name);
            // Without the tensor, the dialect and so its exact name may be unknown.
            let stem = name.trim_end_matches("_packed").trim_end_matches("_blocks");
            let is_router = stem.ends_with(".gate.weight") || stem.ends_with("router.weight");
            assert_refused(lacking.block(), if is_router { "has no router" } else { stem });

            let mut shape = tensor.shape.clone();
            match shape.last_mut() {
                Some(cols) => *cols += 1,
                None => shape.push(2),
            }
            for wrong in [Raw::zeros(tensor.dtype, &shape), Raw::zeros(Dtype::I16, &tensor.shape)] {
                assert_refused(model.clone().with(name, wrong).block(), &format!("`{name}` has "));
            }
        }
    }
}

#[test]
fn a_quantisation_that_cannot_be_run_is_refused_by_name_from_the_config_alone() {
    let ct = |weights: Value| json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}});
    let with = |key: &str, value: Value| {
        let mut config = ct(json!({"num_bits": 4, "group_size": 32}));
        config[key] = value;
        config
    };
    for (config, cause) in [
        (json!({"quant_method": "gptq", "bits": 4}), "\"gptq\""),
        (json!({"quant_method": "awq"}), "\"awq\""),
        (json!({"quant_method": "bitsandbytes"}), "\"bitsandbytes\""),
        (json!({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}), "\"INT4_AWQ\""),
        (json!({"bits": 4}), "no `quant_method`"),
        (json!({"quant_method": "fp8", "weight_block_size": [0, 128]}), "`weight_block_size`"),
        (ct(json!({"num_bits": 3, "type": "int", "group_size": 32})), "3-bit int"),
        (ct(json!({"num_bits": 8, "type": "int", "strategy": "channel"})), "8-bit int"),
        (
            ct(json!({"num_bits": 4, "group_size": 32, "actorder": "group"})),
            "activation reordering",
        ),
        (with("transform_config", json!({"config_groups": {}})), "`transform_config`"),
        (with("sparsity_config", json!({"format": "sparse-24-bitmask"})), "sparse-24-bitmask"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let config = Draft::of("int4").set("quantization_config", config).config;
        fs::write(directory.path().join("config.json"), config.to_string()).unwrap();
        assert_refused(Model::open(&directory), cause);
    }
    assert_refused(Draft::of("int4").set("quantization", json!({"bits": 4})).block(), "MLX");
}

#[test]
fn what_only_the_tensors_show_is_refused_too() {
    let up = |part: &str| format!("{BLOCK}experts.0.up_proj.{part}");
    let int4 = |part, dtype, shape| Draft::of("int4").with(&up(part), Raw::zeros(dtype, shape));
    let fp8 = |part, dtype, shape| Draft::of("fp8_block").with(&up(part), Raw::zeros(dtype, shape));
    let zero = Raw::zeros(Dtype::F32, &[]);
    for (model, cause) in [
        (int4("weight_g_idx", Dtype::I32, &[192]), "up_proj.weight_g_idx`"),
        (int4("weight_packed", Dtype::I32, &[96, 12]), "2-bit integers"),
        (Draft::of("int4").renamed("weight_packed", "qweight"), "GPTQ or AWQ"),
        (fp8("weight", Dtype::I8, &[256, 384]), "8-bit integers"),
        (fp8("weight", Dtype::F8_E5M2, &[256, 384]), "has type F8_E5M2"),
        (fp8("weight_scale_inv", Dtype::F32, &[1]), "has shape [1], expected [2, 3]"),
        (fp8("weight_scale_inv", Dtype::F32, &[3, 2]), "has shape [3, 2], expected [2, 3]"),
        (Draft::of("nvfp4_modelopt").with(&up("weight_scale_2"), zero), "weight_scale_2` is 0"),
        (Draft::of("nemotron_h").without("shared_experts"), "lacks the shared expert"),
        (Draft::of("llama4").without("shared_expert"), "lacks the shared expert"),
        (Draft::of("nemotron_h").set("moe_latent_size", json!(32)), "latent"),
    ] {
        assert_refused(model.block(), cause);
    }
}

#[test]
fn a_truncated_file_is_refused_with_the_tensor_that_it_cuts() {
    let directory = Draft::of("fp8_channel").save();
    let path = directory.path().join("model.safetensors");
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    assert_refused(block(&directory), "experts.7.up_proj.weight` is the first tensor that is cut");
}
