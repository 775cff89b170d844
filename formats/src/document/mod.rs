//! JSON, YAML and `torch.save` files, seen alike: keys, lists, numbers and tables of numbers.

mod json;
mod yaml;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde_json::value::RawValue;

use crate::error::{Reason, impostor};
use crate::table::{MAX_TABLE, Table, TableVisitor};
use crate::torch::{self, Archive};
use crate::{Error, Result, gzip};

pub(crate) enum Document {
    Json(Box<RawValue>),
    Torch(Box<Archive>),
}

#[derive(Clone, Copy)]
pub(crate) enum Node<'a> {
    Json(&'a RawValue),
    Torch(&'a Archive, torch::Value),
}

/// A file's first bytes, inside any gzip. A pipe has none, since it could not be read again.
pub(crate) fn first_bytes(path: &Path) -> Result<Vec<u8>> {
    let (mut start, unreadable) = (Vec::new(), |cause| Error::unreadable(path, &cause));
    let found = fs::metadata(path).map_err(unreadable)?;
    if found.is_dir() {
        return Err(Error::input(path, "is a directory, not a file"));
    } else if let Some(unpacked) = gzip::start(path, 64)? {
        return Ok(unpacked);
    } else if found.is_file() {
        File::open(path).and_then(|it| it.take(64).read_to_end(&mut start)).map_err(unreadable)?;
    }
    Ok(start)
}

pub(crate) fn is_safetensors(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

impl Document {
    /// Tells the kind of file by its content.
    pub fn open(path: &Path) -> Result<Self> {
        let start = first_bytes(path)?;
        if start.starts_with(b"PK\x03\x04") {
            let archive = Archive::open(path, gzip::contents(path)?)
                .map_err(|why| Error::input(path, why))?;
            return Ok(Self::Torch(Box::new(archive)));
        } else if matches!(start[..], [0x80, 2..=5, ..]) {
            let reason = "is a bare pickle; save it with torch.save in its default zip format";
            return Err(Error::input(path, reason));
        } else if is_safetensors(&start) {
            return Err(Error::input(path, "is a safetensors file, which holds no placement"));
        }
        let bytes = gzip::contents(path)?.map_or_else(|| crate::json::read_bytes(path), Ok)?;
        let as_json = crate::json::parse_as(path, &bytes);
        if as_json.is_err() && impostor(&bytes).is_none() {
            let text = crate::json::text(&bytes);
            if text.contains("initial_global_assignments") || text.contains("num_slots") {
                return yaml::to_json(&text).map(Self::Json).map_err(|why| Error::input(path, why));
            }
        }
        as_json.map(Self::Json)
    }

    pub fn root(&self) -> Node<'_> {
        match self {
            Self::Json(raw) => Node::Json(raw),
            Self::Torch(archive) => Node::Torch(archive, archive.root()),
        }
    }
}

impl<'a> Node<'a> {
    /// The values under text keys, in the file's order. Anything but a mapping has none.
    pub fn entries(self) -> Result<Vec<(String, Self)>, Reason> {
        Ok(match self {
            Self::Json(raw) => {
                json::entries(raw)?.into_iter().map(|(key, it)| (key, Self::Json(it))).collect()
            }
            Self::Torch(archive, value) => {
                let entries = archive.entries(value)?.into_iter();
                entries.map(|(key, it)| (key, Self::Torch(archive, it))).collect()
            }
        })
    }

    pub fn get(self, key: &str) -> Result<Option<Self>, Reason> {
        let mut found = self.entries()?.into_iter().filter(|entry| entry.0 == key);
        match (found.next(), found.next()) {
            (first, None) => Ok(first.map(|entry| entry.1)),
            _ => Err(format!("has the key `{key}` twice")),
        }
    }

    pub fn require(self, key: &str) -> Result<Self, Reason> {
        self.get(key)?.ok_or_else(|| format!("lacks the key `{key}`"))
    }

    /// Names some of the keys, for a file that has none of those expected.
    pub fn describe(self) -> String {
        let keys = self.entries().unwrap_or_default().into_iter().take(6);
        let keys: Vec<_> =
            keys.map(|entry| format!("`{:.40}`", entry.0.escape_debug().to_string())).collect();
        if keys.is_empty() {
            "it has no keys".to_owned()
        } else {
            format!("it has {}", keys.join(", "))
        }
    }

    fn is_list(self) -> bool {
        match self {
            Self::Json(raw) => raw.get().starts_with('['),
            Self::Torch(archive, value) => archive.is_list(value),
        }
    }

    pub fn for_each(
        self,
        name: &str,
        visit: &mut dyn FnMut(Self) -> Result<(), Reason>,
    ) -> Result<(), Reason> {
        match self {
            _ if !self.is_list() => {
                Err(format!("`{name}` has {} where a list belongs", self.show()))
            }
            Self::Json(raw) => json::for_each(raw, &mut |item| visit(Self::Json(item))),
            Self::Torch(archive, list) => {
                archive.items(list)?.iter().try_for_each(|&item| visit(Self::Torch(archive, item)))
            }
        }
    }

    pub fn number(self, name: &str) -> Result<f64, Reason> {
        let number = match self {
            Self::Json(raw) => json::number(raw),
            Self::Torch(_, torch::Value::Number(number)) => Some(number),
            Self::Torch(..) => None,
        };
        number.ok_or_else(|| format!("`{name}` has {} where a number belongs", self.show()))
    }

    /// Appends a list of numbers.
    pub fn numbers(self, name: &str, values: &mut Vec<f64>) -> Result<(), Reason> {
        self.for_each(name, &mut |item| {
            if values.len() == MAX_TABLE {
                return Err(format!("`{name}` has over {MAX_TABLE} numbers in one table"));
            }
            item.number(name).map(|number| values.push(number))
        })
    }

    /// Visits a table, or each of a stack of tables. One at a time is in memory.
    pub fn tables(self, name: &str, visit: TableVisitor) -> Result<(), Reason> {
        match self {
            Self::Torch(archive, value) if !self.is_list() => archive.tables(value, name, visit),
            _ if self.first().and_then(Self::first).is_some_and(Self::is_list) => {
                self.for_each(name, &mut |table| visit(&table.listed_table(name)?))
            }
            _ => visit(&self.listed_table(name)?),
        }
    }

    pub fn table(self, name: &str) -> Result<Table, Reason> {
        let mut only = None;
        self.tables(name, &mut |table| match only.replace(table.clone()) {
            None => Ok(()),
            Some(_) => Err(format!("`{name}` has three dimensions, expected [layers, slots]")),
        })?;
        Ok(only.unwrap_or_default())
    }

    fn listed_table(self, name: &str) -> Result<Table, Reason> {
        let mut table = Table::default();
        self.for_each(name, &mut |row| {
            let start = table.values.len();
            row.numbers(name, &mut table.values)?;
            let (at, cols) = (table.rows, table.values.len() - start);
            if at > 0 && cols != table.cols {
                let first = table.cols;
                return Err(format!(
                    "`{name}` is ragged: row {at} has {cols} values, row 0 has {first}"
                ));
            }
            (table.rows, table.cols) = (at + 1, cols);
            Ok(())
        })?;
        Ok(table)
    }

    fn first(self) -> Option<Self> {
        let mut first = None;
        // The error only ends the walk.
        let _ = self.for_each("", &mut |item| {
            first = Some(item);
            Err(Reason::new())
        });
        first
    }

    fn show(self) -> String {
        match self {
            _ if self.is_list() => "a list".to_owned(),
            Self::Json(raw) if raw.get().starts_with('{') => "an object".to_owned(),
            Self::Json(raw) => format!("{:.40}", raw.get()),
            Self::Torch(_, torch::Value::Number(number)) => number.to_string(),
            Self::Torch(..) => "another object".to_owned(),
        }
    }
}
