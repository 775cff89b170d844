//! The planner, the copies and the statistics, held to plain restatements of their rules.

mod copies;
mod fresh;
mod replan;
mod sglang;
mod statistics;
mod support;
