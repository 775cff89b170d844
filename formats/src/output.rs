use std::fs::{self, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result, Tensor, tensor_file};

/// A file that will appear whole or not at all. If writing fails, an older file stays as it was.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    /// What a rename replaces. `None` for a device or a pipe, which is written in place.
    target: Option<PathBuf>,
}

impl OutputFile {
    /// Checks that `path` can be written, so that a mistake shows before the work. It leaves
    /// nothing on disk.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let target = match fs::metadata(path) {
            Ok(found) if found.is_file() => {
                Some(fs::canonicalize(path).map_err(|cause| Error::unwritable(path, cause))?)
            }
            Ok(found) if !found.is_dir() => None,
            Err(_) if names_a_file(path) => Some(path.to_owned()),
            _ => return Err(Error::input(path, "names a directory, not a file to write")),
        };
        if let Some(Err(cause)) = target.as_deref().map(sibling) {
            return Err(match cause.kind() {
                ErrorKind::NotFound | ErrorKind::NotADirectory => {
                    Error::input(path, "cannot be written, since its directory does not exist")
                }
                // tempfile's own message names the temporary file.
                kind => Error::unwritable(path, kind.into()),
            });
        }
        Ok(Self { path: path.to_owned(), target })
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
        let fill = |file: &fs::File| {
            let mut buffered = BufWriter::new(file);
            content(&mut buffered).and_then(|()| buffered.flush())
        };
        let written = match &self.target {
            None => OpenOptions::new().write(true).open(&self.path).and_then(|file| fill(&file)),
            Some(target) => sibling(target).and_then(|draft| {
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

fn names_a_file(path: &Path) -> bool {
    path.file_name().is_some() && !path.to_string_lossy().ends_with(std::path::is_separator)
}

/// A temporary file in the same directory, since a rename cannot cross file systems.
fn sibling(target: &Path) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    let directory = target.parent().filter(|parent| !parent.as_os_str().is_empty());
    builder.prefix(".moeity-").tempfile_in(directory.unwrap_or(Path::new(".")))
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
