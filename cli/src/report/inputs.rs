//! Telling traces from expert load, among the files and directories that were named.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use moeity::Recording;
use moeity::balance::Load;
use moeity::profile::{Analysis, FileError};
use moeity_core::ops::Split;
use moeity_formats::{LoadFormat, read_load, read_recording};

use crate::failure::{Failure, Result, warn};

/// What went into an analysis.
#[derive(Default)]
pub struct Inputs {
    pub traces: Vec<PathBuf>,
    /// The sum of moeity's own.
    pub recording: Option<Recording>,
    /// The sum of other engines' files, which know no ranks.
    load: Option<Load>,
}

impl Inputs {
    /// In a directory, `outputs` are passed over, and so is any file of another kind.
    pub fn read(
        paths: &[PathBuf],
        outputs: &[&PathBuf],
        ranks: Option<usize>,
        analysis: &mut Analysis,
    ) -> Result<Self> {
        let identity = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let outputs: Vec<_> = outputs.iter().map(|path| identity(path)).collect();
        let (mut inputs, mut seen) = (Self::default(), HashSet::new());
        for path in paths {
            if outputs.contains(&identity(path)) {
                return Err(Failure::usage(format!("{} is both read and written", path.display())));
            }
            let mut has_any = false;
            for file in files_at(path)?.iter().filter(|file| !outputs.contains(&identity(file))) {
                let is_new = seen.insert(identity(file));
                match if is_new { inputs.add(file, analysis)? } else { Ok(()) } {
                    Ok(()) => has_any = true,
                    Err(why) if file == path => return Err(Failure::usage(why)),
                    Err(why) => warn(why),
                }
            }
            if !has_any {
                let directory = path.display();
                return Err(Failure::usage(format!("{directory} has no trace and no expert load")));
            }
        }
        let recording = match (&inputs.recording, &inputs.load) {
            (Some(_), Some(_)) => {
                return Err(Failure::usage(
                    "a recording cannot be joined with another engine's load",
                ));
            }
            (_, None) if ranks.is_some() => {
                return Err(Failure::usage("--ranks is only for another engine's load"));
            }
            (_, Some(load)) => &in_order(load, ranks.unwrap_or(analysis.ranks().max(1)))?,
            (Some(recording), _) => recording,
            (None, None) => return Ok(inputs),
        };
        analysis.add_recording(recording)?;
        Ok(inputs)
    }

    /// The inner error says why the file is of no kind that we know.
    fn add(&mut self, path: &Path, analysis: &mut Analysis) -> Result<Result<(), String>> {
        let not_a_trace = match analysis.add_file(path) {
            Ok(()) => {
                self.traces.push(path.to_owned());
                return Ok(Ok(()));
            }
            Err(error @ FileError::Foreign { .. }) => error,
            Err(error) => return Err(error.into()),
        };
        let found = match read_load(&[path], None) {
            Ok(found) => found,
            Err(error) => return Ok(Err(format!("{not_a_trace}. Nor is it expert load: {error}"))),
        };
        let unlike =
            |why| Failure::usage(format!("{} is unlike the load before it: {why}", path.display()));
        if found.files.iter().any(|(_, format)| *format == LoadFormat::Recording) {
            let recording = read_recording(path)?;
            match &mut self.recording {
                Some(sum) => sum.merge(&recording).map_err(unlike)?,
                None => self.recording = Some(recording),
            }
        } else {
            let sum = self.load.as_ref().map(|sum| sum.plus(&found.load)).transpose();
            self.load = Some(sum.map_err(unlike)?.unwrap_or(found.load));
        }
        Ok(Ok(()))
    }
}

/// The file itself, or a directory's files whose names could be those of traces or load.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let listed = fs::read_dir(path).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed
        .map_err(|cause| Failure::usage(format!("{} cannot be read: {cause}", path.display())))?;
    let name = |file: &Path| file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    // Beside our own traces, an RPD file is their merged copy.
    let has_ours = files.iter().any(|file| name(file).starts_with("rank0_trace.json"));
    let endings = [".json", ".json.gz", ".safetensors", ".pt"]
        .into_iter()
        .chain((!has_ours).then_some(".rpd"));
    files.retain(|file| {
        let name = name(file);
        file.is_file() && !name.starts_with('.') && endings.clone().any(|end| name.ends_with(end))
    });
    files.sort();
    Ok(files)
}

/// `load` as if each rank had a run of experts.
fn in_order(load: &Load, ranks: usize) -> Result<Recording> {
    let mut recording = Recording::new(load.layers(), load.experts(), load.experts(), ranks)?;
    // Shares would round to nothing.
    let most = load.rows().flatten().copied().fold(0.0, f64::max);
    let scale = if most > 0.0 && most <= 1.0 { 1e6 / most } else { 1.0 };
    let counts: Vec<_> = load.rows().flatten().map(|rows| (rows * scale).round() as u64).collect();
    let owners = Split::new(load.experts(), ranks);
    for (layer, by_rank) in
        counts.chunks(load.experts()).zip(recording.totals.by_rank.chunks_mut(ranks))
    {
        for (rank, rows) in by_rank.iter_mut().enumerate() {
            *rows = layer[owners.of(rank)].iter().copied().fold(0, u64::saturating_add);
        }
    }
    (recording.totals.logical, recording.totals.physical) = (counts.clone(), counts);
    Ok(recording)
}
