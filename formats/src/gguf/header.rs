//! The header of one GGUF file. No size in it is trusted, and nothing is allocated by one.

use std::collections::HashMap;
use std::ops::Range;

use serde_json::Value;

use super::types;
use crate::error::{Reason, impostor};
use crate::json::Object;

/// The largest vocabularies take about 20 MB.
const MAX_BYTES: usize = 256 << 20;
/// Of keys, of tensors, and of the items in lists that are kept.
const MAX_ENTRIES: u64 = 1 << 20;
/// Longer strings and lists belong to the tokenizer, and are skipped.
const MAX_KEPT: u64 = 4096;
const MAX_DIMENSIONS: u32 = 4;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Debug)]
pub(super) struct Header {
    pub metadata: Object,
    pub tensors: HashMap<String, Entry>,
}

#[derive(Debug)]
pub(super) struct Entry {
    /// Outermost first, which reverses the file's order.
    pub shape: Vec<usize>,
    pub ggml_type: u32,
    /// Where it is in the file. It is empty if the type is unknown.
    pub bytes: Range<usize>,
}

impl Header {
    pub fn parse(file: &[u8]) -> Result<Self, Reason> {
        let Some(rest) = file[..file.len().min(MAX_BYTES)].strip_prefix(b"GGUF") else {
            let what = impostor(file).unwrap_or("does not start with \"GGUF\"");
            return Err(format!("{what}; a GGUF file is needed"));
        };
        let (mut cursor, limit) = (Cursor { rest, items: 0 }, rest.len() + 4);
        let (tensors, keys) = cursor.counts()?;
        let cut = |what: String| match file.len() {
            size if size > MAX_BYTES => format!("is damaged: {what} ends beyond 256 MiB"),
            size => format!("is truncated or damaged: {what} ends beyond its {size} bytes"),
        };
        let explain = |fault, what: String| match fault {
            Fault::Ends => cut(what),
            Fault::Bad(why) => format!("{what} {why}"),
        };

        let mut metadata = Object::new();
        for index in 0..keys {
            let key = cursor.name().map_err(|it| explain(it, format!("key {index} of {keys}")))?;
            let value = cursor.u32().and_then(|kind| cursor.value(kind));
            let value = value.map_err(|fault| explain(fault, format!("the value of `{key}`")))?;
            if metadata.insert(key.clone(), value).is_some() {
                return Err(format!("has the key `{key}` twice"));
            }
        }
        let mut listed = Vec::new();
        for index in 0..tensors {
            let name = cursor.name();
            let name =
                name.map_err(|it| explain(it, format!("the name of tensor {index} of {tensors}")))?;
            let entry =
                cursor.tensor().map_err(|it| explain(it, format!("the entry of `{name}`")))?;
            listed.push((name, entry));
        }

        let alignment = match metadata.get("general.alignment") {
            None => 32,
            Some(value) => match value.as_u64().and_then(|it| u32::try_from(it).ok()) {
                Some(alignment) if alignment.is_power_of_two() => alignment as usize,
                _ => return Err(format!("`general.alignment` is {value}, not a power of two")),
            },
        };
        let data = (limit - cursor.rest.len()).next_multiple_of(alignment);
        let mut tensors = HashMap::new();
        for (name, listed) in listed {
            let entry = listed.locate(data, alignment, file.len(), &name)?;
            if tensors.insert(name.clone(), entry).is_some() {
                return Err(format!("has the tensor `{name}` twice"));
            }
        }
        Ok(Self { metadata, tensors })
    }
}

/// A tensor as the header lists it.
struct Listed {
    shape: Vec<usize>,
    ggml_type: u32,
    offset: u64,
}

impl Listed {
    fn locate(
        self,
        data: usize,
        alignment: usize,
        size: usize,
        name: &str,
    ) -> Result<Entry, Reason> {
        let Self { shape, ggml_type, offset } = self;
        let absurd = || format!("`{name}` has the absurd shape {shape:?} or offset {offset}");
        let values = shape.iter().try_fold(1_usize, |all, &size| all.checked_mul(size));
        let bytes = match types::block(ggml_type) {
            Some((block, _)) if !shape.last().unwrap_or(&1).is_multiple_of(block) => {
                let kind = types::name(ggml_type);
                return Err(format!(
                    "`{name}` has shape {shape:?}, not rows of whole {kind} blocks"
                ));
            }
            Some((block, bytes)) => values.and_then(|values| (values / block).checked_mul(bytes)),
            None => Some(0),
        };
        let start = usize::try_from(offset).ok().and_then(|offset| offset.checked_add(data));
        let end = start.zip(bytes).and_then(|(start, bytes)| start.checked_add(bytes));
        match start.zip(end).ok_or_else(absurd)? {
            (_, end) if end > size => Err(format!(
                "is truncated or damaged: it has {size} bytes, and `{name}` of shape {shape:?} \
                 ends at {end}"
            )),
            (start, _) if !start.is_multiple_of(alignment) => {
                Err(format!("`{name}` has the offset {offset}, not a multiple of {alignment}"))
            }
            (start, end) => Ok(Entry { shape, ggml_type, bytes: start..end }),
        }
    }
}

