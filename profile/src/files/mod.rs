//! Traces on disk: PyTorch's Chrome JSON, RPD's SQLite, and rocprofv3's output.

#[cfg(feature = "rpd")]
pub(crate) mod database;
mod details;
pub(crate) mod events;
mod json;
mod open;
mod restore;
pub(crate) mod rocprof;
#[cfg(feature = "rpd")]
mod rpd;

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub(crate) use details::{Details, Header, own_times};
use flate2::Compression;
use flate2::write::GzEncoder;
use moeity_core::Recording;
pub(crate) use open::{Opened, open, unpacked, unreadable};
use tempfile::NamedTempFile;

use crate::trace::printable;
use crate::{Span, Trace};

/// Of what our JSON has beyond PyTorch's. A file without the key is of version 1.
const VERSION: u64 = 1;
const VERSION_KEY: &str = "moeity_trace_version";
const NCCL_PREFIX: &str = "ncclKernel_";
/// The host's process and thread are this plus the rank. The device's number is the rank.
const HOST: usize = 10_000;

/// Why a file could not be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its fields")]
pub enum FileError {
    /// The file is missing, damaged or of no use.
    #[error("{} {reason}", path.display())]
    #[non_exhaustive]
    Input {
        path: PathBuf,
        reason: String,
        /// For the command: whether it is whole, but has no work or is at odds with an earlier
        /// trace, as what another run left in a directory is.
        #[doc(hidden)]
        is_leftover: bool,
    },

    /// The file is of another kind.
    #[error("{} is not a trace: {reason}", path.display())]
    #[non_exhaustive]
    Foreign { path: PathBuf, reason: String },

    /// Writing the file failed.
    #[error("cannot write {}: {reason}", path.display())]
    #[non_exhaustive]
    Write { path: PathBuf, reason: String },
}

impl FileError {
    /// The reason may quote the file, so it is made safe for a terminal.
    pub(crate) fn input(path: &Path, reason: impl ToString) -> Self {
        let reason = printable(&reason.to_string());
        Self::Input { path: path.to_owned(), reason, is_leftover: false }
    }

    pub(crate) fn leftover(path: &Path, reason: &str) -> Self {
        Self::Input { path: path.to_owned(), reason: printable(reason), is_leftover: true }
    }

    pub(crate) fn damaged(path: &Path, reason: String) -> Self {
        Self::input(path, format!("cannot be analysed: {reason}"))
    }

    pub(crate) fn foreign(path: &Path, reason: impl ToString) -> Self {
        Self::Foreign { path: path.to_owned(), reason: printable(&reason.to_string()) }
    }

