//! The files around a Mixture-of-Experts layer. `docs/routing.md` lists the models.
//!
//! ```no_run
//! use moeity_formats::{Checkpoint, ModelConfig};
//!
//! let spec = ModelConfig::read("DeepSeek-V3/config.json")?.spec;
//! let block = Checkpoint::open("Qwen3-30B-A3B")?.block(12)?;
//! # Ok::<(), moeity_formats::Error>(())
//! ```

mod checkpoint;
mod config;
mod error;
#[cfg(feature = "hub")]
mod hub;
mod json;
mod output;
mod tensor;
mod tensor_file;

pub use checkpoint::{Block, Checkpoint, Mlp};
pub use config::ModelConfig;
pub use error::{Error, Result};
pub use output::OutputFile;
pub use tensor::Tensor;
pub use tensor_file::TensorFile;
