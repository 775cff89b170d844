//! The `moeity` command. `docs/command.md` is its manual.

mod backend;
mod bench;
mod check;
mod failure;
mod files;
mod load;
mod output;
mod plan;
mod ranks;
mod report;
mod route;
mod run;
mod size;
mod soak;
mod text;
mod transfer;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::failure::Result;
use crate::files::Files;
use crate::output::Output;

/// Run, test and measure the token path of a Mixture-of-Experts (MoE) layer: routing, counting
/// and the all-to-all exchange between ranks.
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
    /// Run one MoE layer, and show the time of each stage, the load of each rank and the accuracy
    Run(run::Args),
    /// Choose each token's experts from router logits, as a model's config says
    Route(route::Args),
    /// Test that a backend gives the same results as the reference implementation
    Check(check::Args),
    /// Time each stage, and compare it with a limit measured on this machine, such as a memory copy
    Bench(bench::Args),
    /// Show how much memory one rank needs to exchange tokens with the others
    Size(size::Args),
    /// Show how many tokens each expert received, from recorded load
    Load(load::Args),
    /// Plan which experts go on which rank, so that a recorded load is balanced
    Plan(plan::Args),
    /// Analyse profiler traces: the time that MoE layers take, and which rank is late and why
    Report(report::Args),
    /// Stress-test the exchange between ranks: run many small steps with random delays, and check
    /// each result
    Soak(soak::Args),
}

fn main() -> ExitCode {
    let Cli { command, output } = Cli::parse();
    match execute(command, output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn files(command: &Command) -> Result<Files> {
    match command {
        Command::Run(args) => args.files(),
        Command::Route(args) => Ok(args.files()),
        Command::Size(args) => Ok(args.files()),
        Command::Load(args) => args.files(),
        Command::Plan(args) => args.files(),
        Command::Report(args) => args.files(),
        Command::Check(_) | Command::Bench(_) | Command::Soak(_) => Ok(Files::default()),
    }
}

fn execute(command: Command, output: Output) -> Result<()> {
    let output = if files(&command)?.check()? { output.beside_a_file() } else { output };
    match command {
        Command::Run(args) => run::execute(&args, output),
        Command::Route(args) => route::execute(&args, output),
        Command::Check(args) => check::execute(&args, output),
        Command::Bench(args) => bench::execute(&args, output),
        Command::Size(args) => size::execute(&args, output),
        Command::Load(args) => load::execute(&args, output),
        Command::Plan(args) => plan::execute(&args, output),
        Command::Report(args) => report::execute(&args, output),
        Command::Soak(args) => soak::execute(&args, output),
    }
}
