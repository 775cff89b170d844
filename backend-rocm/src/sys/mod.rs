//! HIP's types and constants, and `Hip`, the table of its functions. To add a function, name it in
//! linked.rs and run generate-bindings.sh.

// The table's sources are children of this module, since one of its fields is private.
#![allow(dead_code, nonstandard_style)]
#![allow(clippy::too_many_arguments, clippy::undocumented_unsafe_blocks)]

include!("bindings.rs");

/// A word of bit fields that nothing here reads. bindgen would add 600 lines of accessors.
type hipDeviceArch_t = u32;

#[cfg_attr(feature = "linked", path = "linked.rs")]
#[cfg_attr(not(feature = "linked"), path = "loaded.rs")]
mod source;

pub use source::table;
