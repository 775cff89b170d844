//! JSON as editors, shells and Python save it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::impostor;
use crate::{Error, Result};

pub(crate) type Object = Map<String, Value>;

/// Several times the largest published index, and far less than a file of weights.
const MAX_BYTES: u64 = 256 << 20;

pub(crate) fn read(path: &Path) -> Result<Object> {
    parse(path, &read_bytes(path)?)
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::unreadable(path, &cause))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::input(path, "is over 256 MiB, too large to be the JSON file expected"));
    }
    Ok(bytes)
}

pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<Object> {
    match parse_as(path, bytes)? {
        Value::Object(object) => Ok(object),
        _ => Err(Error::input(path, "holds JSON that is not an object")),
    }
}

pub(crate) fn parse_as<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let reason = match serde_json::from_str(&quote_non_finite(&text(bytes))) {
        Ok(value) => return Ok(value),
        Err(_) if let Some(what) = impostor(bytes) => what.to_owned(),
        Err(cause) if cause.is_eof() => format!("is truncated: {cause}"),
        Err(cause) => format!("is not valid JSON: {cause}"),
    };
    Err(Error::input(path, reason))
}

/// The text without its byte-order marks.
pub(crate) fn text(bytes: &[u8]) -> String {
    let mut text = decode(bytes);
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    text
}

/// Lossy, since a stray Latin-1 byte in a name that nobody reads should not cost the file.
fn decode(bytes: &[u8]) -> String {
    // JSON starts with an ASCII character, which gives UTF-16 away even with no byte-order mark.
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}

/// Python writes `Infinity` and `NaN` bare, as in Mamba's `time_step_limit`. As strings they
/// parse, and are still refused where a number is needed.
fn quote_non_finite(mut rest: &str) -> String {
    let mut quoted = String::with_capacity(rest.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        let mut words = ["NaN", "Infinity", "-Infinity"].into_iter();
        if !in_string && let Some(word) = words.find(|word| rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    quoted
}
