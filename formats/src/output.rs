//! Writing a file without harming what is there.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::paths::{destination, hops};
use crate::{Error, Result, Tensor, tensor_file};

/// A file that will appear whole or not at all. If writing fails, an older file stays as it was.
///
/// A device, a pipe or an open descriptor, such as `/dev/stdout`, is written through instead.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    target: Target,
}

#[derive(Debug, PartialEq)]
enum Target {
    /// What a rename replaces.
    File(PathBuf),
    /// A device or a pipe.
    Stream,
    /// Whatever this process has open under that number.
    Descriptor(u32),
}

impl OutputFile {
    /// Checks that `path` can be written, so that a mistake shows before the work. It leaves
    /// nothing on disk. A write-protected file is refused, and so is one in the Hugging Face cache.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let target = match fs::metadata(path) {
            Ok(found) if !found.is_dir() => match descriptor(path) {
                Some(number) => Target::Descriptor(number),
                None if found.is_file() => Target::File(destination(path)),
                None => Target::Stream,
            },
            Err(_) if names_a_file(path) => Target::File(destination(path)),
            _ => return Err(Error::input(path, "names a directory, not a file to write")),
        };
        if let Target::File(target) = &target {
            check_replaceable(path, target)?;
        }
        Ok(Self { path: path.to_owned(), target })
    }

    /// For the command: whether writing replaces or creates a file.
    #[doc(hidden)]
    pub fn is_plain(&self) -> bool {
        matches!(self.target, Target::File(_))
    }

    /// For the command: whether the path is a name of standard output.
    #[doc(hidden)]
    pub fn is_stdout(&self) -> bool {
        self.target == Target::Descriptor(1)
    }

    pub(crate) fn error(&self, reason: impl ToString) -> Error {
        Error::input(&self.path, reason)
    }

    /// For the command: writes `tensors` as a safetensors file.
    #[doc(hidden)]
    pub fn write_tensors(self, tensors: &[(&str, &Tensor)]) -> Result<()> {
        self.write(|file| tensor_file::write(file, tensors))
    }

    /// For the command: writes whatever `content` writes.
    #[doc(hidden)]
    pub fn write(self, content: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let fill = |file: &File| {
            let mut buffered = BufWriter::new(file);
            content(&mut buffered).and_then(|()| buffered.flush())
        };
        let written = match &self.target {
            Target::Stream => {
                OpenOptions::new().write(true).open(&self.path).and_then(|file| fill(&file))
            }
            Target::Descriptor(number) => reopen(*number, &self.path).and_then(|file| fill(&file)),
            Target::File(target) => sibling(target).and_then(|draft| {
                fill(draft.as_file())?;
                if let Ok(old) = fs::metadata(target) {
                    draft.as_file().set_permissions(old.permissions())?;
                }
                draft.as_file().sync_all()?;
                draft.persist(target).map(drop).map_err(|failure| failure.error)
            }),
        };
        written.map_err(|cause| Error::unwritable(&self.path, cause))
    }
}

/// A rename asks only for the directory's permission, so the file's is checked here.
fn check_replaceable(path: &Path, target: &Path) -> Result<()> {
    let refuse = |reason| Err(Error::input(path, reason));
    let is_denied = |cause: io::Error| cause.kind() == ErrorKind::PermissionDenied;
    if hops(path).any(|hop| is_in_hub_cache(&hop)) {
        return refuse("is in the Hugging Face cache, which other programs trust; write elsewhere");
    } else if target.is_symlink() {
        return refuse("is a symbolic link that leads in a circle");
    } else if let Ok(old) = fs::metadata(target)
        && (old.permissions().readonly()
            || OpenOptions::new().write(true).open(target).is_err_and(is_denied))
    {
        return refuse("is write-protected");
    }
    match sibling(target).map_err(|cause| cause.kind()) {
        Ok(_) => Ok(()),
        Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            refuse("cannot be written, since its directory does not exist")
        }
        // tempfile's own message names the temporary file.
        Err(kind) => Err(Error::unwritable(path, kind.into())),
    }
}

/// Goes by the layout, since a cache can be anywhere.
fn is_in_hub_cache(path: &Path) -> bool {
    let names: Vec<_> = path.iter().map(|name| name.to_string_lossy()).collect();
    names.array_windows().any(|[model, part]| {
        model.starts_with("models--") && matches!(&**part, "blobs" | "refs" | "snapshots")
    })
}

/// The descriptor that `path` names, as `/dev/stdout` and `/proc/self/fd/1` do.
fn descriptor(path: &Path) -> Option<u32> {
    let descriptors = fs::canonicalize("/dev/fd").ok()?;
    hops(path).find_map(|hop| hop.strip_prefix(&descriptors).ok()?.to_str()?.parse().ok())
}

fn reopen(descriptor: u32, path: &Path) -> io::Result<File> {
    #[cfg(unix)]
    use std::os::fd::AsFd;
    match descriptor {
        // A duplicate shares its position with what the process prints.
        #[cfg(unix)]
        1 => io::stdout().flush().and(io::stdout().as_fd().try_clone_to_owned()).map(File::from),
        #[cfg(unix)]
        2 => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => OpenOptions::new().append(true).open(path),
    }
}

fn names_a_file(path: &Path) -> bool {
    path.file_name().is_some() && !path.to_string_lossy().ends_with(std::path::is_separator)
}

/// A temporary file in the same directory, since a rename cannot cross file systems.
fn sibling(target: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    builder.prefix(".moeity-").tempfile_in(target.parent().unwrap_or(target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("out");
        fs::write(&path, "old").unwrap();
        let failed = OutputFile::new(&path).unwrap().write(|file| {
            file.write_all(&[0; 100_000])?;
            Err(ErrorKind::StorageFull.into())
        });
        assert!(matches!(failed, Err(Error::Write { .. })));
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
