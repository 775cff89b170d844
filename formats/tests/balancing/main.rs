//! Files of load and placement.

mod fuzz;
mod load;
mod pickle;
mod placement;
mod recording;
mod support;
