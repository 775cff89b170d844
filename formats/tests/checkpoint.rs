//! The ways a block is stored. Its numbers are tested through the command, against transformers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use moeity_formats::{Block, Checkpoint, OutputFile, Tensor, TensorFile};
use serde_json::{Value, json};
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";

/// A test checkpoint in memory, to change and save.
struct Model {
    config: Value,
    tensors: BTreeMap<String, Tensor>,
}

fn original(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/checkpoints").join(name)
}

impl Model {
    fn new(name: &str) -> Self {
        let config = fs::read(original(name).join("config.json")).unwrap();
        let file = TensorFile::open(original(name).join("model.safetensors")).unwrap();
        let tensors = file.names().into_iter().map(|key| (key.clone(), file.tensor(&key).unwrap()));
        Self { config: serde_json::from_slice(&config).unwrap(), tensors: tensors.collect() }
    }

    fn set(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    fn save(&self) -> TempDir {
        self.save_as(|_| "model.safetensors").0
    }

    fn save_shards(&self, file_of: impl Fn(&str) -> &'static str) -> TempDir {
        let (directory, index) = self.save_as(file_of);
        fs::write(directory.path().join(INDEX), format!("\u{feff}{index:#}\r\n")).unwrap();
        directory
    }

    fn save_as(&self, file_of: impl Fn(&str) -> &'static str) -> (TempDir, Value) {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("config.json"), self.config.to_string()).unwrap();
        let (mut files, mut index) = (BTreeMap::<_, Vec<_>>::new(), json!({"weight_map": {}}));
        for (name, tensor) in &self.tensors {
            files.entry(file_of(name)).or_default().push((name.as_str(), tensor));
            index["weight_map"][name] = file_of(name).into();
        }
        for (file, tensors) in files {
            OutputFile::new(directory.path().join(file)).unwrap().write_tensors(&tensors).unwrap();
        }
        (directory, index)
    }
}

fn block(directory: impl AsRef<Path>) -> Block {
    Checkpoint::open(&directory).unwrap().block(1).unwrap()
}

#[track_caller]
fn assert_refused(directory: impl AsRef<Path>, layer: usize, cause: &str) {
    let error = Checkpoint::open(&directory).and_then(|model| model.block(layer)).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
}

/// The block of layer 1 in two shards, and the rest in a third.
fn shard(name: &str) -> &'static str {
    match (name.contains("layers.1.mlp."), name.contains("down_proj")) {
        (true, true) => "down.safetensors",
        (true, false) => "up.safetensors",
        (false, _) => "rest.safetensors",
    }
}

#[test]
fn shards_give_the_same_block_and_only_its_own_are_needed() {
    let directory = Model::new("deepseek_v3").save_shards(shard);
    fs::remove_file(directory.path().join("rest.safetensors")).unwrap();
    assert_eq!(block(&directory), block(original("deepseek_v3")));
    fs::remove_file(directory.path().join("down.safetensors")).unwrap();
    assert_refused(&directory, 1, "has no down.safetensors, the shard with `model.layers.1.mlp.");
}

#[test]
fn a_bad_index_is_refused() {
    let directory = Model::new("olmoe").save_shards(shard);
    let gate = "model.layers.1.mlp.gate.weight";
    for (index, cause) in [
        (json!({}), "has no `weight_map`"),
        (json!({"weight_map": {gate: "../up.safetensors"}}), "not a file of the checkpoint"),
        (json!({"weight_map": {gate: "/up.safetensors"}}), "not a file of the checkpoint"),
        (json!({"weight_map": {gate: 1}}), "not a file of the checkpoint"),
        (json!({"weight_map": {gate: "down.safetensors"}}), "down.safetensors: has no tensor"),
    ] {
        fs::write(directory.path().join(INDEX), index.to_string()).unwrap();
        assert_refused(&directory, 1, cause);
    }
}

