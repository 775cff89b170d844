//! Matrix cores: where their lanes hold a tile, and how they add.
//!
//! Another executor of the kernels can use both, and then gives the simulator's bytes.

mod accumulation;
mod layouts;
pub(crate) mod wave;

pub use self::accumulation::Accumulation;
pub use self::layouts::{MatrixCores, ldmatrix_source};
