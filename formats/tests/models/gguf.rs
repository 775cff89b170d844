use std::fs;

use moeity_core::{Activation, Router, Score};
use moeity_formats::{Model, ModelConfig};
use serde_json::{Value, json};

use crate::gguf_file::*;
use crate::support::*;

/// llama.cpp's least divisor.
const FLOOR: f32 = 1.0 / 16384.0;

/// With the keys of a router that only some architectures read.
fn stating(architecture: &'static str) -> File {
    File::new(architecture)
        .set("expert_gating_func", 2)
        .set("expert_weights_norm", true)
        .set("expert_weights_scale", 2.5)
}

#[test]
fn each_architecture_has_llama_cpps_router() {
    let (softmax, sigmoid) = (Router::softmax(), Router::sigmoid().renormalize_with(0.0, FLOOR));
    for (architectures, router) in [
        ("olmoe qwen2moe", softmax),
        (
            "ernie4_5-moe gemma4 gpt-oss granitemoe llama qwen35moe qwen3moe qwen3next",
            softmax.renormalize(),
        ),
        ("dbrx granite_swa granitehybrid hunyuan-moe mellum minimax-01", softmax.renormalize()),
        ("phimoe qwen3vlmoe qwen4exp", softmax.renormalize()),
        ("bailingmoe", softmax.renormalize().scale(2.5)),
        ("llama4", Router::sigmoid()),
        ("afmoe bailingmoe2 bailingmoe3 dots1 dots3note exaone-moe", sigmoid.scale(2.5)),
        ("glm5-next hy_v4 laguna minimax-m3 mistral4 step35", sigmoid.scale(2.5)),
        ("lfm2moe minimax-m2", sigmoid),
        (
            "deepseek2 deepseek32 deepseek4 glm-dsa glm4moe kimi-k3 kimi-linear nemotron_h_moe",
            sigmoid.scale(2.5),
        ),
    ] {
        for name in architectures.split(' ') {
            let spec = stating(name).config().unwrap().spec;
            assert_eq!((spec.experts, spec.top_k, spec.router), (4, 2, Some(router)), "{name}");
            assert_eq!(spec.weight_on_input, name == "llama4");
        }
    }
    let router = |file: File| file.config().map(|it| (it.model_type, it.spec.router.unwrap()));
    assert_eq!(router(File::new("deepseek2")).unwrap(), ("deepseek_v2", softmax));
    assert_eq!(router(File::new("glm4moe")).unwrap().1, Router::sigmoid());
    let v4 = File::new("deepseek4");
    assert_eq!(
        router(v4.clone().set("expert_gating_func", 4)).unwrap().1.score,
        Score::SqrtSoftplus
    );
    assert_refused(router(v4.clone().set("expert_gating_func", 9)), "expert_gating_func` is 9");
    assert_refused(router(v4), "expert_gating_func` is missing");
}

#[test]
fn dense_layers_and_activations_come_from_the_metadata() {
    let leading = |name| stating(name).set("leading_dense_block_count", 1);
    let names = "afmoe bailingmoe bailingmoe2 bailingmoe3 deepseek2 deepseek32 dots1 dots3note \
                 ernie4_5-moe exaone-moe glm-dsa glm4moe glm5-next hy_v4 kimi-k3 kimi-linear laguna \
                 lfm2moe minimax-m3 mistral4 step35";
    for name in names.split(' ') {
        assert_eq!(leading(name).config().unwrap().dense_layers().unwrap(), [0], "{name}");
        assert!(stating(name).config().unwrap().dense_layers().unwrap().is_empty(), "{name}");
    }
    let llama4 = File::new("llama4").set("interleave_moe_layer_step", 2).config().unwrap();
    assert_eq!(llama4.dense_layers().unwrap(), [0, 2]);
    let nemotron = stating("nemotron_h_moe").set("feed_forward_length", json!([0, 32, 0, 0]));
    let nemotron = nemotron.config().unwrap();
    assert_eq!(nemotron.dense_layers().unwrap(), [0, 2, 3]);
    assert_eq!(nemotron.activation(1).unwrap(), Activation::ReluSquared);
    let glm = leading("glm4moe").set("nextn_predict_layers", 1).config().unwrap();
    assert_eq!((glm.layers().unwrap(), glm.draft_layers().unwrap()), (3, 1));

    let step =
        stating("step35").set("swiglu_clamp_exp", vec![0.0, 0.0, 3.5, 0.0]).config().unwrap();
    let activations = [1, 2].map(|layer| step.activation(layer).unwrap());
    assert_eq!(activations, [Activation::Silu, Activation::CappedSilu { limit: 3.5 }]);
    let k3 = stating("kimi-k3").set("kimi-k3.activation.situ_beta", 4.5).config().unwrap();
    assert_eq!(k3.activation(1).unwrap(), Activation::Situ { gate_cap: 4.5, up_cap: None });

    let v4 = stating("deepseek4").set("swiglu_clamp_exp", vec![7.5; 4]).set("hash_layer_count", 2);
    assert_eq!(v4.config().unwrap().activation(3).unwrap(), Activation::ClampedSilu { limit: 7.5 });
    assert_refused(v4.block(), "layer 1 routes by token ids");
    assert_refused(
        v4.set("swiglu_clamp_exp", vec![1.5, 2.5, 2.5, 2.5]).config(),
        "differs between",
    );
    assert_eq!(
        stating("kimi-k3").set("expert_latent_length", 32).config().unwrap().row_width().unwrap(),
        32
    );
}

