//! Load statistics and the placement planner of moeity. `docs/rebalancing.md` is the manual.
//!
//! ```
//! use moeity_balance::{Load, Planner, copies};
//! use moeity_core::Topology;
//!
//! let planner = Planner::new(Topology::new(2, 6)?);
//! let first = planner.plan(&Load::from_counts(1, 4, &[90, 10, 10, 10])?)?;
//! let second = planner.replan(&Load::from_counts(1, 4, &[10, 10, 10, 90])?, &first.placement)?;
//! assert!(second.imbalance < 1.01);
//! for copy in copies(&first.placement, &second.placement)? {
//!     println!("expert {} goes from {:?} to {:?}", copy.expert, copy.from, copy.to);
//! }
//! # Ok::<(), moeity_core::Error>(())
//! ```
#![warn(missing_debug_implementations)]

mod copies;
mod load;
#[cfg(feature = "prometheus")]
mod metrics;
mod planner;
mod search;
mod sglang;
mod statistics;

pub use copies::{Location, WeightCopy, copies};
pub use load::Load;
#[cfg(feature = "prometheus")]
pub use metrics::Metrics;
pub use planner::{DispatchPolicy, Plan, Planner};
/// The version of the crate that [`Metrics`] registers with.
#[cfg(feature = "prometheus")]
pub use prometheus_client;
pub use statistics::Statistics;
