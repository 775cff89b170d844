//! The files around a Mixture-of-Experts layer. `docs/routing.md` lists the models, and
//! `docs/files.md` the checkpoints and the files of load and placement.
//!
//! ```no_run
//! use moeity_formats::{Model, ModelConfig};
//!
//! let spec = ModelConfig::read("DeepSeek-V3/config.json")?.spec;
//! let block = Model::open("Qwen3-30B-A3B-Q4_K_M.gguf")?.block(12)?;
//! # Ok::<(), moeity_formats::Error>(())
//! ```
#![warn(missing_debug_implementations)]

mod checkpoint;
mod config;
mod document;
mod error;
mod gguf;
mod gzip;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod load;
mod model;
mod number;
mod output;
mod paths;
mod placement;
mod recording;
mod table;
mod tensor;
mod tensor_file;
mod torch;

pub use checkpoint::{Block, Checkpoint, Mlp};
pub use config::ModelConfig;
pub use error::{Error, Result};
pub use load::{LoadFiles, LoadFormat, read_load};
pub use model::{Model, StoredBlock, StoredExpert};
pub use output::OutputFile;
pub use placement::{PlacementFormat, read_placement, read_placement_for};
pub use recording::{read_recording, recording_from_bytes, recording_to_bytes};
pub use tensor::Tensor;
// For the command.
#[doc(hidden)]
pub use {
    load::LoadSources,
    paths::FileId,
    placement::{PlacementFile, is_only_placement},
};
// For the command and the tests. Engines have readers of safetensors of their own.
#[doc(hidden)]
pub use tensor_file::TensorFile;
