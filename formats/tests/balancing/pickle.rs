use std::fs;
use std::path::Path;

use moeity_balance::Load;
use moeity_formats::Result;

use crate::support::*;

const KEY: &[u8] = b"\x80\x02}X\x0d\0\0\0logical_count";

/// Reads `stat.pt` with another pickle.
fn with_pickle(change: impl FnOnce(&[u8]) -> Vec<u8>) -> Result<Load> {
    let mut entries = unzip("stat.pt");
    entries[0].1 = change(&entries[0].1);
    load(Scratch::new().file(zip(&entries)))
}

#[test]
fn a_call_is_named_and_not_made() {
    assert_refused(load(data("refused_call.pt")), "it calls `posix.mkdir`");
    assert!(!Path::new("pickle-was-run").exists());
}

#[test]
fn what_torch_can_save_but_is_no_load_is_refused() {
    assert_refused(load(data("refused_expanded.pt")), "expands to far more");
    assert_refused(load(data("refused_negative.pt")), "negative (-9) for expert 0 of layer 1");
    assert_refused(load(data("refused_legacy.pt")), "bare pickle");
}

#[test]
fn shapes_are_held_to_the_storage() {
    let shaped = |shape: &[u8]| with_pickle(|old| replaced(old, b"K\x03K\x03K\x04\x87", shape));
    assert_eq!(shaped(b"K\x02K\x03K\x04\x87").unwrap(), expected(1));
    assert_refused(shaped(b"K\x04K\x03K\x04\x87"), "needs 192 bytes, but its storage has 144");
    assert_refused(shaped(b"K\x01J\0\0\0\x7fJ\0\0\0\x7f\x87"), "numbers in one table");
    assert_refused(shaped(b"J\0\0\0\x7fK\0K\0\x87"), "expands to far more");
    assert_refused(shaped(b"K\x01J\0\0\0\x7fK\0\x87"), "empty");
    assert_refused(shaped(b"K\x01J\xff\xff\xff\xffK\x04\x87"), "damaged tensor");
    assert_refused(shaped(b"K\x24\x85"), "1 dimensions");
}

#[test]
fn depth_cycles_and_sharing_do_no_harm() {
    let counts = |body: &[u8]| with_pickle(|_| [KEY, body, b"s."].concat());
    let deep = [b"]".repeat(200_000), b"a".repeat(199_999)].concat();
    assert_refused(counts(&deep), "a list where a number belongs");
    assert_refused(counts(b"]q\0h\0a"), "a list where a number belongs");
    // 100,000 passes that are one table, whose 1,000 rows are one row.
    let row = [&b"]q\0("[..], &b"K\x01".repeat(1000), b"e"].concat();
    let table = [&b"]q\x01("[..], &row, &b"h\0".repeat(999), b"e"].concat();
    let passes = [&b"]("[..], &table, &b"h\x01".repeat(99_999), b"e"].concat();
    assert_refused(counts(&passes), "expands to far more");
    assert_refused(counts(&b"]".repeat(3 << 20)), "objects");
    assert_refused(counts(b"\x8d\xff\xff\xff\xff\xff\xff\xff\xff"), "damaged pickle");
    assert_refused(counts(b"j\xff\xff\xff\xff"), "is unknown");
}

#[test]
fn a_damaged_archive_is_refused() {
    let (scratch, whole) = (Scratch::new(), fs::read(data("stat.pt")).unwrap());
    assert_refused(load(scratch.file(&whole[..whole.len() / 2])), "truncated");
    let flipped = replaced(&whole, b"\x05\0\0\0\x01\0\0\0", b"\x06\0\0\0\x01\0\0\0");
    assert_refused(load(scratch.file(flipped)), "checksum");
    let mut entries = unzip("stat.pt");
    entries.retain(|entry| !entry.0.ends_with("data/0"));
    assert_refused(load(scratch.file(zip(&entries))), "stat/data/0");
    entries.remove(0);
    assert_refused(load(scratch.file(zip(&entries))), "no data.pkl");
}
