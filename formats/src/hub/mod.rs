//! Files of a model on the Hugging Face hub, in the cache that the hub's own tools share.

mod client;
mod settings;

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use hf_hub::{Cache, CacheRepo, Repo};

use crate::checkpoint::Source;
use crate::{Error, Result};
use client::{Client, Fault, Metadata};
use settings::Settings;

const CONFIG: &str = "config.json";

/// The hub id that `name` stands for: `owner/model`, unless `owner` is a directory here, in which
/// case it is more likely a mistyped path. `hf://owner/model` is always an id.
pub(crate) fn id(name: &Path) -> Option<&str> {
    let name = name.to_str()?;
    let explicit = name.strip_prefix("hf://");
    let id = explicit.unwrap_or(name);
    let is_word = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let (owner, model) = id.split_once('/')?;
    let is_local = explicit.is_none() && Path::new(owner).is_dir();
    (is_word(owner) && is_word(model) && !is_local).then_some(id)
}

/// One commit of a model.
pub(crate) struct Repository {
    id: String,
    root: PathBuf,
    /// Holds this commit's files, as links to blobs.
    snapshot: PathBuf,
    link: Link,
}

enum Link {
    Online {
        client: Client,
        commit: String,
    },
    /// `HF_HUB_OFFLINE` is set.
    Offline,
    Unreachable(String),
}

impl Repository {
    /// Finds the commit of the main branch: the hub's, or the cached one if the hub is out of reach.
    pub fn open(id: &str) -> Result<Self> {
        let settings = Settings::from_env();
        let root = settings.cache.clone().ok_or_else(|| {
            Error::input(id, "no such directory, and no cache to download into; set HF_HOME")
        })?;
        let cache = Cache::new(root.clone()).model(id.to_owned());
        let repository = |snapshot, link| Self { id: id.to_owned(), root, snapshot, link };
        let cached = cache.get(CONFIG).and_then(|config| Some(config.parent()?.to_owned()));
        if settings.is_offline {
            let reason =
                "no such directory, nor a model in the hub's cache (HF_HUB_OFFLINE is set)";
            return Ok(repository(cached.ok_or_else(|| Error::input(id, reason))?, Link::Offline));
        }
        let client = Client::new(settings);
        let endpoint = &client.settings.endpoint;
        match (client.metadata(id, CONFIG), cached) {
            (Ok(metadata), cached) => {
                let snapshot = cache.pointer_path(&metadata.commit);
                let is_current = cached.as_ref() == Some(&snapshot);
                let repository =
                    repository(snapshot, Link::Online { client, commit: metadata.commit.clone() });
                if !is_current {
                    repository.adopt(&cache, &metadata)?;
                }
                Ok(repository)
            }
            (Err(fault), Some(snapshot)) => {
                Ok(repository(snapshot, Link::Unreachable(format!("{endpoint}: {fault}"))))
            }
            (Err(fault @ Fault::Refused(_)), None) => Err(Error::input(
                id,
                format!(
                    "no such directory, and {endpoint} has no such model ({fault}); \
                     a gated or private one needs HF_TOKEN"
                ),
            )),
            (Err(fault), None) => Err(Error::Download {
                model: id.to_owned(),
                reason: format!(
                    "no such directory, and cannot ask {endpoint} for a model of that id: {fault}"
                ),
            }),
        }
    }

    /// Makes this commit the cache's main branch.
    fn adopt(&self, cache: &CacheRepo, config: &Metadata) -> Result<()> {
        if let Link::Online { client, .. } = &self.link {
            self.store(client, CONFIG, config).map_err(|fault| self.error(CONFIG, fault))?;
        }
        cache.create_ref(&config.commit).map_err(|cause| Error::unwritable(&self.root, cause))
    }

    fn store(&self, client: &Client, file: &str, metadata: &Metadata) -> Result<PathBuf, Fault> {
        let (folder, etag) = (Repo::model(self.id.clone()).folder_name(), &metadata.etag);
        let blob = self.root.join(&folder).join("blobs").join(etag);
        let lock = self.root.join(".locks").join(&folder).join(format!("{etag}.lock"));
        // Whoever holds the lock downloads, and the others then find the blob.
        let lock = append_to(&lock).map_err(Fault::Disk)?;
        match lock.lock() {
            Err(cause) if cause.kind() != ErrorKind::Unsupported => return Err(Fault::Disk(cause)),
            _ => {}
        }
        if !blob.exists() {
            let part = blob.with_extension("incomplete");
            client.download(file, metadata, &append_to(&part).map_err(Fault::Disk)?)?;
            fs::rename(&part, &blob).map_err(Fault::Disk)?;
        }
        let pointer = self.snapshot.join(file);
        if !pointer.exists() {
            let depth = Path::new(file).components().filter(|part| part.as_os_str() != ".").count();
            let relative = Path::new(&"../".repeat(depth + 1)).join("blobs").join(etag);
            link(&blob, &relative, &pointer).map_err(Fault::Disk)?;
        }
        Ok(pointer)
    }

    fn error(&self, file: &str, fault: Fault) -> Error {
        match fault {
            Fault::Disk(cause) => Error::unwritable(&self.root, cause),
            Fault::Refused(_) => Error::input(
                &self.id,
                format!("the hub refuses {file} ({fault}); a gated model needs HF_TOKEN"),
            ),
            Fault::Network(_) => self.failed(format!("cannot download {file}: {fault}")),
        }
    }

    fn failed(&self, reason: String) -> Error {
        Error::Download { model: self.id.clone(), reason }
    }
}

impl Source for Repository {
    fn name(&self) -> &Path {
        Path::new(&self.id)
    }

    fn at_hand(&self, file: &str) -> Option<PathBuf> {
        self.snapshot.at_hand(file)
    }

    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let (None, Link::Online { client, commit }) = (self.at_hand(file), &self.link) else {
            return Ok(self.at_hand(file));
        };
        match client.metadata(&self.id, file) {
            Err(Fault::Refused(404)) => Ok(None),
            Ok(metadata) if metadata.commit != *commit => {
                Err(self.failed("the model changed during the download; try again".to_owned()))
            }
            found => found
                .and_then(|metadata| self.store(client, file, &metadata).map(Some))
                .map_err(|fault| self.error(file, fault)),
        }
    }

    fn missing(&self, what: &str) -> Error {
        match &self.link {
            Link::Online { .. } => Error::input(&self.id, format!("has no {what}")),
            Link::Offline => Error::input(
                &self.id,
                format!("HF_HUB_OFFLINE is set, and the cache has no {what}"),
            ),
            Link::Unreachable(why) => self.failed(format!("the cache has no {what}, and {why}")),
        }
    }
}

/// Leaves out the token.
impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Repository").field("snapshot", &self.snapshot).finish_non_exhaustive()
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    OpenOptions::new().create(true).append(true).open(path)
}

fn link(blob: &Path, relative: &Path, pointer: &Path) -> io::Result<()> {
    pointer.parent().map_or(Ok(()), fs::create_dir_all)?;
    // A link whose blob was deleted may be in the way.
    let _ = fs::remove_file(pointer);
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(relative, pointer);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(relative, pointer);
    // Where there are no links, the hub's tools move the file too.
    linked.or_else(|_| fs::rename(blob, pointer))
}
