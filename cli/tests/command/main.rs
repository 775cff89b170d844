//! The built binary, as a user runs it.

mod compatibility;
mod engines;
mod experts;
mod files;
mod hub;
mod layers;
mod load;
mod mock_hub;
mod plan;
mod ranks;
mod rebalance;
mod report;
mod reports;
mod route;
mod run;
mod support;
