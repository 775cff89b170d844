//! The `moeity` command. `docs/command.md` is its manual.

mod backend;
mod devices;
mod failure;
mod output;
mod route;
mod transfer;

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
    /// Choose each token's experts from router logits, as a model's config says
    Route(route::Args),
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
        Command::Route(args) => route::execute(&args, output),
        Command::Device(args) => devices::execute(&args, output),
    }
}
