//! `moeity check`.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::time::Instant;

use moeity::collective::{NcclId, nccl};
use moeity_conformance::{Options, Target, Verdict, cases, large_cases};
use serde::Serialize;

use crate::backend::{BackendArgs, Device};
use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    backend: BackendArgs,
    /// Run only the test cases whose names contain this text
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// The number of inputs that each randomised test case tries
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    cases: u32,
    /// The seed from which all test inputs are generated
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Also run the cases that need 6 GB of the backend's memory
    #[arg(long)]
    large: bool,
    /// List the names of the test cases without running them
    #[arg(long)]
    list: bool,
}

#[derive(Serialize)]
struct Names {
    cases: Vec<&'static str>,
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cases.join("\n"))
    }
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    platform: String,
    device: Device,
    /// Ranks share these in turn.
    devices: usize,
    /// Whether NCCL or RCCL carried the collectives of ranks that each had a device.
    nccl: bool,
    seed: u64,
    random_inputs: u32,
    passed: usize,
    failed: usize,
    cases: Vec<Case>,
}

#[derive(Serialize)]
struct Case {
    name: &'static str,
    mode: &'static str,
    result: &'static str,
    seconds: f64,
    detail: Option<String>,
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let all = cases().chain(large_cases().filter(|_| args.large));
    let chosen: Vec<_> = all.filter(|case| case.name().contains(&args.only)).collect();
    if chosen.is_empty() {
        return Err(Failure::usage(format!("no case has `{}` in its name", args.only)));
    }
    if args.list {
        return output.print(&Names { cases: chosen.iter().map(|case| case.name()).collect() });
    }
    // It also keeps a GPU's context alive between the cases.
    let first = args.backend.open()?;
    let (settings, modes) = (
        args.backend.like(&first),
        if first.info().is_host { &["direct"][..] } else { &["direct", "graphs"] },
    );
    let has_nccl = NcclId::new(&first).is_ok();
    let mut results = Vec::new();
    for (&mode, case) in modes.iter().flat_map(|mode| chosen.iter().map(move |case| (mode, case))) {
        progress(&format!(
            "{} of {}: {}",
            results.len() + 1,
            modes.len() * chosen.len(),
            case.name()
        ));
        let options = Options::default().cases(args.cases).seed(args.seed).graphs(mode == "graphs");
        let (target, start) = (
            Target::new(move |rank| settings.open_device(rank, 1)).options(options),
            Instant::now(),
        );
        let target = if has_nccl { target.communicators(NcclId::new, nccl) } else { target };
        let (result, detail) = match case.run(&target) {
            Ok(Verdict::Passed) => ("passed", None),
            Ok(Verdict::Skipped(reason)) => ("skipped", Some(reason)),
            Err(failure) => ("failed", Some(failure.to_string())),
        };
        results.push(Case {
            name: case.name(),
            mode,
            result,
            seconds: start.elapsed().as_secs_f64(),
            detail,
        });
    }
    progress("");
    let count = |result| results.iter().filter(|case| case.result == result).count();
    let (passed, failed) = (count("passed"), count("failed"));
    output.print(&Report {
        version: env!("CARGO_PKG_VERSION"),
        platform: format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
        device: Device::of(&first),
        devices: settings.gpus()?.unwrap_or(1),
        nccl: has_nccl,
        seed: args.seed,
        random_inputs: args.cases,
        passed,
        failed,
        cases: results,
    })?;
    if failed > 0 { Err(Failure::other(format!("{failed} of the cases failed"))) } else { Ok(()) }
}

/// Overwrites one line of a terminal.
fn progress(text: &str) {
    if std::io::stderr().is_terminal() {
        let _ = write!(std::io::stderr(), "\r\x1b[K{text}");
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            version, platform, device, devices, seed, random_inputs, passed, failed, ..
        } = self;
        let nccl = if self.nccl { "used" } else { "not used" };
        writeln!(f, "moeity {version} on {platform}\ndevice: {device:#}")?;
        writeln!(
            f,
            "devices: {devices}; NCCL or RCCL: {nccl}; seed: {seed}; inputs of a random case: {random_inputs}\n"
        )?;
        for Case { name, mode, result, seconds, detail } in &self.cases {
            writeln!(f, "{result:<8} {mode:<7} {name:<38} {seconds:>6.1} s")?;
            detail
                .iter()
                .try_for_each(|detail| writeln!(f, "    {}", detail.replace('\n', "\n    ")))?;
        }
        writeln!(f, "\n{passed} passed, {failed} failed")
    }
}
