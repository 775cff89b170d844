//! The built binary, as a user runs it.

mod hub;
mod mock_hub;
mod ranks;
mod reports;
mod route;
mod run;
mod support;
