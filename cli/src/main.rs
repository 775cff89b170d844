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
    /// Run an MoE layer, and show its stages' times, its ranks' loads and its accuracy
    Run(run::Args),
    /// Choose each token's experts from router logits, as a model's config says
    Route(route::Args),
    /// Hold a backend to the reference, and print a report
    Check(check::Args),
    /// Time each stage beside its limit on this machine
    Bench(bench::Args),
    /// Show the memory that one rank of an exchange needs
    Size(size::Args),
    /// Show recorded expert load
    Load(load::Args),
    /// Place experts on ranks, from recorded load
    Plan(plan::Args),
    /// Say what MoE costs in a trace, and which rank is late and why
    Report(report::Args),
    /// Run many small steps between ranks with random delays, and check every one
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
