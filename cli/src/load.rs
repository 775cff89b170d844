//! `moeity load`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use moeity::Recording;
use moeity::balance::Statistics;
use moeity_formats::{
    LoadFiles, LoadFormat, LoadSources, ModelConfig, OutputFile, read_load, read_recording,
};
use serde::Serialize;
use serde_json::Value;

use crate::failure::{Result, warn};
use crate::files::Files;
use crate::output::Output;
use crate::text::counted;

/// Experts named in a layer's line.
const HOTTEST: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// Files of expert load, or directories of them: moeity's recordings, SGLang's dumps or counts,
    /// or TensorRT-LLM's statistics
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The model's config.json or GGUF file, to number the layers as the model does
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also write the total load to this JSON file, in SGLang's logical_count format
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    files: Vec<File>,
    layers: usize,
    experts: usize,
    recording: Option<Recorded>,
    logical_count: Vec<Vec<Count>>,
}

#[derive(Serialize)]
struct File {
    path: String,
    format: String,
}

/// What only moeity's own recordings know.
#[derive(Serialize)]
struct Recorded {
    ranks: usize,
    passes: usize,
    overwritten_passes: u64,
    dropped_tokens: u64,
    saturated_counts: usize,
    imbalance: Option<f64>,
    /// By the number of passes.
    balancedness: BTreeMap<usize, f64>,
    traffic: Vec<Vec<u64>>,
}

/// A load, which JSON shows as an integer if it is one.
#[derive(Clone, Copy, Serialize)]
#[serde(into = "Value")]
struct Count(f64);

impl From<Count> for Value {
    fn from(Count(count): Count) -> Self {
        if count as u64 as f64 == count { (count as u64).into() } else { count.into() }
    }
}

impl Args {
    pub fn files(&self) -> Result<Files> {
        Ok(inputs(&self.files, self.config.as_ref())?.writes("--output", self.output.as_ref()))
    }
}

/// All that [`read`] opens, and the config.
pub fn inputs(paths: &[PathBuf], config: Option<&PathBuf>) -> Result<Files> {
    let files = LoadSources::of(paths)?.files;
    let beside = files.iter().map(|file| file.with_file_name("meta_info.json"));
    Ok(Files::default().reads(&files).reads(beside).reads_config(config))
}

pub fn read(paths: &[PathBuf], config: Option<&ModelConfig>) -> Result<LoadFiles> {
    let found = read_load(paths, config)?;
    found.warnings.iter().for_each(warn);
    Ok(found)
}

pub fn execute(args: &Args, output: Output) -> Result<()> {
    let export = args.output.as_ref().map(OutputFile::new).transpose()?;
    let config = args.config.as_ref().map(ModelConfig::read).transpose()?;
    let LoadFiles { load, files, .. } = read(&args.files, config.as_ref())?;
    let recording = merged(&files)?.as_ref().map(Recorded::of).transpose()?;
    export.map(|file| file.write_load(&load)).transpose()?;
    let file = |(path, format): &(PathBuf, LoadFormat)| File {
        path: path.display().to_string(),
        format: format.to_string(),
    };
    output.print(&Report {
        files: files.iter().map(file).collect(),
        layers: load.layers(),
        experts: load.experts(),
        recording,
        logical_count: load.rows().map(|row| row.iter().copied().map(Count).collect()).collect(),
    })
}

/// The files as the ranks of one run, if they are all recordings that can be.
fn merged(files: &[(PathBuf, LoadFormat)]) -> Result<Option<Recording>> {
    if files.iter().any(|file| file.1 != LoadFormat::Recording) {
        return Ok(None);
    }
    let mut all = None::<Recording>;
    for (path, _) in files {
        let mut next = read_recording(path)?;
        next.tokens = Vec::new();
        match all.as_mut().map(|all| all.merge(&next)) {
            None => all = Some(next),
            Some(Ok(())) => {}
            Some(Err(cause)) => {
                warn(format!("{}: {cause}; only the experts' load is shown", path.display()));
                return Ok(None);
            }
        }
    }
    Ok(all)
}

impl Recorded {
    fn of(recording: &Recording) -> Result<Self> {
        let statistics = Statistics::of(recording)?;
        let over = |passes| Some((passes, statistics.balancedness(passes)?));
        Ok(Self {
            ranks: recording.ranks,
            passes: recording.passes.len(),
            overwritten_passes: recording.overwritten_passes,
            dropped_tokens: recording.dropped_tokens,
            saturated_counts: recording.saturated_counts(),
            imbalance: statistics.imbalance(),
            balancedness: Statistics::WINDOWS.into_iter().filter_map(over).collect(),
            traffic: statistics.traffic().map(<[u64]>::to_vec).collect(),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match &self.files[..] {
            [File { path, format }] => format!("{path} ({format})"),
            files => format!("{} files", files.len()),
        };
        let (layers, experts) = (counted(self.layers, "layer"), counted(self.experts, "expert"));
        writeln!(f, "{source}: {layers} of {experts}")?;
        if let Some(recording) = &self.recording {
            write!(f, "{recording}")?;
        }
        writeln!(f, "\nlayer {:>14} {:>9} {:>7}  hottest experts", "rows", "max/mean", "unused")?;
        let mut idle = 0;
        for (layer, row) in self.logical_count.iter().enumerate() {
            let mut used: Vec<_> =
                row.iter().map(|it| it.0).enumerate().filter(|it| it.1 > 0.0).collect();
            used.sort_by(|a, b| b.1.total_cmp(&a.1));
            let Some(&(_, most)) = used.first() else {
                idle += 1;
                continue;
            };
            let rows: f64 = used.iter().map(|it| it.1).sum();
            let (skew, unused) = (most / rows * row.len() as f64, row.len() - used.len());
            let share =
                |(expert, count): &(usize, f64)| format!("{expert} ({:.1}%)", count / rows * 100.0);
            let hottest = used.iter().take(HOTTEST).map(share).collect::<Vec<_>>().join(", ");
            let decimals = if rows.fract() == 0.0 { 0 } else { 2 };
            writeln!(f, "{layer:>5} {rows:>14.decimals$} {skew:>9.2} {unused:>7}  {hottest}")?;
        }
        if idle > 0 { writeln!(f, "layers with no load: {idle}") } else { Ok(()) }
    }
}

impl fmt::Display for Recorded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "ranks: {}; passes kept: {}", self.ranks, self.passes)?;
        for (count, what) in [
            (self.overwritten_passes, "passes that are only in the totals"),
            (self.dropped_tokens, "tokens whose ids were not kept"),
            (self.saturated_counts as u64, "counts of a pass that stopped at 2^32 - 1"),
        ] {
            if count > 0 {
                writeln!(f, "{what}: {count}")?;
            }
        }
        if let Some(imbalance) = self.imbalance {
            writeln!(f, "imbalance of the ranks: {imbalance:.4}")?;
        }
        for (passes, balancedness) in &self.balancedness {
            writeln!(
                f,
                "balancedness over the last {}: {balancedness:.4}",
                counted(passes.min(&self.passes), "pass")
            )?;
            if *passes >= self.passes {
                break;
            }
        }
        let all: f64 = self.traffic.iter().flatten().map(|&rows| rows as f64).sum();
        let own: f64 = self.traffic.iter().enumerate().map(|(rank, to)| to[rank] as f64).sum();
        if all > 0.0 {
            writeln!(f, "rows that crossed ranks: {:.1}%", (all - own) / all * 100.0)?;
        }
        Ok(())
    }
}
