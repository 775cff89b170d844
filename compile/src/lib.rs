//! The way from the kernels' source to a card: all that the CUDA backend, the ROCm backend and the
//! `aot` build script share. Engines depend on the crate `moeity` instead.
//!
//! - [`Offline`] runs nvcc, hipcc or clang, and [`Images`] runs NVRTC or hiprtc. Both take one list
//!   of flags, so the code that CI inspects has the arithmetic of the code that users run.
//! - An image holds one kernel, so a plan compiles only what it launches.
//! - A compiler is asked which targets it knows before it sees one, since hiprtc crashes otherwise.
//! - [`Gpu`] is a complete device over a vendor's [`Driver`], whose methods are single calls.

mod cache;
mod flags;
mod gpu;
mod images;
mod offline;
mod parallel;
mod rtc;
mod search;
mod target;

pub use gpu::{Direction, Driver, Gpu, IpcHandle, text_of};
pub use images::{Embedded, Images};
pub use offline::Offline;
pub use parallel::in_parallel;
pub use search::{SharedLibrary, Wanted};
pub use target::{Target, Vendor};
