use std::io;
use std::path::{Path, PathBuf};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Continues a sentence that starts with a file's name.
pub(crate) type Reason = String;

/// What went wrong, and with which file or model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    /// A file or a model is missing, unreadable or not what it should be.
    #[error("{}: {reason}", path.display())]
    #[non_exhaustive]
    Input { path: PathBuf, reason: String },

    /// Writing a file failed.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write { path: PathBuf, cause: io::Error },

    /// The network or the hub failed; another try may succeed.
    #[error("{model}: {reason}")]
    #[non_exhaustive]
    Download { model: String, reason: String },
}

impl Error {
    pub(crate) fn input(path: impl AsRef<Path>, reason: impl ToString) -> Self {
        Self::Input { path: path.as_ref().to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn unreadable(path: &Path, cause: &io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::NotFound => Self::input(path, "no such file"),
            _ => Self::input(path, format!("cannot be read: {cause}")),
        }
    }

    pub(crate) fn unwritable(path: &Path, cause: io::Error) -> Self {
        Self::Write { path: path.to_owned(), cause }
    }
}

/// What a file is, if its first bytes show that it is something people often have instead.
pub(crate) fn impostor(start: &[u8]) -> Option<&'static str> {
    let is = |magic: &[u8]| start.starts_with(magic);
    Some(match start {
        [] => "is empty",
        _ if is(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        _ if is(b"<!") || is(b"<html") => "is a web page, not the raw file",
        _ if is(b"PK\x03\x04") => "is a zip archive, such as torch.save writes",
        _ if is(b"GGUF") => "is a GGUF file",
        _ if is(b"\x93NUMPY") => "is a NumPy array",
        _ if is(b"\x1f\x8b\x08") => "is compressed with gzip",
        _ => return None,
    })
}
