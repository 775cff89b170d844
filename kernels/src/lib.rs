//! The one GPU source of moeity, and every operation implemented once over a [`Device`].
//!
//! Internal to the workspace: it may change in any release.
//!
//! - The entry points are a finite list, [`Kernel::ALL`], so that all that a user can launch is
//!   compiled and executed in CI. Each is a variant of a [`Family`], and says which targets have it.
//!   Element types are not variants, but branches on which a whole wave agrees.
//! - Each takes one struct, declared in Rust. Its C++ twin is generated, with every offset asserted.
//! - [`source`] is self-contained, so NVRTC, hiprtc, the offline compilers and the simulator all
//!   see the same text.

mod arguments;
mod catalog;
mod constants;
mod device;
mod plans;
mod source;
mod target;
mod twin;

pub use catalog::{Family, Kernel, Role};
pub use device::{Device, Launch};
pub use plans::backend;
pub use source::{generated_header, matrix_source, source};
pub use target::{Target, Vendor};
