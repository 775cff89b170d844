//! From the kernels' source to an image for a card.
//!
//! - [`Offline`] runs nvcc, hipcc or clang, and [`Images`] runs NVRTC or hiprtc. Both take one list
//!   of flags, so the code that CI inspects has the arithmetic of the code that users run.
//! - An image holds one kernel, so a plan compiles only what it launches.
//! - A compiler is asked which targets it knows before it sees one, since hiprtc crashes otherwise.

mod cache;
mod flags;
mod images;
mod offline;
mod parallel;
pub(crate) mod rtc;

pub use images::{Embedded, Images};
pub use offline::Offline;
pub use parallel::in_parallel;
