//! Reads Chrome JSON one event at a time, so that memory does not follow the file's size.

use std::fmt;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::details::with_whole_floats;
use super::{Details, FileError, Header, VERSION, VERSION_KEY, rocprof};

/// The most microseconds in a time. Their sums stay finite.
const MAX_MICROS: f64 = 1e19;

/// The fields of an event that we use.
#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "an event")]
pub(crate) struct Event {
    pub ph: Text,
    pub cat: Option<Text>,
    pub name: Option<Text>,
    pub pid: Value,
    pub tid: Value,
    pub ts: Option<Micros>,
    pub dur: Option<Micros>,
    pub args: Option<Arguments>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, expecting = "an event's arguments")]
pub(crate) struct Arguments {
    #[serde(deserialize_with = "with_whole_floats")]
    pub moeity: Option<Details>,
    #[serde(rename = "Input Dims")]
    pub dims: Option<Value>,
    #[serde(rename = "Collective name")]
    pub collective: Option<Value>,
    pub correlation: Option<Value>,
}

/// What a file has beside its events.
#[derive(Debug, Default)]
pub(crate) struct Preamble {
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    pub base_ns: u64,
    pub headers: Vec<Header>,
    /// rocprofv3's JSON has these in place of events.
    pub rocprof: Vec<rocprof::Process>,
    version: u64,
    /// Whether anything so far shows that the file is meant as one.
    is_trace: bool,
}

/// A string, with whatever is not UTF-8 replaced: PyTorch writes kernels' names as it finds them.
#[derive(Debug, Default)]
pub(crate) struct Text(pub String);

/// A time, which RPD's converter writes as a string.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Micros(pub f64);

/// Takes an event, or refuses it with a reason.
type Sink<'a> = dyn FnMut(Event) -> Result<(), String> + 'a;

/// Hands each complete event (`X`) to `sink`.
pub(crate) fn read(
    path: &Path,
    mut reader: impl BufRead,
    sink: &mut Sink<'_>,
) -> Result<Preamble, FileError> {
    const BOM: &[u8] = b"\xef\xbb\xbf";
    let start = reader.fill_buf().map_err(|cause| explain(path, serde_json::Error::io(cause)))?;
    let skipped = if start.starts_with(BOM) { BOM.len() } else { 0 };
    match start[skipped..].trim_ascii_start() {
        [] if start.is_empty() => return Err(FileError::leftover(path, "is empty")),
        [] | [b'{' | b'[', ..] => reader.consume(skipped),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(FileError::input(path, "is UTF-16; save it as UTF-8"));
        }
        _ => {
            return Err(FileError::foreign(
                path,
                "it is neither JSON nor SQLite, nor a CSV whose first line names `Kernel_Name`",
            ));
        }
    }
    let mut preamble = Preamble::default();
    // Reading single bytes is quick only from a `BufReader` itself.
    let mut parser =
        serde_json::Deserializer::from_reader(BufReader::with_capacity(1 << 16, reader));
    let parsed = parser.deserialize_any(Document(&mut preamble, sink)).and_then(|()| parser.end());
    match parsed {
        _ if preamble.version > VERSION => Err(FileError::input(
            path,
            format!(
                "is a trace of version {}, but this moeity reads only version {VERSION}; \
                 a later moeity may read it",
                preamble.version
            ),
        )),
        Err(error) if error.is_eof() || error.is_io() || preamble.is_trace => {
            Err(explain(path, error))
        }
        Err(error) => Err(FileError::foreign(path, error)),
        Ok(()) if !preamble.is_trace => Err(FileError::foreign(path, "it has no `traceEvents`")),
        Ok(()) => Ok(preamble),
    }
}

fn explain(path: &Path, error: serde_json::Error) -> FileError {
    let is_cut = error.is_eof() || error.io_error_kind() == Some(ErrorKind::UnexpectedEof);
    let fault = match (is_cut, error.is_io()) {
        (true, _) => "is truncated",
        (_, true) => "cannot be read",
        _ => "is a damaged trace",
    };
    FileError::input(path, format!("{fault}: {error}"))
}

struct Document<'a, 's>(&'a mut Preamble, &'a mut Sink<'s>);

#[derive(Deserialize)]
#[serde(bound = "T: de::DeserializeOwned")]
struct Whole<T>(#[serde(deserialize_with = "with_whole_floats")] T);

#[derive(Deserialize)]
struct Distributed {
    rank: Option<usize>,
    world_size: Option<usize>,
}

impl<'de> Visitor<'de> for Document<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self(preamble, sink) = self;
        while let Some(Text(key)) = map.next_key()? {
            match &*key {
                "traceEvents" => {
                    preamble.is_trace = true;
                    map.next_value_seed(Document(preamble, sink))?;
                }
                "distributedInfo" => {
                    preamble.is_trace = true;
                    let Whole::<Option<Distributed>>(info) = map.next_value()?;
                    (preamble.rank, preamble.world_size) =
                        info.map_or((None, None), |info| (info.rank, info.world_size));
                }
                "rocprofiler-sdk-tool" => {
                    preamble.is_trace = true;
                    preamble.rocprof = map.next_value()?;
                }
                "baseTimeNanoseconds" => Whole(preamble.base_ns) = map.next_value()?,
                VERSION_KEY => Whole(preamble.version) = map.next_value()?,
                "moeity" => Whole(preamble.headers) = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        while let Some(event) = events.next_element::<Event>()? {
            self.0.is_trace |= !event.ph.0.is_empty();
            if event.ph.0 == "X" {
                self.1(event).map_err(de::Error::custom)?;
            }
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Document<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Lossy;
        impl Visitor<'_> for Lossy {
            type Value = Text;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
                Ok(Text(String::from_utf8_lossy(bytes).into_owned()))
            }
        }
        deserializer.deserialize_bytes(Lossy)
    }
}

impl<'de> Deserialize<'de> for Micros {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        let time = number.filter(|time| time.abs() <= MAX_MICROS).map(Self);
        time.ok_or_else(|| de::Error::custom(format!("{:.40} is not a time", value.to_string())))
    }
}
