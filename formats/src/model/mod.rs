//! A model's MoE blocks as they are shipped, in safetensors or in GGUF.

pub(crate) mod expert;
pub(crate) mod traits;

use std::path::{Path, PathBuf};

use moeity_core::Activation;

use crate::checkpoint::{self, Quantisation, Source};
use crate::gguf::{self, Gguf};
use crate::{Error, ModelConfig, Result, Tensor};
pub use expert::StoredExpert;

/// One layer's MoE block, memory-mapped from the model's files. Its experts may be quantised.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoredBlock {
    /// The router's linear layer, `[logits, hidden]`, for a [`Projection`](moeity_core::Projection).
    pub gate: Tensor,
    /// That layer's bias, for [`Projection::bias`](moeity_core::Projection::bias) (gpt-oss).
    pub gate_bias: Option<Tensor>,
    /// The router's selection bias, for [`RouteInput::bias`](moeity_core::RouteInput::bias).
    pub bias: Option<Tensor>,
    /// The routed experts, all stored alike.
    pub experts: Vec<StoredExpert>,
    /// The routed experts' activation function.
    pub activation: Activation,
    /// The shared experts, as one wide expert.
    pub shared: Option<StoredExpert>,
    /// The shared expert's activation function.
    pub shared_activation: Activation,
    /// `[1, hidden]`: the sigmoid of its product with a token weighs the shared expert (Qwen).
    pub shared_gate: Option<Tensor>,
}

/// A checkpoint in safetensors form or a GGUF file, quantised or not. `docs/files.md` lists the
/// formats and the models.
///
/// Nothing may change its files while it or one of its tensors lives.
#[derive(Debug)]
pub struct Model {
    config: ModelConfig,
    weights: Weights,
}

#[derive(Debug)]
enum Weights {
    Safetensors(Box<dyn Source>),
    Gguf(Gguf),
}

impl Model {
    /// Opens a checkpoint's directory, a GGUF file or any part of a split one. It refuses a model
    /// whose config shows that it cannot be run.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        match path.as_ref() {
            path if gguf::is_gguf(path) => {
                let file = Gguf::open(path)?;
                Self::new(file.config()?, Weights::Gguf(file))
            }
            path if path.is_dir() => Self::in_safetensors(Box::new(path.to_owned())),
            path if path.exists() => {
                let reason = "is not a GGUF file; name the directory that holds the checkpoint";
                Err(Error::input(path, reason))
            }
            path => Err(Error::input(path, "no such directory or file")),
        }
    }

    /// Like [`Self::open`], or an id on the hub as in [`Checkpoint::find`](crate::Checkpoint::find).
    #[cfg(feature = "hub")]
    pub fn find(path_or_id: impl AsRef<Path>) -> Result<Self> {
        let path = path_or_id.as_ref();
        match crate::hub::ModelId::parse(path).filter(|_| !gguf::is_gguf(path)) {
            Some(id) => Self::in_safetensors(Box::new(crate::hub::Repository::open(id)?)),
            None => Self::open(path),
        }
    }

    /// For the command: every file that may belong to the GGUF file at `path`, if it is one.
    #[doc(hidden)]
    pub fn gguf_files(path: &Path) -> Vec<PathBuf> {
        if gguf::is_gguf(path) { gguf::files(path) } else { Vec::new() }
    }

    fn in_safetensors(source: Box<dyn Source>) -> Result<Self> {
        let config = checkpoint::read_config(&*source)?;
        Quantisation::in_config(&config)?;
        Self::new(config, Weights::Safetensors(source))
    }

    fn new(config: ModelConfig, weights: Weights) -> Result<Self> {
        config.check_runnable()?;
        let (hidden, rows) = (config.keys.count(&["hidden_size"])?, config.row_width()?);
        if hidden.is_some_and(|hidden| hidden != rows) {
            let reason = format!("is of a model that projects tokens to {rows} for its experts");
            return Err(config.keys.error(reason + ", and latent projections cannot be run"));
        }
        Ok(Self { config, weights })
    }

    /// The model's config. That of a GGUF file is made from its metadata.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// For the command: whether the config says that the model computes in f16, which its quantised
    /// weights may not show.
    #[doc(hidden)]
    pub fn is_f16(&self) -> bool {
        let says_so = |key| matches!(self.config.keys.text(&[key]), Ok(Some("float16")));
        ["dtype", "torch_dtype"].into_iter().any(says_so)
    }

    /// Maps the block of `layer`, counted from 0. Only the shards that hold it are touched.
    ///
    /// A tensor of the block that would go unused is an error, since the result would be wrong.
    pub fn block(&self, layer: usize) -> Result<StoredBlock> {
        let (config, name) = (&self.config, self.name());
        check_layer(config, name, layer)?;
        if layer < config.hash_layers {
            let reason = format!("layer {layer} routes by token ids, which a block does not get");
            return Err(Error::input(name, reason));
        }
        let (block, unused) = match &self.weights {
            Weights::Safetensors(source) => checkpoint::load_block(config, &**source, layer)?,
            Weights::Gguf(file) => file.block(config, layer)?,
        };
        match unused {
            None => Ok(block),
            Some(tensor) => Err(Error::input(
                name,
                format!("has `{tensor}`, a tensor of the block whose use is unknown"),
            )),
        }
    }

    fn name(&self) -> &Path {
        match &self.weights {
            Weights::Safetensors(source) => source.name(),
            Weights::Gguf(file) => file.path(),
        }
    }
}

/// Refuses what the config alone shows, before anything downloads.
pub(crate) fn check_layer(config: &ModelConfig, model: &Path, layer: usize) -> Result<()> {
    let layers = config.keys.count(&["num_hidden_layers"])?;
    if let Some(layers) = layers.filter(|&count| layer >= count) {
        let reason = format!("has no layer {layer}: it has {layers} layers, counted from 0");
        return Err(Error::input(model, reason));
    }
    if config.is_dense(layer)? { Err(dense(model, layer)) } else { Ok(()) }
}

pub(crate) fn dense(model: &Path, layer: usize) -> Error {
    Error::input(model, format!("layer {layer} is dense: it has no experts"))
}
