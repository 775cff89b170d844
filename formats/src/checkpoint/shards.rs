//! Finds a tensor in whichever file holds it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Component, Path};

use safetensors::Dtype;
use serde_json::Value;

use super::Source;
use crate::{Error, Result, Tensor, TensorFile, json};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Shards<'a> {
    pub source: &'a dyn Source,
    file_of: HashMap<String, String>,
    opened: HashMap<String, TensorFile>,
    /// The tensors that have been handed out.
    read: HashSet<String>,
}

impl<'a> Shards<'a> {
    pub fn open(source: &'a dyn Source) -> Result<Self> {
        let (file_of, opened, read) = Default::default();
        let mut shards = Self { source, file_of, opened, read };
        // transformers prefers the single file too.
        let is_sharded = source.at_hand(SINGLE).is_none() && source.at_hand(INDEX).is_some();
        if !is_sharded && let Some(path) = source.fetch(SINGLE)? {
            let file = TensorFile::open(path)?;
            shards.file_of.extend(file.names().into_iter().map(|name| (name, SINGLE.to_owned())));
            shards.opened.insert(SINGLE.to_owned(), file);
        } else if let Some(path) = source.fetch(INDEX)? {
            shards.file_of = read_index(&path)?;
        } else {
            return Err(
                source.missing(&format!("weights in safetensors form ({SINGLE} or {INDEX})"))
            );
        }
        Ok(shards)
    }

    pub fn model(&self) -> &Path {
        self.source.name()
    }

    pub fn files(&self) -> BTreeSet<&str> {
        self.file_of.values().map(String::as_str).collect()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.file_of.contains_key(name)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.file_of.keys().any(|name| name.starts_with(prefix))
    }

    /// The first tensor that is named `prefix` and one of `endings`.
    pub fn first(&self, prefix: &str, endings: &[&str]) -> Option<String> {
        endings.iter().map(|ending| format!("{prefix}{ending}")).find(|name| self.contains(name))
    }

    pub fn is_unread(&self, name: &str) -> bool {
        self.contains(name) && !self.read.contains(name)
    }

    pub fn unread(&self, prefix: &str) -> impl Iterator<Item = &String> {
        self.file_of.keys().filter(move |name| name.starts_with(prefix) && self.is_unread(name))
    }

    /// A tensor's type and shape.
    pub fn outline(&mut self, name: &str) -> Result<(Dtype, Vec<usize>)> {
        self.file(name)?.raw(name).map(|(info, _)| (info.dtype, info.shape.clone()))
    }

    pub fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.read.insert(name.to_owned());
        self.file(name)?.floats(name, &Vec::from_iter(shape.iter().copied().map(Some)))
    }

    /// A tensor of any shape, as [`TensorFile::stored`] gives it.
    pub fn stored(&mut self, name: &str) -> Result<Tensor> {
        self.read.insert(name.to_owned());
        self.file(name)?.stored(name)
    }

    fn file(&mut self, name: &str) -> Result<&TensorFile> {
        let Some(file) = self.file_of.get(name) else {
            return Err(Error::input(self.model(), format!("has no tensor `{name}`")));
        };
        if !self.opened.contains_key(file) {
            let missing = || self.source.missing(&format!("{file}, the shard with `{name}`"));
            let path = self.source.fetch(file)?.ok_or_else(missing)?;
            self.opened.insert(file.clone(), TensorFile::open(path)?);
        }
        Ok(&self.opened[file])
    }
}

/// Every file in `directory` that reading a block may look for, but for the config.
#[cfg(feature = "hub")]
pub(super) fn paths_in(directory: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    let shards = read_index(&directory.join(INDEX)).unwrap_or_default().into_values();
    let names: BTreeSet<_> = shards
        .chain([SINGLE, INDEX, super::quantisation::MODELOPT_FILE].map(str::to_owned))
        .collect();
    names.into_iter().map(|name| directory.join(name))
}

/// Names become paths in the hub's cache, so they must stay inside the checkpoint.
pub(super) fn is_inside(file: &str) -> bool {
    Path::new(file)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn read_index(path: &Path) -> Result<HashMap<String, String>> {
    let Some(Value::Object(map)) = json::read(path)?.remove("weight_map") else {
        return Err(Error::input(path, "has no `weight_map`"));
    };
    let entry = |(name, file)| match file {
        Value::String(file) if is_inside(&file) => Ok((name, file)),
        _ => Err(Error::input(
            path,
            format!("puts `{name}` in {file}, not a file of the checkpoint"),
        )),
    };
    map.into_iter().map(entry).collect()
}
