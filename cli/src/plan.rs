//! `moeity plan`.

use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {}

pub fn execute(_: &Args, _: Output) -> Result<()> {
    Err(Failure::usage("this command is not built yet"))
}
