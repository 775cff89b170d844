//! Expert load, from any engine's files.

mod sglang;
mod trtllm;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use moeity_balance::Load;

use crate::document::{Document, first_bytes, is_safetensors};
use crate::table::Table;
use crate::{Error, ModelConfig, OutputFile, Result, TensorFile, recording};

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
}

/// Sums files of any [`LoadFormat`], and directories of them, one file at a time.
///
/// With a `config`, the load has a row for each of the model's layers, even if the files leave out
/// the dense ones.
pub fn read_load(paths: &[impl AsRef<Path>], config: Option<&ModelConfig>) -> Result<LoadFiles> {
    let (mut files, mut sum) = (Vec::<(PathBuf, LoadFormat)>::new(), None::<Load>);
    for path in expand(paths)? {
        let (format, mut table) = read_table(&path)?;
        // TensorRT-LLM's files end at their rank's last layer.
        let may_end_early = |format| format == LoadFormat::TrtllmStatistics;
        if let Some(config) = config {
            table = fit(&path, table, config, may_end_early(format))?;
        }
        let invalid = |cause| Error::input(&path, cause);
        let mut load = Load::new(table.rows, table.cols, table.values).map_err(invalid)?;
        if let Some(mut sum) = sum {
            if may_end_early(format) {
                load = padded(load, sum.layers()).map_err(invalid)?;
            }
            if files.iter().all(|file| may_end_early(file.1)) {
                sum = padded(sum, load.layers()).map_err(invalid)?;
            }
            let first = files[0].0.display();
            let unlike = |why| Error::input(&path, format!("cannot be added to {first}: {why}"));
            load = sum.plus(&load).map_err(unlike)?;
        }
        sum = Some(load);
        files.push((path, format));
    }
    Ok(LoadFiles { load: sum.ok_or_else(|| Error::input("load", "no file was named"))?, files })
}

impl OutputFile {
    /// Writes `load` as JSON with SGLang's `logical_count`, for its `--init-expert-location`.
    pub fn write_load(self, load: &Load) -> Result<()> {
        self.write(|file| crate::placement::write_table(file, "logical_count", load.rows()))
    }
}

fn read_table(path: &Path) -> Result<(LoadFormat, Table)> {
    if !is_safetensors(&first_bytes(path)?) {
        return sglang::read(Document::open(path)?.root()).map_err(|why| Error::input(path, why));
    }
    let file = TensorFile::open(path)?;
    Ok(match recording::is_recording(&file) {
        true => (LoadFormat::Recording, recording::logical_totals(&file)?),
        false => (LoadFormat::TrtllmStatistics, trtllm::read(path, &file)?),
    })
}

/// The files that `paths` stand for. `meta_info.json` stands for the ranks' files beside it,
/// unless some of those are named too.
fn expand(paths: &[impl AsRef<Path>]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let paths = || paths.iter().map(AsRef::as_ref);
    for path in paths() {
        if path.is_dir() {
            files.extend(files_in(path)?);
        } else if !(path.ends_with(trtllm::META) && path.is_file()) {
            files.push(path.to_owned());
        } else if !paths().any(|it| trtllm::is_rank_file(it) && it.parent() == path.parent()) {
            let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
            files.extend(files_in(parent.unwrap_or(Path::new(".")))?);
        }
    }
    Ok(files)
}

/// Files of the first kind that a directory has, since others are often copies or plans of those.
fn files_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(directory).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed.map_err(|cause| Error::unreadable(directory, &cause))?;
    let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
    files.retain(|file| file.is_file() && !file.file_name().is_some_and(is_hidden));
    files.sort();
    let ends = |file: &Path, with| file.extension().is_some_and(|it| it.eq_ignore_ascii_case(with));
    let kinds: [&dyn Fn(&Path) -> bool; 4] = [
        &trtllm::is_rank_file,
        &|file| ends(file, "pt"),
        &|file| ends(file, "safetensors"),
        &|file| ends(file, "json") && !file.ends_with(trtllm::META),
    ];
    let kind = kinds.into_iter().find(|is_kind| files.iter().any(|file| is_kind(file)));
    let kind = kind
        .ok_or_else(|| Error::input(directory, "has no .pt, .safetensors or .json file of load"))?;
    files.retain(|file| kind(file));
    Ok(files)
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

fn padded(load: Load, layers: usize) -> moeity_core::Result<Load> {
    let layers = layers.max(load.layers());
    let mut values: Vec<_> = load.rows().flatten().copied().collect();
    values.resize(layers * load.experts(), 0.0);
    Load::new(layers, load.experts(), values)
}

/// Finds the first count that cannot be one, and says why.
fn check_counts(counts: &[f64]) -> Result<(), (usize, String)> {
    match counts.iter().position(|count| !(0.0..=f64::MAX).contains(count)) {
        None => Ok(()),
        Some(at) if counts[at].is_finite() => Err((at, format!("is negative ({})", counts[at]))),
        Some(at) => Err((at, format!("is not finite ({})", counts[at]))),
    }
}