enum Fault {
    Ends,
    Bad(Reason),
}

struct Cursor<'a> {
    rest: &'a [u8],
    /// Of all the lists that have been kept.
    items: u64,
}

impl<'a> Cursor<'a> {
    /// Checks the version, and returns the numbers of tensors and of keys.
    fn counts(&mut self) -> Result<(u64, u64), Reason> {
        match (self.u32(), self.u64(), self.u64()) {
            (Ok(2 | 3), Ok(tensors), Ok(keys)) if tensors.max(keys) > MAX_ENTRIES => {
                Err(format!("claims {tensors} tensors and {keys} keys; {MAX_ENTRIES} is the most"))
            }
            (Ok(2 | 3), Ok(tensors), Ok(keys)) => Ok((tensors, keys)),
            (Ok(2 | 3) | Err(_), ..) => {
                Err("is truncated: it ends in its first 24 bytes".to_owned())
            }
            (Ok(version), ..) if matches!(version.swap_bytes(), 1..=3) => {
                Err("is a big-endian GGUF file, which cannot be read".to_owned())
            }
            (Ok(version), ..) => Err(format!("has GGUF version {version}, expected 2 or 3")),
        }
    }

    fn tensor(&mut self) -> Result<Listed, Fault> {
        let dimensions = self.u32()?;
        if dimensions > MAX_DIMENSIONS {
            return Err(Fault::Bad(format!("has {dimensions} dimensions, expected at most 4")));
        }
        let size = |_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        let mut shape = (0..dimensions).map(size).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(Listed { shape, ggml_type: self.u32()?, offset: self.u64()? })
    }

    /// What is skipped becomes null.
    fn value(&mut self, kind: u32) -> Result<Value, Fault> {
        // As a string, it is refused where a number is needed.
        let float = |it: f64| if it.is_finite() { it.into() } else { Value::from(it.to_string()) };
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            STRING => match self.string()? {
                text if text.len() as u64 > MAX_KEPT => Value::Null,
                text => String::from_utf8_lossy(text).into(),
            },
            ARRAY => self.list()?,
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => return Err(Fault::Bad(format!("has the unknown type {kind}"))),
        })
    }

    fn list(&mut self) -> Result<Value, Fault> {
        let (kind, count) = (self.u32()?, self.u64()?);
        match kind {
            ARRAY => Err(Fault::Bad("is a list of lists, which ggml refuses too".to_owned())),
            _ if count > self.rest.len() as u64 => Err(Fault::Ends),
            STRING => (0..count).try_for_each(|_| self.string().map(drop)).map(|()| Value::Null),
            _ if count <= MAX_KEPT => {
                self.items += count;
                if self.items > MAX_ENTRIES {
                    return Err(Fault::Bad(format!("brings the lists past {MAX_ENTRIES} items")));
                }
                (0..count).map(|_| self.value(kind)).collect()
            }
            _ => {
                let before = self.rest.len();
                self.value(kind)?;
                self.take((count - 1) * (before - self.rest.len()) as u64).map(|_| Value::Null)
            }
        }
    }

    fn name(&mut self) -> Result<String, Fault> {
        match self.string()? {
            name if name.len() as u64 > MAX_KEPT => {
                Err(Fault::Bad(format!("has {} bytes, expected at most {MAX_KEPT}", name.len())))
            }
            name => Ok(String::from_utf8_lossy(name).into_owned()),
        }
    }

    fn string(&mut self) -> Result<&'a [u8], Fault> {
        self.u64().and_then(|length| self.take(length))
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Fault> {
        self.array().map(u64::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        self.take(N as u64)?.try_into().map_err(|_| Fault::Ends)
    }

    fn take(&mut self, length: u64) -> Result<&'a [u8], Fault> {
        let length = usize::try_from(length).map_err(|_| Fault::Ends)?;
        self.rest.split_off(..length).ok_or(Fault::Ends)
    }
}
