//! Opening backends. All give the same bits, but for the bundled matrix products.

use moeity_core::{Backend, Error, Result};
pub use moeity_cpu::{Cpu, InstructionSet};
#[cfg(feature = "sim")]
pub use moeity_sim::{Lanes, Simulator};

pub use crate::gpu::{cuda, cuda_device_count, cuda_in_context, rocm, rocm_device_count};

/// The scalar specification. It is slow, and meant for tests.
pub fn reference() -> Backend {
    moeity_core::reference::backend()
}

/// SIMD on every core. [`Cpu`] has the settings.
pub fn cpu() -> Result<Backend> {
    Cpu::new().backend()
}

/// The first NVIDIA GPU, else the first AMD GPU, else [`cpu`].
///
/// A GPU that is [`Error::Unavailable`] is passed over. Any other error is returned.
pub fn auto() -> Result<Backend> {
    let mut gpus = [cuda, rocm].into_iter().map(|open| open(0));
    gpus.find(|gpu| !matches!(gpu, Err(Error::Unavailable { .. }))).unwrap_or_else(cpu)
}
