//! One MoE block of a Hugging Face checkpoint.

mod block;
mod matrix;
mod names;
mod quantisation;
mod shards;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use moeity_core::Activation;

use crate::model::check_layer;
use crate::{Error, ModelConfig, Result, StoredBlock, StoredExpert, Tensor};
pub(crate) use block::load as load_block;
pub(crate) use quantisation::Quantisation;
use shards::Shards;

pub(crate) const CONFIG: &str = "config.json";

/// The model types that [`Checkpoint`] opens. Its callers rely on it to refuse the others.
const LOADABLE: [&str; 7] =
    ["deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"];

/// The weights of one layer's MoE block, as stored: f32, f16 or bf16.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Block {
    /// The gate's linear layer, `[experts, hidden]`.
    pub gate: Tensor,
    /// The selection bias, `[experts]`.
    pub bias: Option<Tensor>,
    /// The routed experts, all of one shape and type.
    pub experts: Vec<Mlp>,
    /// The shared experts, as one wide expert.
    pub shared: Option<Mlp>,
    /// `[1, hidden]`: the sigmoid of its product with a token weighs the shared expert (Qwen).
    pub shared_gate: Option<Tensor>,
}

/// One expert: `down · (silu(gate · x) ∘ (up · x))`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mlp {
    /// `[intermediate, hidden]`.
    pub gate: Tensor,
    /// `[intermediate, hidden]`.
    pub up: Tensor,
    /// `[hidden, intermediate]`.
    pub down: Tensor,
}

impl Mlp {
    /// An expert of these three matrices.
    pub fn new(gate: Tensor, up: Tensor, down: Tensor) -> Self {
        Self { gate, up, down }
    }
}

/// Where a checkpoint's files come from.
pub(crate) trait Source: Debug + Send + Sync {
    /// The directory or the id, as the user wrote it.
    fn name(&self) -> &Path;

    /// A file's path if it is on this machine already.
    fn at_hand(&self, file: &str) -> Option<PathBuf>;

    /// A file's path, or `None` if there is no such file.
    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        Ok(self.at_hand(file))
    }

    /// The error for a file that is needed and that [`Self::fetch`] did not find.
    fn missing(&self, what: &str) -> Error {
        Error::input(self.name(), format!("has no {what}"))
    }
}

impl Source for PathBuf {
    fn name(&self) -> &Path {
        self
    }

    fn at_hand(&self, file: &str) -> Option<PathBuf> {
        Some(self.join(file)).filter(|path| path.exists())
    }
}

/// A checkpoint in safetensors form: one file, or shards with an index.
///
/// Its experts are three float matrices around SiLU. [`Model`](crate::Model) opens all others too.
#[derive(Debug)]
pub struct Checkpoint {
    config: ModelConfig,
    source: Box<dyn Source>,
}

impl Checkpoint {
    /// Reads the config of the checkpoint in `directory`, and refuses what cannot be run.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        match directory.as_ref() {
            path if path.is_dir() => Self::new(Box::new(path.to_owned())),
            path if path.exists() => {
                Err(Error::input(path, "is a file; name the directory that holds the checkpoint"))
            }
            path => Err(Error::input(path, "no such directory")),
        }
    }

    /// Like [`Self::open`] for a directory or, if it cannot be one, an id on the Hugging Face hub.
    /// An id may end in `@` and a branch, a tag or a commit.
    ///
    /// Files download when they are needed, into the hub's cache, with progress on standard error.
    #[cfg(feature = "hub")]
    pub fn find(directory_or_id: impl AsRef<Path>) -> Result<Self> {
        match crate::hub::ModelId::parse(directory_or_id.as_ref()) {
            Some(id) => Self::new(Box::new(crate::hub::Repository::open(id)?)),
            None => Self::open(directory_or_id),
        }
    }

    /// For the command: where the config, the index and the weights are, if they are on this
    /// machine. It downloads nothing, and leaves errors to [`Self::find`].
    #[cfg(feature = "hub")]
    #[doc(hidden)]
    pub fn local_files(directory_or_id: &Path) -> Vec<PathBuf> {
        let directory = match crate::hub::ModelId::parse(directory_or_id) {
            Some(id) => crate::hub::cached_snapshot(&id),
            None => Some(directory_or_id.to_owned()),
        };
        directory.iter().flat_map(|it| shards::paths_in(it).chain([it.join(CONFIG)])).collect()
    }

    fn new(source: Box<dyn Source>) -> Result<Self> {
        let config = read_config(&*source)?;
        let (keys, model_type) = (&config.keys, config.model_type);
        // MLX writes the second.
        if let Some(key) = ["quantization_config", "quantization"].iter().find(|key| keys.has(key))
        {
            let reason = "`Checkpoint` takes only f32, f16 and bf16 weights, so use `Model`";
            return Err(keys.error(format!("the checkpoint is quantised (`{key}`); {reason}")));
        }
        if !LOADABLE.contains(&model_type) {
            return Err(keys.error(format!(
                "`model_type` \"{model_type}\" can be routed, but blocks can be loaded only for {}; \
                 use `Model` for the others",
                LOADABLE.join(", ")
            )));
        }
        match keys.text(&["hidden_act"])? {
            None | Some("silu" | "swish") => Ok(Self { config, source }),
            Some(other) => {
                let expected = "\"silu\": use `Model` for another activation";
                Err(keys.unsupported("hidden_act", other, expected))
            }
        }
    }

    /// The model's config.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The path of one of the checkpoint's files, such as `tokenizer.json`.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        if !shards::is_inside(name) {
            return Err(Error::input(name, "is not a file of the checkpoint"));
        }
        self.source.fetch(name)?.ok_or_else(|| self.source.missing(name))
    }

    /// The paths of all its safetensors files, for an engine that loads the whole model.
    pub fn weight_files(&self) -> Result<Vec<PathBuf>> {
        Shards::open(&*self.source)?.files().into_iter().map(|name| self.file(name)).collect()
    }

    /// Maps the block of `layer`, counted from 0. Only the shards that hold it are touched.
    pub fn block(&self, layer: usize) -> Result<Block> {
        check_layer(&self.config, self.source.name(), layer)?;
        let (block, _) = load_block(&self.config, &*self.source, layer)?;
        plain(block).ok_or_else(|| {
            let reason = "is quantised, transposed or has biases, which a `Block` cannot hold";
            Error::input(self.source.name(), format!("layer {layer} {reason}; use `Model`"))
        })
    }
}

pub(crate) fn read_config(source: &dyn Source) -> Result<ModelConfig> {
    ModelConfig::read(source.fetch(CONFIG)?.ok_or_else(|| source.missing(CONFIG))?)
}

/// The block, if nothing of it is lost that way.
fn plain(block: StoredBlock) -> Option<Block> {
    let is_silu = [block.activation, block.shared_activation] == [Activation::Silu; 2];
    let shared = match &block.shared {
        Some(shared) => Some(shared.plain()?),
        None => None,
    };
    (is_silu && block.gate_bias.is_none()).then_some(Block {
        experts: block.experts.iter().map(StoredExpert::plain).collect::<Option<_>>()?,
        gate: block.gate,
        bias: block.bias,
        shared,
        shared_gate: block.shared_gate,
    })
}