    fn write(path: &Path, reason: impl ToString) -> Self {
        Self::Write { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// A trace file that will appear whole or not at all. A name that ends in `.rpd` makes it RPD's
/// SQLite, `.gz` gzipped Chrome JSON, and any other plain Chrome JSON.
#[derive(Clone, Debug)]
#[must_use]
pub struct TraceFile {
    path: PathBuf,
    style: Style,
}

/// What the writers add for other tools.
#[derive(Clone, Debug, Default)]
struct Style {
    nccl_names: bool,
    /// `[ranks, ranks]`: rows from each rank to each.
    traffic: Vec<u64>,
}

impl TraceFile {
    /// Checks that `path` can be written, so that a mistake shows before the work.
    pub fn new(path: impl Into<PathBuf>) -> Result<Self, FileError> {
        let file = Self { path: path.into(), style: Style::default() };
        let path = &file.path;
        if path.file_name().is_none() || fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            return Err(FileError::input(path, "is not a plain file to write"));
        } else if fs::metadata(path).is_ok_and(|found| found.permissions().readonly()) {
            return Err(FileError::input(path, "is write-protected"));
        } else if file.has_extension("rpd") && !cfg!(feature = "rpd") {
            return Err(FileError::input(path, "needs a build with the feature `rpd`"));
        }
        file.draft().map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                FileError::input(path, "cannot be written, since its directory does not exist")
            }
            kind => FileError::write(path, kind),
        })?;
        Ok(file)
    }

    /// `rank<N>_trace.json`, with `.gz` if asked, in a directory that is created if need be.
    pub fn for_rank(
        directory: impl AsRef<Path>,
        rank: usize,
        gzip: bool,
    ) -> Result<Self, FileError> {
        let directory = directory.as_ref();
        fs::create_dir_all(directory).map_err(|cause| {
            FileError::input(directory, format!("cannot be a directory: {cause}"))
        })?;
        Self::new(directory.join(format!("rank{rank}_trace.json{}", if gzip { ".gz" } else { "" })))
    }

    /// Starts the names of communication with `ncclKernel_`. Holistic Trace Analysis and TraceLens
    /// know it by nothing else.
    pub fn nccl_names(mut self) -> Self {
        self.style.nccl_names = true;
        self
    }

    /// Gives collectives their split sizes, in the proportions of a recording of all ranks.
    pub fn traffic(mut self, recording: &Recording) -> Self {
        self.style.traffic = recording.traffic.clone();
        self
    }

    /// Writes one rank, or several merged. [`align`](crate::align) them first.
    pub fn write(self, traces: &[Trace]) -> Result<(), FileError> {
        let whole = || {
            let draft = self.draft()?;
            self.fill(&draft, traces)?;
            draft.as_file().sync_all()?;
            draft.persist(self.target()).map(drop).map_err(|failure| failure.error)
        };
        whole().map_err(|cause| FileError::write(&self.path, cause))
    }

    /// Reads back each rank of a JSON file that moeity wrote.
    pub fn read(path: impl AsRef<Path>) -> Result<Vec<Trace>, FileError> {
        let path = path.as_ref();
        match open(path)? {
            Opened::Json(reader) => restore::traces(path, reader),
            #[cfg(feature = "rpd")]
            _ => Err(FileError::input(path, "is not moeity's JSON, so it can only be analysed")),
        }
    }

    fn fill(&self, draft: &NamedTempFile, traces: &[Trace]) -> io::Result<()> {
        #[cfg(feature = "rpd")]
        if self.has_extension("rpd") {
            return rpd::write(draft.path(), traces, &self.style).map_err(io::Error::other);
        }
        if self.has_extension("gz") {
            let mut out = BufWriter::new(GzEncoder::new(draft.as_file(), Compression::fast()));
            json::write(&mut out, traces, &self.style)?;
            return out.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop);
        }
        let mut out = BufWriter::new(draft.as_file());
        json::write(&mut out, traces, &self.style).and_then(|()| out.flush())
    }

    fn has_extension(&self, extension: &str) -> bool {
        self.path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
    }

    /// The file that a link leads to, since a rename would replace the link itself.
    fn target(&self) -> PathBuf {
        fs::canonicalize(&self.path).unwrap_or_else(|_| self.path.clone())
    }

    /// A temporary file in the same directory, since a rename cannot cross file systems.
    fn draft(&self) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let target = self.target();
        let directory = target.parent().filter(|parent| !parent.as_os_str().is_empty());
        builder.prefix(".moeity-").tempfile_in(directory.unwrap_or(Path::new(".")))
    }
}

impl Trace {
    /// The trace as Chrome JSON, to send it to the rank that writes the files.
    pub fn to_json(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        json::write(&mut bytes, std::slice::from_ref(self), &Style::default())
            .expect("memory takes every write");
        bytes
    }

    /// Reads what [`Self::to_json`] gave.
    pub fn from_json(bytes: &[u8]) -> Result<Self, FileError> {
        let path = Path::new("the JSON");
        let [trace] = <[_; 1]>::try_from(restore::traces(path, bytes)?)
            .map_err(|all| FileError::input(path, format!("has {} ranks, not one", all.len())))?;
        Ok(trace)
    }
}

impl Style {
    fn kernel_name(&self, span: &Span) -> String {
        let is_renamed = self.nccl_names && span.activity.is_communication();
        format!("{}{}", if is_renamed { NCCL_PREFIX } else { "" }, span.tag)
    }
}

/// The midnight before the first step. Ranks that write their own files agree on it, and times
/// since then keep their nanoseconds in a double.
fn base_ns(traces: &[Trace]) -> u64 {
    const DAY: u64 = 86_400_000_000_000;
    let steps = traces.iter().flat_map(|trace| &trace.steps);
    steps.map(|step| step.time.start.min(step.queued.start)).min().unwrap_or(0) / DAY * DAY
}

/// Whether the span at `index` has none inside it. Only those are kernels, so kernels never overlap.
fn is_leaf(spans: &[Span], index: usize) -> bool {
    spans.get(index + 1).is_none_or(|next| next.depth <= spans[index].depth)
}
