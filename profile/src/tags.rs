//! Numbers for tags, in memory that is allocated once.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use moeity_core::Result;
use moeity_core::sizes::at_most;

const MAX_TAGS: usize = 1024;
const MAX_TAG_BYTES: usize = 255;
/// Half stay empty, so that a search is short.
const BUCKETS: usize = 2 * MAX_TAGS;

#[derive(Debug)]
pub(crate) struct Tags {
    /// Every tag, each with a NUL after it for C.
    text: String,
    places: Vec<Range<usize>>,
    buckets: Box<[Option<u16>]>,
}

impl Tags {
    pub fn new() -> Self {
        Self {
            text: String::with_capacity(MAX_TAGS * (MAX_TAG_BYTES + 1)),
            places: Vec::with_capacity(MAX_TAGS),
            buckets: vec![None; BUCKETS].into(),
        }
    }

    pub fn number(&mut self, tag: &str) -> Result<u16> {
        at_most("the length of a tag", tag.len(), MAX_TAG_BYTES)?;
        let hash = tag.bytes().fold(0_usize, |hash, byte| hash.wrapping_mul(31) ^ byte as usize);
        let mut bucket = hash % BUCKETS;
        while let Some(number) = self.buckets[bucket] {
            if &self.text[self.places[number as usize].clone()] == tag {
                return Ok(number);
            }
            bucket = (bucket + 1) % BUCKETS;
        }
        at_most("the number of different tags", self.places.len() + 1, MAX_TAGS)?;
        let number = self.places.len() as u16;
        self.places.push(self.text.len()..self.text.len() + tag.len());
        self.text.extend([tag, "\0"]);
        self.buckets[bucket] = Some(number);
        Ok(number)
    }

    pub fn for_c(&self, number: u16) -> &CStr {
        let rest = &self.text.as_bytes()[self.places[number as usize].start..];
        CStr::from_bytes_until_nul(rest).unwrap_or_default()
    }

    /// Appends the tags that `known` does not have yet.
    pub fn update(&self, known: &mut Vec<Arc<str>>) {
        let new = self.places[known.len()..].iter();
        known.extend(new.map(|place| Arc::from(&self.text[place.clone()])));
    }
}
