use std::fmt;
use std::ops::{BitOr, BitOrAssign};

use crate::ops::Address;
use crate::{Buffer, Error, Result, Stream};

/// A word of device memory where stages note what only the device can see.
///
/// A stage skips what is faulty and does the rest, with or without a status. One status can serve
/// any number of calls, and be read once a step or never.
#[derive(Debug)]
pub struct Status {
    word: Buffer,
}

impl Status {
    /// Allocates a clear status, tied to `stream`.
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { word: Buffer::from_slice(stream, &[0_u32])? })
    }

    /// Waits for the stream, and returns and clears the faults so far.
    pub fn take(&mut self) -> Result<Faults> {
        let stream = self.word.stream();
        let mut bytes = [0; 4];
        // SAFETY: the word is four bytes on this stream, and `&mut self` keeps stages off it.
        unsafe { stream.runtime().download(stream.raw, self.word.address, &mut bytes) }?;
        let faults = Faults(u32::from_ne_bytes(bytes));
        if faults != Faults::NONE {
            self.word.fill(0)?;
        }
        Ok(faults)
    }

    /// Like [`Self::take`], with any fault as an error.
    pub fn check(&mut self) -> Result<()> {
        match self.take()? {
            Faults::NONE => Ok(()),
            faults => Err(Error::Faults(faults)),
        }
    }

    pub(crate) fn address(status: Option<&Self>, stream: &Stream) -> Result<Option<Address>> {
        let Some(Self { word }) = status else { return Ok(None) };
        stream.admit("status", word.stream().place())?;
        Ok(Some(word.address))
    }
}

/// A set of faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Faults(u32);

impl Faults {
    /// No fault.
    pub const NONE: Self = Self(0);
    /// An expert id, a token id or an entry of an expert map was neither in range nor −1.
    pub const BAD_ID: Self = Self(1);
    /// A position was neither a row nor −1.
    pub const BAD_POSITION: Self = Self(2);
    /// An expert of a masked layout had more rows than `max_rows`.
    pub const OVERFLOW: Self = Self(4);

    /// Whether all of `other` are in the set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The bits of the status word.
    pub const fn bits(self) -> u32 {
        self.0
    }
}

impl BitOr for Faults {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Faults {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl fmt::Display for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            (Self::BAD_ID, "an id out of range"),
            (Self::BAD_POSITION, "a position out of range"),
            (Self::OVERFLOW, "an expert with more rows than max_rows"),
        ];
        let found: Vec<_> = names.iter().filter(|n| self.contains(n.0)).map(|n| n.1).collect();
        if found.is_empty() { f.write_str("no fault") } else { f.write_str(&found.join(" and ")) }
    }
}
