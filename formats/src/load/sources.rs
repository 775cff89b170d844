//! Which files count, of those that were named and those in a named directory.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{sum, trtllm};
use crate::document::first_bytes;
use crate::paths::FileId;
use crate::{Error, Result};

// An engine's file has no key to spare, so the command's own outputs are known by their first
// bytes, which Python's `json` lays out differently.

/// Of `load --output` and `load --json`.
const SUMS: [&[u8]; 2] =
    [b"{\"logical_count\": [\n  [", b"{\n  \"files\": [\n    {\n      \"path\""];
/// Of `plan --output`, in each format.
const PLANS: [&[u8]; 3] =
    [b"{\"physical_to_logical_map\": [\n", b"{\"moe_layer_count\": ", b"num_slots: "];

/// The recording of `run --trace`, of which `--record` writes a copy.
const TRACED: &str = "load.safetensors";

/// The files that some paths stand for, each of them once.
#[derive(Debug, Default)]
pub struct LoadSources {
    /// In the order in which they were named.
    pub files: Vec<PathBuf>,
    /// Why other files with load were passed over.
    pub warnings: Vec<String>,
}

impl LoadSources {
    /// `meta_info.json` stands for the ranks' files beside it, unless some of those are named too.
    pub fn of(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let (mut all, paths) = (Self::default(), || paths.iter().map(AsRef::as_ref));
        let folder = |file: &Path| FileId::of(&file.with_file_name("."));
        for path in paths() {
            if path.is_dir() {
                all.add_directory(path)?;
            } else if !(path.ends_with(trtllm::META) && path.is_file()) {
                all.files.push(path.to_owned());
            } else if !paths().any(|it| trtllm::is_rank_file(it) && folder(it) == folder(path)) {
                let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
                all.add_directory(parent.unwrap_or(Path::new(".")))?;
            }
        }
        keep_distinct(&mut all.files);
        Ok(all)
    }

    /// Of one directory's files, those of the first kind that it has, since others are often
    /// copies or sums of those.
    pub fn among(mut files: Vec<PathBuf>) -> Self {
        files.retain(|file| !file.ends_with(trtllm::META) && !starts_with(file, &PLANS));
        keep_distinct(&mut files);
        let all: HashSet<_> = files.iter().cloned().collect();
        files.retain(|file| !is_gzipped(file) || !all.contains(&file.with_extension("")));
        if let Some(traced) = files.iter().find(|file| file.ends_with(TRACED)).cloned() {
            files.retain(|file| *file == traced || !has_same_bytes(file, &traced));
        }
        let (mut sums, mut files): (Vec<_>, Vec<_>) = files
            .into_iter()
            .filter(|file| kind(file).is_some())
            .partition(|file| starts_with(file, &SUMS));
        let first = files.iter().map(|file| kind(file)).min().flatten();
        files.retain(|file| kind(file) == first);
        if files.is_empty() {
            let total = total_of_the_others(&sums).map(|at| sums.remove(at));
            files = std::mem::replace(&mut sums, Vec::from_iter(total));
        }
        let warning = |file: &PathBuf| {
            format!("{} is a sum that moeity wrote, and counts only if it is named", file.display())
        };
        Self { files, warnings: sums.iter().map(warning).collect() }
    }

    fn add_directory(&mut self, directory: &Path) -> Result<()> {
        let listed = fs::read_dir(directory).and_then(|it| it.map(|it| Ok(it?.path())).collect());
        let mut files: Vec<PathBuf> =
            listed.map_err(|cause| Error::unreadable(directory, &cause))?;
        let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
        files.retain(|file| file.is_file() && !file.file_name().is_some_and(is_hidden));
        // Gzipped JSON in a directory is mostly a trace, and counts only if it is named.
        files.retain(|file| !is_gzipped(file) || kind(file) != Some(Kind::Json));
        files.sort();
        let Self { files, warnings } = Self::among(files);
        if files.is_empty() {
            return Err(Error::input(directory, "has no .pt, .safetensors or .json file of load"));
        }
        self.files.extend(files);
        self.warnings.extend(warnings);
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    TrtllmRank,
    Torch,
    Safetensors,
    Json,
}

fn kind(file: &Path) -> Option<Kind> {
    match file.extension()?.to_ascii_lowercase().to_str()? {
        "gz" => kind(&file.with_extension("")),
        _ if trtllm::is_rank_file(file) => Some(Kind::TrtllmRank),
        "pt" => Some(Kind::Torch),
        "safetensors" => Some(Kind::Safetensors),
        "json" => Some(Kind::Json),
        _ => None,
    }
}

fn is_gzipped(file: &Path) -> bool {
    file.extension().is_some_and(|it| it.eq_ignore_ascii_case("gz"))
}

fn starts_with(file: &Path, starts: &[&[u8]]) -> bool {
    first_bytes(file).is_ok_and(|found| starts.iter().any(|start| found.starts_with(start)))
}

fn has_same_bytes(one: &Path, other: &Path) -> bool {
    let len = |file| fs::metadata(file).map(|found| found.len()).ok();
    len(one) == len(other) && fs::read(one).ok() == fs::read(other).ok()
}

fn keep_distinct(files: &mut Vec<PathBuf>) {
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(FileId::of(file)));
}

/// Which of several sums is the total of the others. Of two equal ones, it is the newer.
fn total_of_the_others(sums: &[PathBuf]) -> Option<usize> {
    let read = |files: &[PathBuf]| sum(files.to_vec(), None).ok().map(|found| found.load);
    let all = read(Some(sums).filter(|sums| sums.len() > 1)?)?;
    // Fractions round differently in another order.
    let is_half = |(part, whole): (&f64, &f64)| (2.0 * part - whole).abs() <= 1e-12 * whole;
    let is_total = |&at: &usize| {
        read(&sums[at..=at])
            .is_some_and(|load| load.rows().flatten().zip(all.rows().flatten()).all(is_half))
    };
    let modified = |&at: &usize| fs::metadata(&sums[at]).and_then(|found| found.modified()).ok();
    (0..sums.len()).filter(is_total).max_by_key(modified)
}
