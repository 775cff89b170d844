//! Walks valid JSON as text, since a tree of 15 million numbers would take half a gigabyte.

use std::fmt;

use serde::Deserializer;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::error::Reason;

const MAX_KEYS: usize = 1 << 16;

type Entries<'a> = Vec<(String, &'a RawValue)>;
type ItemVisitor<'a, 'v> = &'v mut dyn FnMut(&'a RawValue) -> Result<(), Reason>;

pub(super) fn entries(raw: &RawValue) -> Result<Entries<'_>, Reason> {
    struct Mapping;
    impl<'a> Visitor<'a> for Mapping {
        type Value = Entries<'a>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut entries = Vec::new();
            while let Some(entry) = map.next_entry()? {
                if entries.len() == MAX_KEYS {
                    return Err(A::Error::custom(format!("it has over {MAX_KEYS} keys")));
                }
                entries.push(entry);
            }
            Ok(entries)
        }
    }
    if !raw.get().starts_with('{') {
        return Ok(Vec::new());
    }
    raw.deserialize_map(Mapping).map_err(|cause| format!("has an unreadable object: {cause}"))
}

pub(super) fn for_each<'a>(raw: &'a RawValue, visit: ItemVisitor<'a, '_>) -> Result<(), Reason> {
    struct List<'a, 'v>(ItemVisitor<'a, 'v>, &'v mut Option<Reason>);
    impl<'a> Visitor<'a> for List<'a, '_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<(), A::Error> {
            while let Some(item) = list.next_element()? {
                if let Err(reason) = self.0(item) {
                    *self.1 = Some(reason);
                    return Err(A::Error::custom("stopped"));
                }
            }
            Ok(())
        }
    }
    let mut reason = None;
    let walked = raw.deserialize_seq(List(visit, &mut reason));
    walked.map_err(|cause| reason.unwrap_or_else(|| format!("has an unreadable list: {cause}")))
}

/// Python's bare `NaN` and `Infinity` arrive quoted, and are numbers to be refused by name.
pub(super) fn number(raw: &RawValue) -> Option<f64> {
    let quoted = || raw.get().trim_matches('"').parse().ok().filter(|it: &f64| !it.is_finite());
    raw.get().parse().ok().or_else(quoted)
}
