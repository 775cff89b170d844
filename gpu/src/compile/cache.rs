//! The disk cache. Nothing that goes wrong in it is an error: the entry is made again.
//!
//! An entry is a file named after its key's hash. It holds a checksum of key and content, and then
//! the content. It appears by rename, so readers need no lock, and the checksum covers a crash.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use twox_hash::XxHash3_128;

/// Changes with the format of the entries.
const VERSION: &str = "v1";

#[derive(Debug)]
pub(crate) struct Cache {
    directory: Option<PathBuf>,
}

impl Cache {
    pub(crate) fn from_environment() -> Self {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let usual = || {
            let xdg = path("XDG_CACHE_HOME").filter(|path| path.is_absolute());
            Some(xdg.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("moeity"))
        };
        Self::at(path("MOEITY_CACHE_DIR").or_else(usual))
    }

    pub(crate) fn at(root: Option<PathBuf>) -> Self {
        Self { directory: root.map(|root| root.join(VERSION)) }
    }

    /// The entry under `key`, which `make` supplies if there is no sound one.
    pub(crate) fn get_or_make<E>(
        &self,
        key: &[&str],
        make: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        let Some(directory) = &self.directory else { return make() };
        let key = hash(key.iter().map(|part| part.as_bytes()));
        let path = directory.join(format!("{key:032x}"));
        if let Some(content) = read(&path, key) {
            return Ok(content);
        }
        let content = make()?;
        let _ = write(directory, &path, key, &content);
        Ok(content)
    }
}

fn read(path: &Path, key: u128) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (stored, content) = entry.split_first_chunk()?;
    (*stored == checksum(key, content)).then(|| content.to_vec())
}

fn write(directory: &Path, path: &Path, key: u128, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    // Not tempfile's private mode: a cache that one user fills may be read by another.
    let mut file =
        tempfile::Builder::new().make_in(directory, |path| fs::File::create_new(path))?;
    file.write_all(&checksum(key, content))?;
    file.write_all(content)?;
    file.persist(path)?;
    Ok(())
}

fn checksum(key: u128, content: &[u8]) -> [u8; 16] {
    hash([&key.to_le_bytes(), content]).to_le_bytes()
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u128 {
    let hashes = parts.into_iter().flat_map(|part| XxHash3_128::oneshot(part).to_le_bytes());
    XxHash3_128::oneshot(&hashes.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the entry had to be made.
    fn misses(cache: &Cache, key: &[&str]) -> bool {
        let (mut missed, content) = (false, key.join("|").repeat(1000).into_bytes());
        let make = || {
            missed = true;
            Ok::<_, ()>(content.clone())
        };
        assert_eq!(cache.get_or_make(key, make).unwrap(), content);
        missed
    }

    fn fresh() -> (tempfile::TempDir, Cache) {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::at(Some(root.path().into()));
        (root, cache)
    }

    fn entries(cache: &Cache) -> Vec<PathBuf> {
        let listing = fs::read_dir(cache.directory.as_ref().unwrap()).unwrap();
        listing.map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn every_part_of_the_key_counts() {
        let (_root, cache) = fresh();
        let keys: [&[&str]; 4] = [&["ab", "c"], &["a", "bc"], &["c", "ab"], &["ab", "c", ""]];
        assert!(keys.iter().all(|key| misses(&cache, key)));
        assert!(keys.iter().all(|key| !misses(&cache, key)));
    }

    #[test]
    fn a_damaged_entry_is_replaced() {
        let (_root, cache) = fresh();
        misses(&cache, &["other"]);
        let foreign = fs::read(&entries(&cache)[0]).unwrap();
        fs::remove_file(&entries(&cache)[0]).unwrap();
        misses(&cache, &["key"]);
        let path = &entries(&cache)[0];
        let sound = fs::read(path).unwrap();
        let mut flipped = sound.clone();
        flipped[100] ^= 1;
        for damaged in [&[], &sound[..7], &sound[..sound.len() - 1], &flipped, &foreign] {
            fs::write(path, damaged).unwrap();
            assert!(misses(&cache, &["key"]));
            assert!(!misses(&cache, &["key"]));
        }
    }

    #[test]
    fn a_failure_is_not_kept() {
        let (_root, cache) = fresh();
        assert_eq!(cache.get_or_make(&["key"], || Err("no")), Err("no"));
        assert!(misses(&cache, &["key"]));
    }

    #[test]
    fn nowhere_to_write_is_no_error() {
        // Permissions do not stop root, but a file in the directory's place does.
        let file = tempfile::NamedTempFile::new().unwrap();
        for cache in [Cache::at(Some(file.path().into())), Cache::at(None)] {
            assert!(misses(&cache, &["key"]) && misses(&cache, &["key"]));
        }
    }

    #[test]
    fn racing_writers_leave_one_sound_entry() {
        let (_root, cache) = fresh();
        let start = std::sync::Barrier::new(8);
        let make = || Ok::<_, ()>(vec![7; 1 << 20]).inspect(|_| _ = start.wait());
        crate::in_parallel(&[(); 8], 8, |()| cache.get_or_make(&["key"], make).unwrap());
        assert_eq!(entries(&cache).len(), 1);
        assert_eq!(cache.get_or_make(&["key"], || Err(())), Ok(vec![7; 1 << 20]));
    }
}
