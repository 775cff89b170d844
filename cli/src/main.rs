//! The `moeity` command. `docs/command.md` is its manual.

mod backend;
mod devices;
mod failure;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::failure::Result;
use crate::output::Output;

/// The token path of a Mixture-of-Experts layer: routing, counting and all-to-all.
#[derive(Parser)]
#[command(name = "moeity", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// Show the device that a backend runs on
    Device(devices::Args),
}

fn main() -> ExitCode {
    let Cli { command, output } = Cli::parse();
    match execute(command, output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn execute(command: Command, output: Output) -> Result<()> {
    match command {
        Command::Device(args) => devices::execute(&args, output),
    }
}
