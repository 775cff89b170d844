//! The files that a named path stands for.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use moeity::profile::{Trace, TraceFile};
use moeity_formats::FileId;

use crate::failure::{Failure, Result};

pub struct Listing<'a> {
    pub path: &'a Path,
    /// The file itself, or a directory's files whose names could be those of traces or load.
    pub files: Vec<PathBuf>,
}

impl<'a> Listing<'a> {
    /// Passes over what an earlier run left in a directory as `page` or `merged`. Any other file
    /// under those names stays an input, which keeps it from being overwritten.
    pub fn of(path: &'a Path, page: Option<&Path>, merged: Option<&Path>) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self { path, files: vec![path.to_owned()] });
        }
        let all = files_in(path)?;
        let [page, merged] = [page, merged].map(|output| output.map(FileId::of));
        let is_input = |file: &&PathBuf| match Some(FileId::of(file)) {
            id if id == page => !is_page(file),
            id if id == merged => !is_merge(file, &all),
            _ => true,
        };
        Ok(Self { path, files: all.iter().filter(is_input).cloned().collect() })
    }
}

fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(path).and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listed
        .map_err(|cause| Failure::usage(format!("{} cannot be read: {cause}", path.display())))?;
    // Beside our own traces, an RPD file is their merged copy.
    let has_ours = files.iter().any(|file| our_rank(file).is_some());
    let endings = [".json", ".safetensors", ".pt", "kernel_trace.csv", "results.db"];
    let endings = endings.into_iter().chain((!has_ours).then_some(".rpd"));
    files.retain(|file| {
        let name = unzipped_name(file);
        file.is_file() && !name.starts_with('.') && endings.clone().any(|end| name.ends_with(end))
    });
    // Of files that are at odds, the first counts. Every run writes its lowest rank anew, so that
    // one's newest trace tells which run the directory is of.
    let age = |file: &Path| Reverse(file.metadata().and_then(|it| it.modified()).ok());
    files.sort_by_cached_key(|file| {
        let rank = our_rank(file);
        (rank.is_none(), rank.map(|rank| (rank, age(file))), file.clone())
    });
    Ok(files)
}

fn unzipped_name(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.strip_suffix(".gz").unwrap_or(&name).to_owned()
}

/// The number in `rank<N>_trace.json`.
fn our_rank(file: &Path) -> Option<usize> {
    unzipped_name(file).strip_prefix("rank")?.strip_suffix("_trace.json")?.parse().ok()
}

fn is_page(file: &Path) -> bool {
    let mut start = [0; 14];
    File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"<!DOCTYPE html"
}

/// Whether `file` repeats another of `all`: it has a step of each of that one's ranks.
fn is_merge(file: &Path, all: &[PathBuf]) -> bool {
    let Ok(merged) = TraceFile::read(file) else { return false };
    let is_repeated = |trace: &Trace| {
        let ours = merged.iter().filter(|it| it.rank == trace.rank).flat_map(|it| &it.steps);
        trace
            .steps
            .first()
            .is_some_and(|first| ours.into_iter().any(|it| it.number == first.number))
    };
    let mut others = all.iter().filter(|other| FileId::of(other) != FileId::of(file));
    others.any(|other| TraceFile::read(other).is_ok_and(|traces| traces.iter().all(is_repeated)))
}
