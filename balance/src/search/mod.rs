//! The search for placements whose replicas share evenly.
//!
//! It adds, multiplies and divides in a fixed order, breaks ties by index, and counts steps instead
//! of time, so every machine finds the same plan.

mod budget;
mod descent;
mod fresh;
mod greedy;
mod groups;
mod layer;
mod moves;
mod pack;
mod path;
mod repair;
mod setup;

pub(crate) use budget::{Goal, choose};
pub(crate) use descent::Descent;
pub(crate) use fresh::fresh;
pub(crate) use greedy::{greedy_peak, replica_counts};
pub(crate) use layer::{Layer, Row, imbalance, largest, mean};
pub(crate) use moves::keep_slots;
pub(crate) use pack::{VACANT, fill};
pub(crate) use path::Options;
pub(crate) use repair::{TOLERANCE, keeps_groups, replan};
