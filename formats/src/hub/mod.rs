//! Files of a model on the Hugging Face hub, fetched as huggingface_hub fetches them.

mod cache;
mod client;
mod content;
mod id;
mod settings;
mod url;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::checkpoint::{CONFIG, Source};
use crate::{Error, Result};
use cache::Cache;
use client::{Client, Fault, Metadata};
pub(crate) use id::ModelId;
use settings::Settings;

/// The directory that has the revision's files, as far as the cache knows.
pub(crate) fn cached_snapshot(id: &ModelId) -> Option<PathBuf> {
    let cache = Cache::new(Settings::from_env().cache?, id);
    cache.commit(id).map(|commit| cache.snapshot(&commit))
}

/// One commit of a model.
pub(crate) struct Repository {
    id: ModelId,
    cache: Cache,
    commit: String,
    link: Link,
}

enum Link {
    Online(Client),
    /// This variable is set.
    Offline(&'static str),
    Unreachable(String),
}

impl Repository {
    /// Finds the revision's commit: the hub's, or the cached one if the hub is out of reach.
    pub fn open(id: ModelId) -> Result<Self> {
        let (settings, name) = (Settings::from_env(), &id.name);
        let root = settings.cache.clone().ok_or_else(|| {
            Error::input(name, "no such directory, and no cache to download into; set HF_HOME")
        })?;
        let cache = Cache::new(root, &id);
        let cached = cache.commit(&id);
        if let Some(variable) = settings.offline {
            let commit = cached.ok_or_else(|| {
                let what = format!("a model in the hub's cache at revision {}", id.revision);
                Error::input(name, format!("no such directory, nor {what} ({variable} is set)"))
            })?;
            return Ok(Self { id, cache, commit, link: Link::Offline(variable) });
        }
        let client = Client::new(settings);
        let config = || client.metadata(name, &id.revision, CONFIG);
        let endpoint = &client.settings.endpoint;
        let config = match cached {
            Some(commit) if id.is_pinned() => {
                return Ok(Self { id, cache, commit, link: Link::Online(client) });
            }
            Some(commit) => match config() {
                Ok(config) if config.commit == commit => {
                    return Ok(Self { id, cache, commit, link: Link::Online(client) });
                }
                found @ (Ok(_) | Err(Fault::NoRevision)) => found,
                Err(fault) => {
                    let link = Link::Unreachable(format!("{endpoint}: {fault}"));
                    return Ok(Self { id, cache, commit, link });
                }
            },
            None => client.patiently(config),
        };
        let config = config.map_err(|fault| unavailable(&id, endpoint, &fault))?;
        let (commit, stored) = (config.commit.clone(), cache.store(&client, CONFIG, &config));
        let named = stored.and_then(|_| match id.revision == commit {
            true => Ok(()),
            false => Ok(cache.set_commit(&id.revision, &commit)?),
        });
        let repository = Self { id, cache, commit, link: Link::Online(client) };
        named.map_err(|fault| repository.error(CONFIG, fault))?;
        Ok(repository)
    }

    /// Asks by the revision, which every mirror serves, and by the commit if that has moved on.
    fn metadata(&self, client: &Client, file: &str) -> Result<Metadata, Fault> {
        let at = |revision| client.patiently(|| client.metadata(&self.id.name, revision, file));
        match at(&self.id.revision)? {
            found if found.commit == self.commit => Ok(found),
            _ => at(&self.commit),
        }
    }

    fn error(&self, file: &str, fault: Fault) -> Error {
        match fault {
            Fault::Disk(cause) => Error::unwritable(&self.cache.root, cause),
            Fault::Refused(_) => Error::input(
                &self.id.name,
                format!("the hub refuses {file} ({fault}); a gated model needs HF_TOKEN"),
            ),
            _ => self.failed(format!("cannot download {file}: {fault}")),
        }
    }

    fn failed(&self, reason: String) -> Error {
        Error::Download { model: self.id.name.clone(), reason }
    }
}

fn unavailable(ModelId { name, revision }: &ModelId, endpoint: &str, fault: &Fault) -> Error {
    match fault {
        Fault::NoRevision => {
            Error::input(name, format!("has no revision {revision} on {endpoint}"))
        }
        Fault::Refused(_) => Error::input(
            name,
            format!(
                "no such directory, and {endpoint} has no such model ({fault}); \
                 a gated or private one needs HF_TOKEN"
            ),
        ),
        _ => Error::Download {
            model: name.clone(),
            reason: format!(
                "no such directory, and cannot ask {endpoint} for a model of that id: {fault}"
            ),
        },
    }
}

impl Source for Repository {
    fn name(&self) -> &Path {
        Path::new(&self.id.name)
    }

    fn at_hand(&self, file: &str) -> Option<PathBuf> {
        self.cache.snapshot(&self.commit).at_hand(file)
    }

    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let (None, Link::Online(client)) = (self.at_hand(file), &self.link) else {
            return Ok(self.at_hand(file));
        };
        match self.metadata(client, file) {
            Err(Fault::Refused(404)) => Ok(None),
            found => found
                .and_then(|metadata| self.cache.store(client, file, &metadata).map(Some))
                .map_err(|fault| self.error(file, fault)),
        }
    }

    fn missing(&self, what: &str) -> Error {
        match &self.link {
            Link::Online(_) => Error::input(self.name(), format!("has no {what}")),
            Link::Offline(variable) => {
                Error::input(self.name(), format!("{variable} is set, and the cache has no {what}"))
            }
            Link::Unreachable(why) => self.failed(format!("the cache has no {what}, and {why}")),
        }
    }
}

/// Leaves out the token.
impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, commit, .. } = self;
        f.debug_struct("Repository").field("id", id).field("commit", commit).finish_non_exhaustive()
    }
}
