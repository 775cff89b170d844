//! Expert load, from any engine's files.

mod sglang;
mod sources;
mod trtllm;

use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use moeity_balance::Load;

use crate::document::{Document, first_bytes, is_safetensors};
use crate::table::Table;
use crate::{Error, ModelConfig, OutputFile, Result, TensorFile, recording};
pub use sources::LoadSources;

/// A kind of file that holds load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LoadFormat {
    /// moeity's own, which [`read_recording`](crate::read_recording) reads in full.
    Recording,
    /// SGLang's `stat` dump, or any JSON or `.pt` file with its `logical_count`.
    LogicalCount,
    /// One rank's `per_pass` or `per_token` dump of SGLang.
    SglangPasses,
    /// One rank's expert statistics of TensorRT-LLM.
    TrtllmStatistics,
}

impl fmt::Display for LoadFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Recording => "moeity recording",
            Self::LogicalCount => "SGLang logical_count",
            Self::SglangPasses => "SGLang passes",
            Self::TrtllmStatistics => "TensorRT-LLM statistics",
        })
    }
}

/// What [`read_load`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadFiles {
    /// The sum over passes and files.
    pub load: Load,
    /// Each file that was read.
    pub files: Vec<(PathBuf, LoadFormat)>,
    /// For the command: the files that were passed over, and those that look like copies.
    #[doc(hidden)]
    pub warnings: Vec<String>,
    /// For the command: the load of each physical slot, if every file has it.
    #[doc(hidden)]
    pub by_slot: Option<Load>,
}

/// What one file holds.
struct Counts {
    format: LoadFormat,
    by_expert: Table,
    by_slot: Option<Table>,
}

/// Sums files of any [`LoadFormat`], and directories of them, one file at a time. A file counts
/// once, however often it is named, and a directory's earlier sums and plans do not count.
///
/// With a `config`, the load has a row for each of the model's layers, even if the files leave out
/// the dense ones.
pub fn read_load(paths: &[impl AsRef<Path>], config: Option<&ModelConfig>) -> Result<LoadFiles> {
    let LoadSources { files, warnings } = LoadSources::of(paths)?;
    let found = sum(files, config)?;
    Ok(LoadFiles { warnings: [warnings, found.warnings].concat(), ..found })
}

fn sum(paths: Vec<PathBuf>, config: Option<&ModelConfig>) -> Result<LoadFiles> {
    let (mut files, mut sum) = (Vec::<(PathBuf, LoadFormat)>::new(), None::<Load>);
    let (mut digests, mut slot_sum) = (Vec::new(), None::<Load>);
    for path in paths {
        let Counts { format, by_expert: mut table, by_slot } = read_counts(&path)?;
        let by_slot = by_slot.and_then(|it| Load::new(it.rows, it.cols, it.values).ok());
        slot_sum = match files.is_empty() {
            true => by_slot,
            false => slot_sum.zip(by_slot).and_then(|(sum, slots)| sum.plus(&slots).ok()),
        };
        // TensorRT-LLM's files end at their rank's last layer.
        let may_end_early = |format| format == LoadFormat::TrtllmStatistics;
        if let Some(config) = config {
            table = fit(&path, table, config, may_end_early(format))?;
        }
        let invalid = |cause| Error::input(&path, cause);
        let mut load = Load::new(table.rows, table.cols, table.values).map_err(invalid)?;
        digests.push(digest(&load, 1.0));
        if let Some(mut sum) = sum {
            if may_end_early(format) {
                load = load.with_layers(sum.layers().max(load.layers())).map_err(invalid)?;
            }
            if files.iter().all(|file| may_end_early(file.1)) {
                sum = sum.with_layers(sum.layers().max(load.layers())).map_err(invalid)?;
            }
            let first = files[0].0.display();
            let unlike = |why| Error::input(&path, format!("cannot be added to {first}: {why}"));
            load = sum.plus(&load).map_err(unlike)?;
        }
        sum = Some(load);
        files.push((path, format));
    }
    let load = sum.ok_or_else(|| Error::input("load", "no file was named"))?;
    // Ranks and runs may well agree, so a likely copy is counted, with a warning.
    let half = digest(&load, 0.5);
    let warning = digests.iter().enumerate().rev().find_map(|(at, &digest)| {
        let twin = digests[..at].iter().position(|&it| digest.is_some() && it == digest);
        let like = match twin {
            Some(twin) => files[twin].0.display().to_string(),
            None if digest.is_some() && digest == half => "the other files together".to_owned(),
            None => return None,
        };
        Some(format!("{} has the same load as {like}, and is added to it", files[at].0.display()))
    });
    Ok(LoadFiles { load, files, warnings: Vec::from_iter(warning), by_slot: slot_sum })
}

