//! moeity on candle tensors, on the CPU and on candle's CUDA stream. `docs/models.md` is the manual.
//!
//! Tensors go in and come out with no copy. It is for inference: nothing has a gradient.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use moeity::{Router, Spec};
//!
//! let spec = Spec::new(4, 2).router(Router::softmax().renormalize());
//! let moe = moeity_candle::Moe::new(&spec, &Device::Cpu)?;
//! let (ids, weights) = moe.route(&Tensor::new(&[[0_f32, 2., 2., -1.]], &Device::Cpu)?, None)?;
//! assert_eq!(ids.to_vec2::<u32>()?, [[1, 2]]);
//! assert_eq!(weights.to_vec2::<f32>()?, [[0.5, 0.5]]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod block;
mod context;
mod gguf;
mod names;
mod stages;
mod storage;
mod views;
mod weights;

pub use block::{MoeBlock, Workspace};
/// The version of `moeity` that this crate takes specs and layouts of.
pub use moeity;
pub use stages::{Moe, Sorted};

/// Our errors as candle's.
trait OrCandle<T> {
    fn or_candle(self) -> candle_core::Result<T>;
}

impl<T> OrCandle<T> for moeity::Result<T> {
    fn or_candle(self) -> candle_core::Result<T> {
        self.map_err(candle_core::Error::wrap)
    }
}

fn invalid(argument: &'static str, reason: impl Into<String>) -> candle_core::Error {
    candle_core::Error::wrap(moeity::Error::invalid(argument, reason))
}
