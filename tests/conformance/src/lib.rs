//! One seeded suite that holds every backend to the scalar reference, bit for bit.
//!
//! A test binary instantiates it in a line, and gets one `#[test]` for each case:
//!
//! ```
//! use moeity_conformance::Target;
//! moeity_conformance::tests!([Target::new(|_rank| Ok(moeity_core::reference::backend()))]);
//! # fn main() {}
//! ```
//!
//! A program goes through [`cases`] itself:
//!
//! ```
//! use moeity_conformance::{Options, Target, cases};
//!
//! let target = Target::new(|_rank| Ok(moeity_core::reference::backend()))
//!     .options(Options::default().cases(4).seed(7));
//! for case in cases().filter(|case| case.name() == "sort::random") {
//!     case.run(&target)?;
//! }
//! # Ok::<(), moeity_conformance::Failure>(())
//! ```

mod calls;
mod case;
mod cases;
mod context;
mod device;
mod experts;
mod job;
mod patience;
mod ranks;
mod storage;
mod strategies;
mod tally;
mod target;
mod tensor;
mod values;

#[doc(hidden)]
pub use case::run_test;
pub use case::{Case, Failure, Verdict};
#[doc(hidden)]
pub use cases::formats::sample_outputs;
pub use cases::{cases, large_cases};
pub use patience::patiently;
pub use ranks::channels::group as channel_group;
pub use target::{Options, Target};
