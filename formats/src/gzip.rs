//! Gzip around a file of load or a placement.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::{Error, Result};

/// Four times SGLang's ring of 1,000 passes. It is all held in memory.
const MAX_BYTES: u64 = 256 << 20;

/// All that a gzipped file holds, or `None` if it is another file.
pub(crate) fn contents(path: &Path) -> Result<Option<Vec<u8>>> {
    match start(path, MAX_BYTES + 1)? {
        Some(bytes) if bytes.len() as u64 > MAX_BYTES => {
            Err(Error::input(path, "unpacks to over 256 MiB; if it is meant to, gunzip it first"))
        }
        bytes => Ok(bytes),
    }
}

/// Its first `most` bytes, likewise. A pipe is not looked into, since it could not be read again.
pub(crate) fn start(path: &Path, most: u64) -> Result<Option<Vec<u8>>> {
    let unpack = || {
        let (mut magic, mut bytes) = (Vec::new(), Vec::new());
        File::open(path)?.take(2).read_to_end(&mut magic)?;
        match decoder(File::open(path)?).filter(|_| magic == [0x1f, 0x8b]) {
            Some(decoder) => decoder.take(most).read_to_end(&mut bytes).map(|_| Some(bytes)),
            None => Ok(None),
        }
    };
    let found = if path.is_file() { unpack() } else { Ok(None) };
    found.map_err(|cause: io::Error| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::input(path, format!("is truncated: {cause}")),
        _ => Error::unreadable(path, &cause),
    })
}

#[cfg(feature = "gzip")]
fn decoder(file: File) -> Option<impl Read> {
    Some(flate2::read::MultiGzDecoder::new(file))
}

#[cfg(not(feature = "gzip"))]
fn decoder(_: File) -> Option<io::Empty> {
    None
}
