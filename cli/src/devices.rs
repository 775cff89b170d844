//! `moeity device`.

use crate::backend::{BackendArgs, Device};
use crate::failure::Result;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    output.print(&Device::of(&args.backend.open()?))
}
