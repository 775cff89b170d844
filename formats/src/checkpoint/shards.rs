//! Finds a tensor in whichever file holds it.

use std::collections::{BTreeSet, HashMap};
use std::path::{Component, Path};

use serde_json::Value;

use super::Source;
use crate::{Error, Result, Tensor, TensorFile, json};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) struct Shards<'a> {
    source: &'a dyn Source,
    file_of: HashMap<String, String>,
    opened: HashMap<String, TensorFile>,
}

impl<'a> Shards<'a> {
    pub fn open(source: &'a dyn Source) -> Result<Self> {
        let mut shards = Self { source, file_of: HashMap::new(), opened: HashMap::new() };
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

    pub fn floats<const N: usize>(&mut self, name: &str, shape: [usize; N]) -> Result<Tensor> {
        let Some(file) = self.file_of.get(name) else {
            return Err(Error::input(self.model(), format!("has no tensor `{name}`")));
        };
        if !self.opened.contains_key(file) {
            let missing = || self.source.missing(&format!("{file}, the shard with `{name}`"));
            let path = self.source.fetch(file)?.ok_or_else(missing)?;
            self.opened.insert(file.clone(), TensorFile::open(path)?);
        }
        self.opened[file].floats(name, &shape.map(Some))
    }
}

/// Every file of weights that [`Shards::open`] would look for in `directory`.
#[cfg(feature = "hub")]
pub(super) fn paths_in(directory: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    let shards = read_index(&directory.join(INDEX)).unwrap_or_default().into_values();
    let names: BTreeSet<_> = shards.chain([SINGLE, INDEX].map(str::to_owned)).collect();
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
