//! Typed values of a `config.json`, under any of their spellings.

use std::fmt::Display;
use std::path::PathBuf;

use serde_json::Value;

use crate::json::Object;
use crate::{Error, Result};

/// Where a multimodal model keeps its language model, or a model that holds it in turn.
const INNER: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

/// A null counts as absent.
#[derive(Clone, Debug)]
pub(crate) struct Keys {
    path: PathBuf,
    object: Object,
}

impl Keys {
    /// The language model's keys, which hide those of a multimodal model around it. Of their types,
    /// the outer one counts if it is `known`.
    pub fn new(path: PathBuf, mut object: Object, known: impl Fn(&str) -> bool) -> Self {
        loop {
            let is_known = object.get("model_type").and_then(Value::as_str).is_some_and(&known);
            // DBRX keeps its experts' keys apart.
            let inner = INNER
                .into_iter()
                .chain(is_known.then_some("ffn_config"))
                .find_map(|key| object.remove(key).filter(Value::is_object));
            let Some(Value::Object(inner)) = inner else { return Self { path, object } };
            for (key, value) in inner {
                let is_set = object.get(&key).is_some_and(|outer| !outer.is_null());
                if !(is_set && (key == "model_type" && is_known || value.is_null())) {
                    object.insert(key, value);
                }
            }
        }
    }

    pub fn error(&self, reason: impl ToString) -> Error {
        Error::input(&self.path, reason)
    }

    pub fn has(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(|value| !value.is_null())
    }

    /// Whether `key` is anything but null, false or 0.
    pub fn is_on(&self, key: &str) -> bool {
        self.has(key) && truth(&self.object[key]) != Some(false)
    }

    /// The one of `keys` that is written, or else the first.
    pub fn spelling<'k>(&self, keys: &[&'k str]) -> &'k str {
        keys.iter().find(|key| self.has(key)).or(keys.first()).copied().unwrap_or_default()
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    pub fn is_list(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(Value::is_array)
    }

    /// Whether one of `keys` is written as null, which is how a feature is switched off.
    pub fn is_null(&self, keys: &[&str]) -> bool {
        keys.iter().any(|&key| self.object.get(key).is_some_and(Value::is_null))
    }

    pub fn count(&self, keys: &[&str]) -> Result<Option<usize>> {
        self.get(keys, "a whole number, not negative", whole)
    }

    pub fn required(&self, keys: &[&str], what: &str) -> Result<usize> {
        self.count(keys)?.ok_or_else(|| self.missing(keys, what))
    }

    pub fn missing(&self, keys: &[&str], what: &str) -> Error {
        self.error(format!("does not give {what} (`{}`)", keys.join("`, `")))
    }

    /// A count that some models repeat for each layer.
    pub fn uniform(&self, keys: &[&str]) -> Result<Option<usize>> {
        let expected = "a whole number, not negative, and the same for every layer";
        self.get(keys, expected, |value| match value.as_array() {
            Some(list) => {
                whole(list.first()?).filter(|&n| list.iter().all(|it| whole(it) == Some(n)))
            }
            None => whole(value),
        })
    }

    /// Layers' indices, in a list or in a string with commas.
    pub fn indices(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.get(&[key], "whole numbers with commas between", |value| match value.as_str() {
            Some(text) => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                items.map(|item| item.parse().ok()).collect()
            }
            None => value.as_array()?.iter().map(whole).collect(),
        })
    }

    pub fn counts(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.get(&[key], "a list of whole numbers", |list| {
            list.as_array()?.iter().map(whole).collect()
        })
    }

    pub fn number(&self, key: &str) -> Result<Option<f32>> {
        self.number_of(&[key])
    }

    pub fn number_of(&self, keys: &[&str]) -> Result<Option<f32>> {
        self.get(keys, "a number", float)
    }

    /// A null in the list is 0.
    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f32>>> {
        self.get(&[key], "a list of numbers", |list| {
            list.as_array()?
                .iter()
                .map(|it| if it.is_null() { Some(0.0) } else { float(it) })
                .collect()
        })
    }

    pub fn flag(&self, keys: &[&str]) -> Result<Option<bool>> {
        self.get(keys, "true or false", truth)
    }

    pub fn flags(&self, key: &str) -> Result<Option<Vec<bool>>> {
        self.get(&[key], "a list of 0 and 1", |list| list.as_array()?.iter().map(truth).collect())
    }

    pub fn text(&self, keys: &[&str]) -> Result<Option<&str>> {
        self.get(keys, "a string", Value::as_str)
    }

    /// A string, which DBRX wraps as `{"name": …}`.
    pub fn name(&self, key: &str) -> Result<Option<&str>> {
        self.get(&[key], "a string", |value| value.get("name").unwrap_or(value).as_str())
    }

    pub fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.get(&[key], "a list of strings", |list| {
            list.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    pub fn unsupported(&self, key: &str, value: &str, expected: impl Display) -> Error {
        self.error(format!("`{key}` is \"{value}\", expected {expected}"))
    }

    /// Spellings that disagree are refused, since engines differ in which one they read.
    fn get<'a, T: PartialEq>(
        &'a self,
        keys: &[&str],
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut found: Option<(&str, T)> = None;
        for &key in keys.iter().filter(|key| self.has(key)) {
            let raw = &self.object[key];
            let value = convert(raw)
                .ok_or_else(|| self.error(format!("`{key}` is {raw}, expected {expected}")))?;
            if let Some((other, _)) = found.filter(|(_, earlier)| *earlier != value) {
                let earlier = &self.object[other];
                return Err(self.error(format!("`{other}` is {earlier}, but `{key}` is {raw}")));
            }
            found = Some((key, value));
        }
        Ok(found.map(|(_, value)| value))
    }
}

/// Tools that hold every number as a float write 8 as 8.0.
fn whole(value: &Value) -> Option<usize> {
    let exact = value.as_u64().map(|number| usize::try_from(number).unwrap_or(usize::MAX));
    exact.or(value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as usize))
}

fn float(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32)
}

fn truth(value: &Value) -> Option<bool> {
    value.as_bool().or(whole(value).filter(|&bit| bit <= 1).map(|bit| bit == 1))
}
