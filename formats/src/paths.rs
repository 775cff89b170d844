//! What a path leads to, however it is spelt.

use std::fs;
use std::iter::successors;
use std::path::{Component, Path, PathBuf};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Equal for all names of one file, through symbolic and hard links.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileId {
    /// The device and the inode.
    Inode(u64, u64),
    /// Where the file would be, if it does not exist.
    Place(PathBuf),
}

impl FileId {
    /// The file that `path` names.
    pub fn of(path: &Path) -> Self {
        #[cfg(unix)]
        if let Ok(found) = fs::metadata(path) {
            use std::os::unix::fs::MetadataExt;
            return Self::Inode(found.dev(), found.ino());
        }
        Self::Place(destination(path))
    }
}

/// `path`, and then each link's target in turn. All are absolute, with no link among their
/// directories. The last need not exist.
pub(crate) fn hops(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(located(&link.parent()?.join(fs::read_link(link).ok()?)));
    successors(Some(located(path)), next).take(MAX_LINKS + 1)
}

/// The last of the [`hops`].
pub(crate) fn destination(path: &Path) -> PathBuf {
    hops(path).last().unwrap_or_default()
}

/// `path` with its directories resolved, as far as they exist.
fn located(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let mut found = PathBuf::new();
    for part in path.components() {
        found = fs::canonicalize(&found).unwrap_or(found);
        match part {
            Component::ParentDir => _ = found.pop(),
            _ => found.push(part),
        }
    }
    found
}
