//! One model's folder in the cache that the hub's own tools share.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use super::client::{Client, Fault, Metadata};
use super::content;
use super::id::ModelId;
use crate::checkpoint::CONFIG;

const INCOMPLETE: &str = ".incomplete";

pub(super) struct Cache {
    pub root: PathBuf,
    folder: String,
}

impl Cache {
    pub fn new(root: PathBuf, id: &ModelId) -> Self {
        Self { root, folder: format!("models--{}", id.name.replace('/', "--")) }
    }

    /// Holds a commit's files, as links to blobs.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path("snapshots").join(commit)
    }

    /// The commit that the revision last stood for, if its config is here.
    pub fn commit(&self, id: &ModelId) -> Option<String> {
        let commit = match id.is_pinned() {
            true => id.revision.clone(),
            false => fs::read_to_string(self.path("refs").join(&id.revision)).ok()?,
        };
        self.snapshot(&commit).join(CONFIG).exists().then_some(commit)
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.path("refs").join(revision);
        let draft = draft(&path, ".tmp")?;
        fs::write(&draft, commit)?;
        Ok(draft.persist(path).map(drop)?)
    }

    /// Downloads the file, unless its content is here, and returns its path in the snapshot.
    pub fn store(
        &self,
        client: &Client,
        file: &str,
        metadata: &Metadata,
    ) -> Result<PathBuf, Fault> {
        let Metadata { commit, etag, .. } = metadata;
        let (blob, pointer) = (self.path("blobs").join(etag), self.snapshot(commit).join(file));
        // Whoever holds the lock downloads, and the others then find the blob. Where locks do not
        // work, each downloads to a file of its own.
        let lock = self.root.join(".locks").join(&self.folder).join(format!("{etag}.lock"));
        let _lock = (!pointer.exists()).then(|| locked(&lock));
        if !pointer.exists() {
            if !blob.exists() {
                download(client, file, metadata, &blob)?;
            }
            let depth = Path::new(file).components().filter(|part| part.as_os_str() != ".").count();
            link(&blob, &Path::new(&"../".repeat(depth + 1)).join("blobs").join(etag), &pointer)?;
        }
        Ok(pointer)
    }

    fn path(&self, part: &str) -> PathBuf {
        self.root.join(&self.folder).join(part)
    }
}

/// Only bytes with the announced hash become the `blob`. What a failed download got stays for the next.
fn download(client: &Client, file: &str, metadata: &Metadata, blob: &Path) -> Result<(), Fault> {
    let earlier = unfinished(blob, &metadata.etag);
    let part = draft(blob, INCOMPLETE)?;
    // It is copied, since its writer may still be at work.
    if let Some(Ok(mut longest)) = earlier.first().map(File::open) {
        io::copy(&mut longest, &mut part.as_file())?;
    }
    let attempt = || {
        client.download(file, metadata, part.as_file())?;
        let is_right = content::matches(part.path(), &metadata.etag)?;
        if is_right {
            Ok(())
        } else {
            Err(part.as_file().set_len(0).map_or_else(Fault::Disk, |()| Fault::Corrupt))
        }
    };
    let done = match attempt() {
        Err(Fault::Corrupt) => attempt(),
        done => done,
    };
    match &done {
        // Whoever finishes first removes the others' files.
        _ if blob.exists() => return Ok(()),
        Ok(()) => drop(part.persist(blob).map_err(io::Error::from)?),
        Err(_) if part.as_file().metadata()?.len() > 0 => _ = part.keep(),
        Err(_) => {}
    }
    earlier.iter().for_each(|path| _ = fs::remove_file(path));
    done
}

/// The starts of `blob` that earlier downloads left, longest first.
fn unfinished(blob: &Path, etag: &str) -> Vec<PathBuf> {
    let is_start = |name: &str| {
        let middle = name.strip_prefix(etag).and_then(|rest| rest.strip_suffix(INCOMPLETE));
        middle.is_some_and(|it| it.is_empty() || it.starts_with(".moeity-"))
    };
    let entries = fs::read_dir(blob.with_file_name("")).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter(|it| is_start(&it.file_name().to_string_lossy())).collect();
    found.sort_by_cached_key(|it| std::cmp::Reverse(it.metadata().map_or(0, |found| found.len())));
    found.iter().map(fs::DirEntry::path).collect()
}

/// A new file beside `path` and named after it, open for appending, with the usual permissions.
fn draft(path: &Path, suffix: &str) -> io::Result<NamedTempFile> {
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push(".moeity-");
    let create = |path: &Path| OpenOptions::new().append(true).create_new(true).open(path);
    Builder::new().prefix(&prefix).suffix(suffix).make_in(directory_of(path)?, create)
}

fn locked(path: &Path) -> io::Result<File> {
    directory_of(path)?;
    let file = OpenOptions::new().create(true).append(true).open(path)?;
    file.lock().map(|()| file)
}

/// Creates it if need be.
fn directory_of(path: &Path) -> io::Result<&Path> {
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).map(|()| directory)
}

fn link(blob: &Path, relative: &Path, pointer: &Path) -> io::Result<()> {
    directory_of(pointer)?;
    // A link whose blob was deleted may be in the way.
    if !pointer.exists() {
        let _ = fs::remove_file(pointer);
    }
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(relative, pointer);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(relative, pointer);
    match linked {
        // Where there are no links, the hub's tools move the file too.
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => fs::rename(blob, pointer),
        _ => Ok(()),
    }
}
