//! Opens a file by its first bytes, whatever its name, through gzip if need be.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::FileError;

/// Gzip may give this much, and beyond it [`MAX_RATIO`] times what it has read.
const FREE_BYTES: u64 = 256 << 20;
/// Real traces shrink by less than 50 times, and a bomb by 1,000.
const MAX_RATIO: u64 = 200;

pub(crate) enum Opened {
    Json(Box<dyn BufRead>),
    #[cfg(feature = "rpd")]
    Csv(Box<dyn BufRead>),
    /// With its unpacked copy, if it was gzipped.
    #[cfg(feature = "rpd")]
    Sqlite(Option<tempfile::TempPath>),
}

pub(crate) fn open(path: &Path) -> Result<Opened, FileError> {
    let (mut reader, is_gzipped) = unpacked(path)?;
    let start = reader.fill_buf().map_err(|cause| unreadable(path, &cause))?;
    let is_sqlite = start.starts_with(b"SQLite format 3\0");
    let is_csv = start.split(|it| b"\n{[".contains(it)).next().is_some_and(|header| {
        header.windows(11).any(|word| word.eq_ignore_ascii_case(b"Kernel_Name"))
    });
    match is_sqlite || is_csv {
        true => open_table(path, reader, is_sqlite, is_gzipped),
        false => Ok(Opened::Json(reader)),
    }
}

#[cfg(feature = "rpd")]
fn open_table(
    path: &Path,
    mut reader: Box<dyn BufRead>,
    is_sqlite: bool,
    is_gzipped: bool,
) -> Result<Opened, FileError> {
    if !is_sqlite {
        return Ok(Opened::Csv(reader));
    }
    let copy = || {
        let mut copy = tempfile::NamedTempFile::new()?;
        io::copy(&mut reader, &mut copy).map(|_| copy.into_temp_path())
    };
    is_gzipped.then(copy).transpose().map(Opened::Sqlite).map_err(|cause| unreadable(path, &cause))
}

#[cfg(not(feature = "rpd"))]
fn open_table(path: &Path, _: Box<dyn BufRead>, _: bool, _: bool) -> Result<Opened, FileError> {
    Err(FileError::input(path, "is SQLite or CSV, which needs a build with the feature `rpd`"))
}

/// The file's contents, and whether they were gzipped.
pub(crate) fn unpacked(path: &Path) -> Result<(Box<dyn BufRead>, bool), FileError> {
    let unreadable = |cause| unreadable(path, &cause);
    let mut reader = BufReader::new(File::open(path).map_err(unreadable)?);
    if !reader.fill_buf().map_err(unreadable)?.starts_with(&[0x1f, 0x8b]) {
        return Ok((Box::new(reader), false));
    }
    let decoder = MultiGzDecoder::new(reader.take(u64::MAX));
    Ok((Box::new(BufReader::new(Bounded { decoder, given: 0 })), true))
}

pub(crate) fn unreadable(path: &Path, cause: &io::Error) -> FileError {
    let is_cut = cause.kind() == ErrorKind::UnexpectedEof;
    let fault = if is_cut { "is truncated" } else { "cannot be read" };
    FileError::input(path, format!("{fault}: {cause}"))
}

struct Bounded {
    /// `Take` counts what has been read.
    decoder: MultiGzDecoder<io::Take<BufReader<File>>>,
    given: u64,
}

impl Read for Bounded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.given += count as u64;
        if self.given > FREE_BYTES.max(MAX_RATIO * (u64::MAX - self.decoder.get_ref().limit())) {
            let reason = format!("it unpacks to over {MAX_RATIO} times its size, as no trace does");
            return Err(io::Error::other(reason));
        }
        Ok(count)
    }
}
