//! The built binary, as a user runs it.

mod hub;
mod mock_hub;
mod route;
mod support;
