//! A model's `config.json`.

mod experts;
mod family;
mod keys;
mod layers;
mod routers;
mod table;

use std::path::Path;

use moeity_core::Spec;

use crate::{Result, json};
use family::Family;
use keys::Keys;

/// What a model's `config.json` says, and its `model_type` implies, about its MoE layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    /// The `model_type`, without a `_text` suffix.
    pub model_type: &'static str,
    /// The routed experts and their router, ready to plan. Shared experts are not fused into it.
    pub spec: Spec,
    /// Whether layers have a selection bias, for [`RouteInput::bias`]. Hash layers have none.
    ///
    /// [`RouteInput::bias`]: moeity_core::RouteInput::bias
    pub has_bias: bool,
    /// Whether layers have [`RouteInput::expert_scales`].
    ///
    /// [`RouteInput::expert_scales`]: moeity_core::RouteInput::expert_scales
    pub has_expert_scales: bool,
    /// How many of the first layers take their ids from a table, with [`RouteInput::hashed`].
    ///
    /// [`RouteInput::hashed`]: moeity_core::RouteInput::hashed
    pub hash_layers: usize,
    family: &'static Family,
    pub(crate) keys: Keys,
}

impl ModelConfig {
    /// Reads a `config.json`, the one in a directory, or the metadata of a GGUF file. An unknown
    /// `model_type` is refused, since much of a router is written nowhere else.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { path.join("config.json") } else { path.to_owned() };
        if crate::gguf::is_gguf(&path) {
            return crate::gguf::read_config(&path);
        }
        let object = json::read(&path)?;
        Self::from_object(path, object)
    }

    pub(crate) fn from_object(path: std::path::PathBuf, object: json::Object) -> Result<Self> {
        routers::interpret(Keys::new(path, object, table::is_known))
    }

    /// Like [`Self::read`], from the file's content.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        let path = Path::new("config.json");
        let object = json::parse(path, json.as_ref())?;
        routers::interpret(Keys::new(path.to_owned(), object, table::is_known))
    }

    /// Elements in the rows that routed experts take. It is the hidden size, unless the model
    /// projects tokens to a narrower space first (Kimi-K3, Nemotron-3).
    pub fn row_width(&self) -> Result<usize> {
        match self.keys.count(&[
            "routed_expert_hidden_size",
            "moe_latent_size",
            "moe_hidden_size",
        ])? {
            Some(width) => Ok(width),
            None => self.keys.required(&["hidden_size", "d_model"], "the hidden size"),
        }
    }
}