#[test]
fn experts_in_one_tensor_give_the_same_block() {
    let (mut model, expected) = (Model::new("qwen3_moe"), block(original("qwen3_moe")));
    model.tensors.retain(|name, _| !name.contains(".experts."));
    let (count, first) = (expected.experts.len(), &expected.experts[0].gate);
    let (width, hidden) = (first.rows(), first.cols());
    let gate_up = expected.experts.iter().flat_map(|mlp| [mlp.gate.bytes(), mlp.up.bytes()]);
    let down = expected.experts.iter().map(|mlp| mlp.down.bytes());
    for (name, parts, shape) in [
        ("gate_up_proj", gate_up.collect::<Vec<_>>(), [count, 2 * width, hidden]),
        ("down_proj", down.collect(), [count, hidden, width]),
    ] {
        let tensor = Tensor::from_bytes(parts.concat(), first.dtype(), &shape);
        model.tensors.insert(format!("model.layers.1.mlp.experts.{name}"), tensor);
    }
    assert_eq!(block(model.save()), expected);
}

#[test]
fn a_model_saved_without_its_head_gives_the_same_block() {
    let Model { config, tensors } = Model::new("mixtral");
    let tensors = tensors.into_iter().map(|(name, tensor)| (name.replace("model.", ""), tensor));
    let model = Model { config, tensors: tensors.collect() };
    assert_eq!(block(model.save()), block(original("mixtral")));
}

#[test]
fn a_layer_is_dense_or_missing_by_its_config_or_by_its_tensors() {
    let (dense, qwen) = ("layer 0 is dense", || Model::new("qwen2_moe"));
    assert_refused(original("glm4_moe"), 0, dense);
    assert_refused(Model::new("glm4_moe").set("first_k_dense_replace", json!(0)).save(), 0, dense);
    assert_refused(qwen().set("mlp_only_layers", json!([0])).save(), 0, dense);
    assert_refused(qwen().set("decoder_sparse_step", json!(2)).save(), 0, dense);
    block(qwen().set("decoder_sparse_step", json!(2)).save());
    assert_refused(original("olmoe"), usize::MAX, "it has 2 layers");
    assert_refused(qwen().set("num_hidden_layers", json!(20)).save(), 10, "has no layer 10");
}

#[test]
fn a_config_that_does_not_fit_the_weights_or_cannot_be_run_is_refused() {
    for (key, value, cause) in [
        ("hidden_size", json!(128), "gate.weight` has shape [16, 64], expected [16, 128]"),
        ("n_routed_experts", json!(8), "gate.weight` has shape [16, 64], expected [8, 64]"),
        ("moe_intermediate_size", json!(16), "has shape [32, 64], expected [16, 64]"),
        ("moe_intermediate_size", json!(null), "`moe_intermediate_size`"),
        ("n_shared_experts", json!(2), "shared_experts.gate_proj.weight` has shape [32, 64]"),
        ("n_shared_experts", json!(0), "has shared experts, but its config gives none"),
        ("hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
        ("quantization_config", json!({"quant_method": "fp8"}), "is quantised"),
        ("model_type", json!("nemotron_h"), "can be routed, but blocks can be loaded only for"),
    ] {
        assert_refused(Model::new("deepseek_v3").set(key, value).save(), 1, cause);
    }
}

#[test]
fn a_missing_or_mistyped_tensor_is_refused_by_name() {
    let up = "model.layers.1.mlp.experts.3.up_proj.weight";
    for name in [up, "model.layers.1.mlp.gate.e_score_correction_bias"] {
        let mut model = Model::new("deepseek_v3");
        model.tensors.remove(name).unwrap();
        assert_refused(model.save(), 1, &format!("has no tensor `{name}`"));
    }
    for (tensor, cause) in [
        (Tensor::new(vec![0_u8; 32 * 64], &[32, 64]), "up_proj.weight` has type u8"),
        (Tensor::new(vec![0_f32; 32 * 64], &[32, 64]), "mixes the types bf16 and f32"),
    ] {
        let mut model = Model::new("deepseek_v3");
        model.tensors.insert(up.to_owned(), tensor);
        assert_refused(model.save(), 1, cause);
    }
}

#[test]
fn a_path_that_holds_no_checkpoint_is_refused() {
    let directory = Model::new("mixtral").save();
    let path = |name| directory.path().join(name);
    assert_refused(path("absent"), 1, "no such directory");
    assert_refused(path("config.json"), 1, "name the directory");
    fs::rename(path("model.safetensors"), path("pytorch_model.bin")).unwrap();
    assert_refused(&directory, 1, "has no weights in safetensors form");
    fs::remove_file(path("config.json")).unwrap();
    assert_refused(&directory, 1, "has no config.json");
}
