//! Telling traces from expert load, among the files and directories that were named.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use moeity::Recording;
use moeity::profile::{Analysis, FileError};
use moeity_formats::{FileId, LoadFiles, LoadFormat, LoadSources, read_load, read_recording};

use super::listing::Listing;
use crate::failure::{Failure, Result, warn};

/// What went into an analysis.
#[derive(Default)]
pub struct Inputs {
    pub traces: Vec<PathBuf>,
    /// The sum of moeity's own.
    pub recording: Option<Recording>,
    /// The sum of other engines' files, which know no ranks. The analysis does not have it yet.
    pub load: Option<LoadFiles>,
}

impl Inputs {
    /// In a directory, a file of another kind, or one that an earlier run left, is passed over.
    pub fn read(listings: &[Listing<'_>], analysis: &mut Analysis) -> Result<Self> {
        let (mut inputs, mut traces, mut loads) = (Self::default(), HashSet::new(), Vec::new());
        for Listing { path, files } in listings {
            let (mut has_trace, mut found, mut leftovers) = (false, Vec::new(), Vec::new());
            for file in files {
                let id = FileId::of(file);
                match if traces.contains(&id) { Kind::Trace } else { add_if_trace(file, analysis)? }
                {
                    Kind::Trace => {
                        has_trace = true;
                        inputs.traces.extend(traces.insert(id).then(|| file.clone()));
                    }
                    Kind::Load => found.push(file.clone()),
                    Kind::Leftover(why) | Kind::Other(why) if file == path => {
                        return Err(Failure::usage(why));
                    }
                    Kind::Leftover(why) => leftovers.push(why),
                    Kind::Other(why) => warn(why),
                }
            }
            // A directory with nothing else is another run's, and its load must not be added.
            if let Some(why) = leftovers.first().filter(|_| !has_trace) {
                return Err(Failure::usage(why));
            }
            leftovers.iter().for_each(|why| warn(format!("{why}, so it is passed over")));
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
        inputs.recording.iter().try_for_each(|recording| analysis.add_recording(recording))?;
        Ok(inputs)
    }

    fn add_load(&mut self, paths: &[PathBuf]) -> Result<()> {
        let found = crate::load::read(paths, None)?;
        let is_ours = |(_, format): &(PathBuf, LoadFormat)| *format == LoadFormat::Recording;
        if !found.files.iter().any(is_ours) {
            self.load = Some(found);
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
    /// Why this trace adds nothing.
    Leftover(String),
    /// Why it is neither.
    Other(String),
}

fn add_if_trace(path: &Path, analysis: &mut Analysis) -> Result<Kind> {
    if path.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
        return Ok(Kind::Other(format!("{} is empty", path.display())));
    }
    match analysis.add_file(path) {
        Ok(()) => Ok(Kind::Trace),
        Err(not_a_trace @ FileError::Foreign { .. }) => Ok(match read_load(&[path], None) {
            Ok(_) => Kind::Load,
            Err(error) => Kind::Other(format!("{not_a_trace}. Nor is it expert load: {error}")),
        }),
        Err(why @ FileError::Input { is_leftover: true, .. }) => {
            Ok(Kind::Leftover(why.to_string()))
        }
        Err(error) => Err(error.into()),
    }
}
