//! GGUF files, whole or split. They are mapped, so only the header and the tensors in use are read.

mod architectures;
mod block;
mod config;
mod header;
mod types;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::tensor::Storage;
use crate::tensor_file::map;
use crate::{Error, ModelConfig, Result};
use header::{Entry, Header};

/// By its name, or else by its first bytes, since Ollama's files are named by their hash.
pub(crate) fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    if path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) {
        return !path.is_dir();
    }
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"GGUF"
}

/// The config in a file's metadata. Of a split file, the first part is enough.
pub(crate) fn read_config(path: &Path) -> Result<ModelConfig> {
    let given = Part::open(path)?;
    match given.split()? {
        Some((1.., paths)) => config::read(&Part::open(&paths[0])?),
        _ => config::read(&given),
    }
}

/// `path`, and the other parts that its name implies.
pub(crate) fn files(path: &Path) -> Vec<PathBuf> {
    named_parts(path).into_iter().flatten().chain([path.to_owned()]).collect()
}

/// All parts of `NAME-00002-of-00003.gguf`.
fn named_parts(path: &Path) -> Option<Vec<PathBuf>> {
    let (stem, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (stem, count) = stem.rsplit_once("-of-")?;
    let (name, _) = stem.rsplit_once('-')?;
    let part = |index| path.with_file_name(format!("{name}-{index:05}-of-{count}.{extension}"));
    Some((1..=count.parse::<u16>().ok()?).map(part).collect())
}

#[derive(Debug)]
pub(crate) struct Gguf {
    /// The first has the metadata.
    parts: Vec<Part>,
}

struct Part {
    path: PathBuf,
    storage: Storage,
    header: Header,
}

impl Gguf {
    /// Every part must be there, or a tensor that is missing could pass for one that the model lacks.
    pub fn open(path: &Path) -> Result<Self> {
        let given = Part::open(path)?;
        let Some((_, paths)) = given.split()? else { return Ok(Self { parts: vec![given] }) };
        let mut parts = Vec::<Part>::new();
        for (index, path) in paths.iter().enumerate() {
            let part = Part::open(path)?;
            if part.split()?.map(|(number, _)| number) != Some(index) {
                return Err(part.error(format!("is not part {} of {}", index + 1, paths.len())));
            }
            let is_known =
                |name: &&String| parts.iter().any(|it| it.header.tensors.contains_key(*name));
            if let Some(name) = part.header.tensors.keys().filter(is_known).min() {
                return Err(part.error(format!("has `{name}`, which an earlier part has too")));
            }
            parts.push(part);
        }
        let found: usize = parts.iter().map(|part| part.header.tensors.len()).sum();
        match parts[0].count("split.tensors.count")? {
            Some(count) if count != found => {
                Err(parts[0].error(format!("has {found} tensors in its parts, expected {count}")))
            }
            _ => Ok(Self { parts }),
        }
    }

    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    pub fn config(&self) -> Result<ModelConfig> {
        config::read(&self.parts[0])
    }

    fn find(&self, name: &str) -> Option<(&Part, &Entry)> {
        self.parts.iter().find_map(|part| Some((part, part.header.tensors.get(name)?)))
    }
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let bytes = map(path)?;
        let header = Header::parse(&bytes).map_err(|why| Error::input(path, why))?;
        Ok(Self { path: path.to_owned(), storage: Arc::new(bytes), header })
    }

    /// Its number from 0 and the paths of all parts, if it is one of several.
    fn split(&self) -> Result<Option<(usize, Vec<PathBuf>)>> {
        let Some(count @ 2..) = self.count("split.count")? else { return Ok(None) };
        let paths =
            named_parts(&self.path).filter(|paths| paths.len() == count).ok_or_else(|| {
                self.error(format!(
                    "is one of {count} parts, but not named NAME-00001-of-{count:05}.gguf"
                ))
            })?;
        Ok(Some((self.count("split.no")?.unwrap_or(0), paths)))
    }

    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number, not negative", |value| usize::try_from(value.as_u64()?).ok())
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value| {
            convert(value)
                .ok_or_else(|| self.error(format!("`{key}` is {value}, expected {expected}")))
        };
        self.header.metadata.get(key).map(read).transpose()
    }

    fn error(&self, reason: impl ToString) -> Error {
        Error::input(&self.path, reason)
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}
