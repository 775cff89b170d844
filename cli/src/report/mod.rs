//! `moeity report`.

mod inputs;
mod listing;
mod merge;

use std::path::PathBuf;

use moeity::profile::{Analysis, FileError};
use moeity_formats::OutputFile;

use self::inputs::Inputs;
use self::listing::Listing;
use self::merge::MergedFile;
use crate::failure::{Failure, Result};
use crate::files::Files;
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

impl Args {
    pub fn files(&self) -> Result<Files> {
        let files = Vec::from_iter(self.listings()?.into_iter().flat_map(|listing| listing.files));
        let files = crate::load::inputs(&files, None)?.writes("--output", self.output.as_ref());
        Ok(files.writes("--merge", self.merge.as_ref()))
    }

    fn listings(&self) -> Result<Vec<Listing<'_>>> {
        let list = |path| Listing::of(path, self.output.as_deref(), self.merge.as_deref());
        self.paths.iter().map(PathBuf::as_path).map(list).collect()
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let page = args.output.as_ref().map(OutputFile::new).transpose()?;
    let merged = args.merge.as_deref().map(MergedFile::new).transpose()?;
    let mut analysis = Analysis::new();
    let inputs = Inputs::read(&args.listings()?, args.ranks.map(usize::from), &mut analysis)?;
    args.peak_gbps.inspect(|peak| analysis.set_peak_bandwidth(peak * 1e9));
    args.peak_tflops.inspect(|peak| analysis.set_peak_flops(peak * 1e12));

    let mut report = analysis.report();
    if let Some(file) = merged {
        report.notes.push(file.write(&inputs, args.nccl_names)?);
    }
    if let Some(page) = page {
        page.write(|file| file.write_all(report.html().as_bytes()))?;
    }
    output.print(&report)
}
