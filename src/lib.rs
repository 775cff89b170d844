//! The token path of a Mixture-of-Experts layer.

mod gpu;

/// Opening backends.
pub mod backend {
    pub use crate::gpu::{cuda, cuda_device_count, cuda_in_context, rocm, rocm_device_count};
}
