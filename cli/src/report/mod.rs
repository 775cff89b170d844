//! `moeity report`.

mod inputs;
mod listing;
mod merge;
mod placed;

use std::path::{Path, PathBuf};

use moeity::profile::{Analysis, FileError, Report};
use moeity_formats::{FileId, OutputFile};

use self::inputs::Inputs;
use self::listing::Listing;
use self::merge::MergedFile;
use crate::failure::{Failure, Result};
use crate::files::Files;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    /// Traces (from PyTorch, RPD or rocprofv3), files of expert load, or directories of them; files
    /// may be gzipped
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// The HTML page to write
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Another run to show beside this one, such as before a rebalance; repeat it for more files
    #[arg(long, value_name = "PATH")]
    baseline: Vec<PathBuf>,
    /// A file of extra rules that assign kernels to parts of the time breakdown, one on each line:
    /// PART PATTERN... [inside PATTERN...]
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// Also merge moeity's traces into this file, with their clocks aligned: .json, .json.gz or
    /// .rpd
    #[arg(long, value_name = "FILE")]
    merge: Option<PathBuf>,
    /// In the merged file, prefix the names of communication events with `ncclKernel_`, so that
    /// other trace tools recognise them
    #[arg(long, requires = "merge")]
    nccl_names: bool,
    /// The number of ranks that the experts are spread over, for load that another engine recorded
    /// [default: as in the traces]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// The placement under which another engine's load was recorded [default: experts in order]
    #[arg(long, value_name = "FILE")]
    placement: Option<PathBuf>,
    /// Like --placement, for the baseline's load
    #[arg(long, value_name = "FILE", requires = "baseline")]
    baseline_placement: Option<PathBuf>,
    /// The device's peak memory bandwidth, for the roofline chart [default: the highest in the
    /// traces]
    #[arg(long, value_name = "GB_PER_S", value_parser = rate)]
    peak_gbps: Option<f64>,
    /// The device's peak arithmetic rate, for the roofline chart [default: the highest in the
    /// traces]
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
        let listings = [self.listings(&self.paths)?, self.listings(&self.baseline)?];
        let files = Vec::from_iter(listings.into_iter().flatten().flat_map(|it| it.files));
        let files = crate::load::inputs(&files, None)?.reads(self.settings());
        Ok(files.writes("--output", self.output.as_ref()).writes("--merge", self.merge.as_ref()))
    }

    /// The files that flags name, which may lie among the traces.
    fn settings(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.rules, &self.placement, &self.baseline_placement].into_iter().flatten()
    }

    fn listings<'a>(&self, paths: &'a [PathBuf]) -> Result<Vec<Listing<'a>>> {
        let is_setting = |file: &Path| self.settings().any(|it| FileId::of(it) == FileId::of(file));
        let list = |path: &'a PathBuf| {
            let mut listing = Listing::of(path, self.output.as_deref(), self.merge.as_deref())?;
            listing.files.retain(|file| file == path || !is_setting(file));
            Ok(listing)
        };
        paths.iter().map(list).collect()
    }

    fn analyse(&self, paths: &[PathBuf], placement: Option<&Path>) -> Result<(Report, Inputs)> {
        let (mut analysis, mut notes) = (Analysis::new(), Vec::new());
        self.rules.iter().try_for_each(|rules| analysis.add_rules(rules))?;
        let inputs = Inputs::read(&self.listings(paths)?, &mut analysis)?;
        if let Some(load) = &inputs.load {
            let ranks = self.ranks.map_or(analysis.expert_ranks().max(1), usize::from);
            let (recording, is_assumed) = placed::recording(load, placement, ranks)?;
            analysis.add_recording(&recording)?;
            notes.extend((is_assumed && ranks > 1).then(|| {
                format!(
                    "The experts are taken to lie in order on {ranks} ranks. After a rebalance, \
                     name their placement."
                )
            }));
        } else if placement.is_some() {
            return Err(Failure::usage("a placement is only for another engine's load"));
        }
        self.peak_gbps.inspect(|peak| analysis.set_peak_bandwidth(peak * 1e9));
        self.peak_tflops.inspect(|peak| analysis.set_peak_flops(peak * 1e12));
        let mut report = analysis.report();
        report.notes.append(&mut notes);
        Ok((report, inputs))
    }
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let page = args.output.as_ref().map(OutputFile::new).transpose()?;
    let merged = args.merge.as_deref().map(MergedFile::new).transpose()?;
    let (mut report, inputs) = args.analyse(&args.paths, args.placement.as_deref())?;
    let mut uses_ranks = inputs.load.is_some();
    if !args.baseline.is_empty() {
        let (baseline, inputs) =
            args.analyse(&args.baseline, args.baseline_placement.as_deref())?;
        uses_ranks |= inputs.load.is_some();
        report.set_baseline(baseline);
    }
    if args.ranks.is_some() && !uses_ranks {
        return Err(Failure::usage("--ranks is only for another engine's load"));
    }
    if let Some(file) = merged {
        report.notes.push(file.write(&inputs, args.nccl_names)?);
    }
    if let Some(page) = page {
        page.write(|file| file.write_all(report.html().as_bytes()))?;
    }
    output.print(&report)
}
