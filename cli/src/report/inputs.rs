//! Telling traces from expert load, among the files and directories that were named.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use moeity::Recording;
use moeity::balance::Load;
use moeity::profile::{Analysis, FileError};
use moeity_core::ops::Split;
use moeity_formats::{FileId, LoadFormat, LoadSources, read_load, read_recording};

use super::listing::Listing;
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
    /// In a directory, a file of another kind is passed over.
    pub fn read(
        listings: &[Listing<'_>],
        ranks: Option<usize>,
        analysis: &mut Analysis,
    ) -> Result<Self> {
        let (mut inputs, mut traces, mut loads) = (Self::default(), HashSet::new(), Vec::new());
        for Listing { path, files } in listings {
            let (mut has_trace, mut found) = (false, Vec::new());
            for file in files {
                let id = FileId::of(file);
                match if traces.contains(&id) { Kind::Trace } else { add_if_trace(file, analysis)? }
                {
                    Kind::Trace => {
                        has_trace = true;
                        inputs.traces.extend(traces.insert(id).then(|| file.clone()));
                    }
                    Kind::Load => found.push(file.clone()),
                    Kind::Other(why) if file == path => return Err(Failure::usage(why)),
                    Kind::Other(why) => warn(why),
                }
            }
            if path.is_dir() {
                let LoadSources { files, warnings } = LoadSources::among(found);
                warnings.iter().for_each(warn);
                found = files;
            }
            if !has_trace && found.is_empty() {
                let directory = path.display();
                return Err(Failure::usage(format!("{directory} has no trace and no expert load")));
            }
            loads.extend(found);
        }
        if !loads.is_empty() {
            inputs.add_load(&loads)?;
        }
        let recording = match (&inputs.recording, &inputs.load) {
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

    fn add_load(&mut self, paths: &[PathBuf]) -> Result<()> {
        let found = crate::load::read(paths, None)?;
        let is_ours = |(_, format): &(PathBuf, LoadFormat)| *format == LoadFormat::Recording;
        if !found.files.iter().any(is_ours) {
            self.load = Some(found.load);
            return Ok(());
        } else if !found.files.iter().all(is_ours) {
            return Err(Failure::usage("a recording cannot be joined with another engine's load"));
        }
        for (path, _) in &found.files {
            let recording = read_recording(path)?;
            match &mut self.recording {
                Some(sum) => sum.merge(&recording).map_err(|why| {
                    Failure::usage(format!(
                        "{} is unlike the load before it: {why}",
                        path.display()
                    ))
                })?,
                None => self.recording = Some(recording),
            }
        }
        Ok(())
    }
}

enum Kind {
    Trace,
    Load,
    /// Why it is neither.
    Other(String),
}

fn add_if_trace(path: &Path, analysis: &mut Analysis) -> Result<Kind> {
    match analysis.add_file(path) {
        Ok(()) => Ok(Kind::Trace),
        Err(not_a_trace @ FileError::Foreign { .. }) => Ok(match read_load(&[path], None) {
            Ok(_) => Kind::Load,
            Err(error) => Kind::Other(format!("{not_a_trace}. Nor is it expert load: {error}")),
        }),
        Err(error) => Err(error.into()),
    }
}

/// `load` as if each rank had a run of experts.
fn in_order(load: &Load, ranks: usize) -> Result<Recording> {
    let mut recording = Recording::new(load.layers(), load.experts(), load.experts(), ranks)?;
    // Shares and averages are scaled to whole numbers that keep their ratios.
    let (values, largest) = (|| load.rows().flatten().copied(), 1e12);
    let most = values().fold(0.0, f64::max);
    let are_counts = most > 1.0 && most <= largest && values().all(|rows| rows.fract() == 0.0);
    let whole = |rows: f64| if are_counts { rows } else { (rows / most * largest).round() } as u64;
    let counts: Vec<_> = values().map(whole).collect();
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