/// A hash of `load` times `factor`, unless it is all zeros.
fn digest(load: &Load, factor: f64) -> Option<u64> {
    let (mut hasher, counts) = (DefaultHasher::new(), || load.rows().flatten());
    counts().for_each(|count| hasher.write_u64((count * factor).to_bits()));
    counts().any(|&count| count > 0.0).then(|| hasher.finish())
}

impl OutputFile {
    /// Writes `load` as JSON with SGLang's `logical_count`, for its `--init-expert-location`.
    pub fn write_load(self, load: &Load) -> Result<()> {
        self.write(|file| crate::placement::write_table(file, "logical_count", load.rows()))
    }
}

fn read_counts(path: &Path) -> Result<Counts> {
    if !is_safetensors(&first_bytes(path)?) {
        return sglang::read(Document::open(path)?.root()).map_err(|why| Error::input(path, why));
    }
    let file = TensorFile::open_or_unpack(path)?;
    let (format, by_expert) = match recording::is_recording(&file) {
        true => (LoadFormat::Recording, recording::logical_totals(&file)?),
        false => (LoadFormat::TrtllmStatistics, trtllm::read(path, &file)?),
    };
    Ok(Counts { format, by_expert, by_slot: None })
}

/// Gives `table` the rows of the model's layers.
fn fit(path: &Path, mut table: Table, config: &ModelConfig, may_end_early: bool) -> Result<Table> {
    let (layers, with_experts) = (config.layers()?, config.expert_layers()?);
    let (Table { rows, cols, .. }, experts) = (&table, config.spec.experts);
    let (rows, cols) = (*rows, *cols);
    if cols != experts {
        return Err(Error::input(
            path,
            format!("has {cols} experts, but the config has {experts}"),
        ));
    } else if rows < layers && may_end_early {
        table.values.resize(layers * cols, 0.0);
    } else if rows == with_experts.len() {
        let values = std::mem::replace(&mut table.values, vec![0.0; layers * cols]);
        for (layer, row) in with_experts.iter().zip(values.chunks(cols)) {
            table.values[layer * cols..][..cols].copy_from_slice(row);
        }
    } else if !(layers..=layers + config.draft_layers()?).contains(&rows) {
        let theirs = format!("{layers}, of which {} have experts", with_experts.len());
        return Err(Error::input(path, format!("has {rows} layers, but the config has {theirs}")));
    }
    let has_load =
        |&layer: &usize| table.values[layer * cols..][..cols].iter().any(|&it| it != 0.0);
    if let Some(layer) = config.dense_layers()?.into_iter().find(has_load) {
        return Err(Error::input(
            path,
            format!("has load in layer {layer}, which is dense in the config"),
        ));
    }
    Ok(Table { rows: rows.max(layers), ..table })
}

/// Finds the first count that cannot be one, and says why.
fn check_counts(counts: &[f64]) -> Result<(), (usize, String)> {
    match counts.iter().position(|count| !(0.0..=f64::MAX).contains(count)) {
        None => Ok(()),
        Some(at) if counts[at].is_finite() => Err((at, format!("is negative ({})", counts[at]))),
        Some(at) => Err((at, format!("is not finite ({})", counts[at]))),
    }
}
