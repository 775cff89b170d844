//! What NVIDIA's and AMD's backends share. Engines depend on the crate `moeity` instead.
//!
//! - [`Gpu`] is a complete device over a vendor's [`Driver`], whose methods are single calls.
//! - [`Images`] compiles the kernels at run time, and [`Offline`] ahead of time.
//! - [`Wanted`] finds a vendor's libraries.
//! - [`nccl`] is NCCL and RCCL.

mod compile;
mod device;
pub mod nccl;
mod search;

pub use compile::{Embedded, Images, Offline, in_parallel};
pub use device::{Direction, Driver, Gpu, IpcHandle, claim_drivers, text_of};
pub use moeity_kernels::{Target, Vendor};
pub use search::{SharedLibrary, Wanted};
