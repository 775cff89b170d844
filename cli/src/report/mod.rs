//! `moeity report`.

mod inputs;

use std::path::PathBuf;

use moeity::profile::{Analysis, FileError, TraceFile, align};
use moeity_formats::OutputFile;

use self::inputs::Inputs;
use crate::failure::{Failure, Result};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Traces (Chrome JSON, gzipped or not, or RPD), files of expert load, or directories of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The HTML page to write
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also merge moeity's traces into one file, on one clock: .json, .json.gz or .rpd
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
    /// In the merged file, start the names of communication with `ncclKernel_`
    #[arg(long, requires = "merge")]
    nccl_names: bool,
    /// Ranks that share the experts in order, for other engines' load [default: the traces']
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// The device's memory bandwidth, for the roofline [default: the best seen]
    #[arg(long, value_name = "GB_PER_S", value_parser = rate)]
    peak_gbps: Option<f64>,
    /// The device's arithmetic, for the roofline [default: the best seen]
    #[arg(long, value_name = "TFLOP_PER_S", value_parser = rate)]
    peak_tflops: Option<f64>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (1e-6..=1e9).contains(rate)).ok_or("it must be a positive rate")
}

impl From<FileError> for Failure {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Write { .. } => Self::other(error),
            _ => Self::usage(error),
        }
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let page = args.output.as_ref().map(OutputFile::new).transpose()?;
    let merged = args.merge.as_ref().map(TraceFile::new).transpose()?;
    let mut analysis = Analysis::new();
    let outputs: Vec<_> = args.output.iter().chain(&args.merge).collect();
    let inputs = Inputs::read(&args.paths, &outputs, args.ranks.map(usize::from), &mut analysis)?;
    args.peak_gbps.inspect(|peak| analysis.set_peak_bandwidth(peak * 1e9));
    args.peak_tflops.inspect(|peak| analysis.set_peak_flops(peak * 1e12));

    let mut report = analysis.report();
    if let Some(file) = merged {
        report.notes.push(merge(if args.nccl_names { file.nccl_names() } else { file }, &inputs)?);
    }
    if let Some(page) = page {
        page.write(|file| file.write_all(report.html().as_bytes()))?;
    }
    output.print(&report)
}

/// Returns what is known of the clocks.
fn merge(file: TraceFile, inputs: &Inputs) -> Result<String> {
    let mut traces = Vec::new();
    for path in &inputs.traces {
        traces.extend(TraceFile::read(path)?);
    }
    traces.sort_by_key(|trace| (trace.rank, trace.steps.first().map(|step| step.number)));
    // A rank's windows become one trace.
    traces.dedup_by(|later, earlier| {
        let is_same = later.rank == earlier.rank;
        if is_same {
            earlier.steps.append(&mut later.steps);
            earlier.lost = earlier.lost.saturating_add(later.lost);
            earlier.clock_error_ns = earlier.clock_error_ns.max(later.clock_error_ns);
        }
        is_same
    });
    let first = traces.first().ok_or_else(|| Failure::usage("--merge needs a trace"))?.rank;
    align(&mut traces);
    inputs.recording.iter().fold(file, TraceFile::traffic).write(&traces)?;

    let errors: Option<Vec<_>> = traces.iter().map(|trace| trace.alignment_error_ns).collect();
    Ok(match errors.and_then(|errors| errors.into_iter().max()) {
        Some(ns) => {
            let us = ns.div_ceil(1000);
            format!("In the merged trace, every clock is within {us} µs of rank {first}'s.")
        }
        None => format!(
            "In the merged trace, a rank that shares no dispatch with rank {first} keeps its \
             host's clock."
        ),
    })
}
