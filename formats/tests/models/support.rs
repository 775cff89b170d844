use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use moeity_core::{GatedMlp, MlpSpec, View, ViewMut, reference};
use moeity_formats::{Model, Result, StoredBlock, StoredExpert, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data").join(path)
}

/// A tensor of any type.
#[derive(Clone)]
pub struct Raw {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Raw {
    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Self {
        let bytes = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        Self { dtype, shape: shape.to_vec(), bytes }
    }
}

pub fn read(path: impl AsRef<Path>) -> BTreeMap<String, Raw> {
    let file = fs::read(path).unwrap();
    let raw = |it: TensorView<'_>| Raw {
        dtype: it.dtype(),
        shape: it.shape().to_vec(),
        bytes: it.data().to_vec(),
    };
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, raw(view))).collect()
}

/// A checkpoint in memory, to change and save.
#[derive(Clone)]
pub struct Draft {
    pub config: Value,
    pub tensors: BTreeMap<String, Raw>,
}

impl Draft {
    pub fn of(case: &str) -> Self {
        let config = fs::read(data(&format!("experts/{case}/config.json"))).unwrap();
        let tensors = read(data(&format!("experts/{case}/model.safetensors")));
        Self { config: serde_json::from_slice(&config).unwrap(), tensors }
    }

    pub fn set(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    pub fn with(mut self, name: &str, tensor: Raw) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }

    pub fn without(mut self, part: &str) -> Self {
        self.tensors.retain(|name, _| !name.contains(part));
        self
    }

    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        assert!(self.tensors.keys().any(|name| name.contains(from)), "{from}");
        self.tensors =
            self.tensors.into_iter().map(|(name, it)| (name.replace(from, to), it)).collect();
        self
    }

    pub fn save(&self) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        let views = self.tensors.iter().map(|(name, it)| {
            (name, TensorView::new(it.dtype, it.shape.clone(), &it.bytes).unwrap())
        });
        let weights = safetensors::serialize(views, None).unwrap();
        fs::write(directory.path().join("model.safetensors"), weights).unwrap();
        fs::write(directory.path().join("config.json"), self.config.to_string()).unwrap();
        directory
    }

    pub fn block(&self) -> Result<StoredBlock> {
        block(self.save())
    }
}

pub fn block(path: impl AsRef<Path>) -> Result<StoredBlock> {
    Model::open(&path)?.block(1)
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("accepted, in spite of: {cause}") };
    assert!(error.to_string().contains(cause), "{cause} is not in: {error}");
}

/// The bits of the reference's output for one seeded token.
pub fn output(expert: &StoredExpert, hidden: usize) -> Vec<u32> {
    let (stream, mut random) =
        (reference::backend().stream().unwrap(), fastrand::Rng::with_seed(1));
    let input: Vec<f32> = (0..hidden).map(|_| random.f32() - 0.5).collect();
    let (weights, mut output) = (expert.weights(Tensor::view).unwrap(), vec![0_f32; hidden]);
    let mut mlp = GatedMlp::with_spec(&stream, &[weights], MlpSpec::new(), 1).unwrap();
    mlp.run_dense(&stream, View::vector(&input), ViewMut::vector(&mut output)).unwrap();
    output.into_iter().map(f32::to_bits).collect()
}