#[test]
fn gpt_oss_has_biases_and_its_own_activation() {
    let file = File::new("gpt-oss")
        .tensor("ffn_gate_inp.bias", F32, &[4])
        .tensor("ffn_gate_exps.bias", F32, &[4, 32])
        .tensor("ffn_up_exps.bias", F32, &[4, 32])
        .tensor("ffn_down_exps.bias", F32, &[4, 64]);
    let block = file.block().unwrap();
    assert_eq!(block.activation, Activation::SwigluOai { alpha: 1.702, limit: 7.0 });
    assert_eq!(block.gate_bias.unwrap().bytes(), file.tensors["blk.1.ffn_gate_inp.bias"].2);
    let last = block.experts[3].tensors().last().unwrap();
    assert_eq!(last.bytes(), &file.tensors["blk.1.ffn_down_exps.bias"].2[3 * 64 * 4..]);
    assert_refused(file.without("ffn_up_exps.bias").block(), "no tensor `blk.1.ffn_up_exps.bias`");
}

#[test]
fn fused_experts_compute_the_same_and_a_shared_one_may_be_gated() {
    let apart = File::new("qwen35moe")
        .tensor("ffn_gate_shexp.weight", Q8_0, &[96, 64])
        .tensor("ffn_up_shexp.weight", F32, &[96, 64])
        .tensor("ffn_down_shexp.weight", Q8_0, &[64, 96])
        .tensor("ffn_gate_inp_shexp.weight", F32, &[64]);
    let [gate, up] = ["gate", "up"]
        .map(|it| apart.tensors[&format!("blk.1.ffn_{it}_exps.weight")].2.chunks(32 * 68));
    let bytes = gate.zip(up).flat_map(|(gate, up)| [gate, up].concat()).collect();
    let mut fused = apart.clone().without("ffn_gate_exps.weight").without("ffn_up_exps.weight");
    fused
        .tensors
        .insert("blk.1.ffn_gate_up_exps.weight".to_owned(), (Q8_0, vec![4, 64, 64], bytes));
    let [ours, theirs] = [&fused, &apart].map(|file| file.block().unwrap());
    assert_eq!(output(&ours.experts[2], 64), output(&theirs.experts[2], 64));
    assert_ne!(output(&ours.experts[2], 64), output(&theirs.experts[1], 64));
    assert_eq!(
        (ours.shared.unwrap().intermediate_size(), ours.shared_gate.unwrap().shape()),
        (96, &[1, 64][..])
    );
    assert_refused(apart.without("ffn_gate_inp_shexp.weight").block(), "ffn_gate_inp_shexp");
}

#[test]
fn a_split_file_opens_by_any_part_and_needs_them_all() {
    let (whole, directory) = (File::new("qwen3moe"), tempfile::tempdir().unwrap());
    let path = |number: usize| directory.path().join(format!("a-b-{number:05}-of-00003.gguf"));
    for (index, tensors) in [0..0, 0..3, 3..4].into_iter().enumerate() {
        let mut part = whole.clone();
        part.metadata.retain(|_, _| index == 0);
        part.tensors = part.tensors.into_iter().take(tensors.end).skip(tensors.start).collect();
        let part = part.set("split.no", index).set("split.count", 3).set("split.tensors.count", 4);
        fs::write(path(index + 1), part.bytes()).unwrap();
    }
    for number in 1..=3 {
        assert!(block(path(number)).unwrap() == whole.block().unwrap());
        assert_eq!(ModelConfig::read(path(number)).unwrap().model_type, "qwen3_moe");
        assert!((1..=3).all(|other| Model::gguf_files(&path(number)).contains(&path(other))));
    }
    fs::copy(path(2), path(3)).unwrap();
    assert_refused(block(path(1)), "00003-of-00003.gguf: is not part 3 of 3");
    fs::remove_file(path(3)).unwrap();
    assert_refused(block(path(1)), "00003-of-00003.gguf: no such file");
    ModelConfig::read(path(1)).unwrap();
    // Without the ending too, as Ollama keeps its files.
    fs::rename(path(1), directory.path().join("blob")).unwrap();
    assert_refused(block(directory.path().join("blob")), "is one of 3 parts");
}

