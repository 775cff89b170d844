//! Other profilers' files, whose kernels do not say what they do or which step they are of.

mod amd;
mod chrome;
mod context;
mod host;
mod intervals;
mod label;
mod ranges;
mod spool;
mod steps;
mod tally;
mod timeline;

pub(super) use self::amd::of_rocprof;
#[cfg(feature = "rpd")]
pub(super) use self::amd::{of_csv, of_database};
pub(super) use self::chrome::Chrome;
