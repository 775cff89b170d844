//! Writes GGUF files, sound or not.

use std::collections::BTreeMap;
use std::fs;

use moeity_formats::{ModelConfig, Result, StoredBlock};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const F32: u32 = 0;
pub const Q8_0: u32 = 8;

#[derive(Clone)]
pub struct File {
    pub architecture: &'static str,
    pub metadata: BTreeMap<String, Value>,
    /// The type, the shape with the outermost dimension first, and the bytes.
    pub tensors: BTreeMap<String, (u32, Vec<u64>, Vec<u8>)>,
}

impl File {
    /// Four layers, with the block of layer 1: 4 experts of 32 by 64 in Q8_0.
    pub fn new(architecture: &'static str) -> Self {
        let metadata = [("general.architecture".to_owned(), json!(architecture))].into();
        Self { architecture, metadata, tensors: BTreeMap::new() }
            .set("block_count", 4)
            .set("embedding_length", 64)
            .set("expert_count", 4)
            .set("expert_used_count", 2)
            .set("expert_feed_forward_length", 32)
            .tensor("ffn_gate_inp.weight", F32, &[4, 64])
            .tensor("ffn_gate_exps.weight", Q8_0, &[4, 32, 64])
            .tensor("ffn_up_exps.weight", Q8_0, &[4, 32, 64])
            .tensor("ffn_down_exps.weight", Q8_0, &[4, 64, 32])
    }

    /// One of the architecture's keys, unless it has a dot. Null removes it.
    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        let key =
            if key.contains('.') { key.to_owned() } else { format!("{}.{key}", self.architecture) };
        self.metadata.insert(key, value.into());
        self.metadata.retain(|_, value| !value.is_null());
        self
    }

    /// A tensor of layer 1. Its bytes depend on its name, and are small as floats.
    pub fn tensor(mut self, name: &str, kind: u32, shape: &[u64]) -> Self {
        let values = shape.iter().fold(1_u64, |all, &size| all.saturating_mul(size)).min(1 << 16);
        let mut random = fastrand::Rng::with_seed(name.bytes().map(u64::from).sum());
        let bytes =
            (0..if kind == F32 { values * 4 } else { values / 32 * 34 }).map(|_| random.u8(1..40));
        self.tensors.insert(format!("blk.1.{name}"), (kind, shape.to_vec(), bytes.collect()));
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.tensors.remove(&format!("blk.1.{name}")).unwrap();
        self
    }

    /// The header, and the whole file.
    pub fn header_and_bytes(&self) -> (usize, Vec<u8>) {
        let mut out = [&b"GGUF"[..], &3_u32.to_le_bytes()].concat();
        out.extend(
            [self.tensors.len(), self.metadata.len()].map(|it| (it as u64).to_le_bytes()).concat(),
        );
        for (key, value) in &self.metadata {
            let (kind, bytes) = encoded(value);
            out.extend([string(key), kind.to_le_bytes().to_vec(), bytes].concat());
        }
        let mut data = Vec::new();
        for (name, (kind, shape, bytes)) in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            out.extend(string(name));
            out.extend((shape.len() as u32).to_le_bytes());
            out.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
            out.extend(kind.to_le_bytes());
            out.extend((data.len() as u64).to_le_bytes());
            data.extend(bytes);
        }
        let header = out.len();
        out.resize(header.next_multiple_of(32), 0);
        (header, [out, data].concat())
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.header_and_bytes().1
    }

    pub fn config(&self) -> Result<ModelConfig> {
        ModelConfig::read(saved(&self.bytes()).path().join("model.gguf"))
    }

    pub fn block(&self) -> Result<StoredBlock> {
        block_of(&self.bytes())
    }
}

pub fn block_of(bytes: &[u8]) -> Result<StoredBlock> {
    crate::support::block(saved(bytes).path().join("model.gguf"))
}

fn saved(bytes: &[u8]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("model.gguf"), bytes).unwrap();
    directory
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn encoded(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(text) => (8, string(text)),
        Value::Array(items) => {
            let start =
                [&encoded(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()]
                    .concat();
            (9, start.into_iter().chain(items.iter().flat_map(|it| encoded(it).1)).collect())
        }
        _ => match value.as_u64() {
            Some(count) => (4, (count as u32).to_le_bytes().to_vec()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().to_vec()),
        },
    }
}
