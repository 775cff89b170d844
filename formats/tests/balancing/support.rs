use std::fmt::Debug;
use std::fs;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};

use moeity_balance::Load;
use moeity_formats::{Error, ModelConfig, Result, read_load};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

pub type Entries = Vec<(String, Vec<u8>)>;

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/load").join(name)
}

pub fn config() -> ModelConfig {
    ModelConfig::read(data("config.json")).unwrap()
}

/// What every file of the data holds, `times` over.
pub fn expected(times: u64) -> Load {
    Load::from_counts(3, 4, &[0, 0, 0, 0, 9, 1, 4, 2, 3, 3, 8, 2].map(|it| it * times)).unwrap()
}

pub fn load(path: impl AsRef<Path>) -> Result<Load> {
    read_load(&[path], None).map(|found| found.load)
}

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(&self, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path("file"), bytes).unwrap();
        self.path("file")
    }
}

#[track_caller]
pub fn assert_refused(result: Result<impl Debug>, cause: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Input { .. }), "{error}");
    assert!(error.to_string().contains(cause), "{cause:?} not in: {error}");
}

pub fn unzip(name: &str) -> Entries {
    let mut zip = ZipArchive::new(fs::File::open(data(name)).unwrap()).unwrap();
    let entry = |at| {
        let (mut entry, mut bytes) = (zip.by_index(at).ok()?, Vec::new());
        entry.read_to_end(&mut bytes).unwrap();
        Some((entry.name().unwrap().into_owned(), bytes))
    };
    (0..).map_while(entry).collect()
}

pub fn zip(entries: &Entries) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        zip.start_file(name, SimpleFileOptions::default()).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// `bytes` with the first `old` replaced.
#[track_caller]
pub fn replaced(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}