#[test]
fn a_tensor_or_a_key_that_cannot_be_used_is_refused_by_name() {
    let file = || File::new("qwen3moe");
    let up = |kind, shape| file().tensor("ffn_up_exps.weight", kind, shape);
    for (file, cause) in [
        (up(6, &[4, 32, 64]), "`blk.1.ffn_up_exps.weight` has type Q5_0; only f32, f16, Q4_0"),
        (up(10, &[4, 32, 256]), "has type Q2_K"),
        (up(77, &[4, 32, 64]), "has type number 77"),
        (up(Q8_0, &[4, 64, 32]), "up_exps.weight` has shape [4, 64, 32], expected [4, 32, 64]"),
        (up(Q8_0, &[4, 32, 48]), "up_exps.weight` has shape [4, 32, 48], not rows of whole Q8_0"),
        (up(Q8_0, &[1 << 40, 32, 64]), "`blk.1.ffn_up_exps.weight` of shape [1099511627776, 32"),
        (up(F32, &[1 << 62, 1 << 62, 64]), "`blk.1.ffn_up_exps.weight` has the absurd shape"),
        (up(F32, &[1; 5]), "`blk.1.ffn_up_exps.weight` has 5 dimensions"),
        (file().without("ffn_gate_exps.weight"), "no tensor `blk.1.ffn_gate_exps.weight`"),
        (file().tensor("ffn_down_exps.scale", F32, &[4]), "`blk.1.ffn_down_exps.scale`"),
        (file().tensor("ffn_gate_inp.weight", Q8_0, &[4, 64]), "gate_inp.weight` has type Q8_0"),
        (file().set("expert_shared_count", 1), "no tensor `blk.1.ffn_down_shexp.weight`"),
        (stating("deepseek2"), "no tensor `blk.1.exp_probs_b.bias`"),
        (file().set("expert_used_count", Value::Null), "has no `qwen3moe.expert_used_count`"),
        (file().set("expert_count", "four"), "`qwen3moe.expert_count` is \"four\""),
        (file().set("block_count", u32::MAX), "has 4294967295 layers"),
        (file().set("general.alignment", 0), "`general.alignment` is 0"),
        (File::new("llama").set("expert_count", 0), "is of a dense model"),
        (File::new("grovemoe"), "unknown architecture \"grovemoe\""),
    ] {
        assert_refused(file.block(), cause);
    }
}

#[test]
fn a_damaged_header_is_refused_by_its_cause() {
    let tokens = vec!["token"; 5000];
    let file =
        File::new("olmoe").set("tokenizer.tokens", tokens).set("tokenizer.types", vec![1; 5000]);
    let (header, bytes) = file.header_and_bytes();
    block_of(&bytes).unwrap();
    let patched = |at: usize, new: &[u8]| [&bytes[..at], new, &bytes[at + new.len()..]].concat();
    let after = |key: &[u8]| bytes.windows(key.len()).position(|it| it == key).unwrap() + key.len();
    let huge = u64::MAX.to_le_bytes();
    for (bytes, cause) in [
        (bytes[..bytes.len() - 1].to_vec(), "and `blk.1.ffn_up_exps.weight` of shape"),
        (bytes[..header - 1].to_vec(), "the entry of `blk.1.ffn_up_exps.weight` ends beyond"),
        (bytes[..10].to_vec(), "is truncated"),
        (Vec::new(), "is empty"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS pointer"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(4, &[1]), "GGUF version 1"),
        (patched(8, &huge), "claims 18446744073709551615 tensors"),
        (patched(24, &huge), "key 0 of 8 ends beyond"),
        (patched(after(b"tokenizer.tokens") + 8, &huge), "the value of `tokenizer.tokens` ends"),
        (patched(after(b"tokenizer.types") + 4, &[9]), "is a list of lists"),
        (patched(header - 8, &huge), "`blk.1.ffn_up_exps.weight` has the absurd"),
        (patched(header - 8, &1_u64.to_le_bytes()), "has the offset 1, not a multiple of 32"),
    ] {
        assert_refused(block_of(&bytes), cause);
    }
}

#[test]
fn short_lists_cannot_add_up_to_a_huge_header() {
    let mut bytes = [&b"GGUF"[..], &3_u32.to_le_bytes(), &[0; 8], &300_u64.to_le_bytes()].concat();
    for key in 0..300 {
        bytes.extend([&4_u64.to_le_bytes()[..], format!("k{key:03}").as_bytes()].concat());
        // A list of 4,096 u8.
        bytes.extend([&[9, 0, 0, 0, 0, 0, 0, 0][..], &4096_u64.to_le_bytes(), &[0; 4096]].concat());
    }
    assert_refused(block_of(&bytes), "`k256` brings the lists past 1048576 items");
}
