//! Seeded damage to a sample of each format. `MOEITY_FUZZ_ROUNDS` makes it longer.

use std::fs;

use fastrand::Rng;
use moeity_formats::{Error, read_load, read_placement, read_recording};

use crate::placement::{FORMATS, text};
use crate::support::*;

/// Words that mean something to a parser: large and odd numbers, brackets and pickled integers.
const WORDS: [&[u8]; 14] = [
    b"0",
    b"-1",
    b"1e308",
    b"NaN",
    b"18446744073709551615",
    b"[]",
    b"[[",
    b"{}",
    b"*a",
    b"K\0",
    b"J\xff\xff\xff\x7f",
    b"\x8a\x08\0\0\0\0\0\0\0\x40",
    b"h\x02",
    b"\xff\xff\xff\xff",
];

fn damage(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..=3) {
        let start = rng.usize(..=bytes.len());
        let range = start..bytes.len().min(start + rng.usize(0..=3));
        let from = rng.usize(..=bytes.len());
        let new = match rng.u8(0..5) {
            0 => range.clone().map(|_| rng.u8(..)).collect(),
            1 => range.clone().map(|at| bytes[at] ^ 1 << rng.u8(0..3)).collect(),
            2 => bytes[from..].iter().copied().take(rng.usize(0..24)).collect(),
            3 => Vec::new(),
            _ => WORDS[rng.usize(..WORDS.len())].to_vec(),
        };
        bytes.splice(range, new);
    }
}

/// Every reader must answer each file, and the damage must leave some readable and some not.
fn fuzz(name: &str, mut damaged: impl FnMut(&mut Rng) -> Vec<u8>) {
    let rounds = std::env::var("MOEITY_FUZZ_ROUNDS").map_or(500, |it| it.parse().unwrap());
    let (scratch, config, mut readable) = (Scratch::new(), config(), 0);
    for seed in 0..rounds {
        println!("{name}, seed {seed}");
        let path = scratch.file(damaged(&mut Rng::with_seed(seed)));
        let config = (seed % 2 == 0).then_some(&config);
        let errors = [
            read_load(&[&path], config).err(),
            read_placement(&path, 2, config).err(),
            read_recording(&path).err(),
        ];
        assert!(errors.iter().flatten().all(|error| matches!(error, Error::Input { .. })));
        readable += u64::from(errors.iter().any(Option::is_none));
    }
    assert!((1..rounds).contains(&readable), "{name}: {readable} of {rounds}");
}

fn fuzz_bytes(name: &str, sample: &[u8]) {
    fuzz(name, |rng| {
        let mut bytes = sample.to_vec();
        damage(&mut bytes, rng);
        bytes
    });
}

#[test]
fn damaged_text_never_panics() {
    FORMATS.into_iter().for_each(|it| fuzz_bytes(&format!("{it:?}"), text(it).as_bytes()));
    fuzz_bytes(
        "steps",
        br#"{"logical_count": [[[9, 1, 4, 2], [3, 3, 8, 2]], [[1, 1, 1, 1], [0, 0, 0, 0.5]]]}"#,
    );
}

#[test]
fn damaged_files_never_panic() {
    for name in ["map.yaml", "stat.pt", "recording_v1.safetensors", "trtllm/rank0.safetensors"] {
        fuzz_bytes(name, &fs::read(data(name)).unwrap());
    }
}

/// Zipped again, since a checksum would stop the damage before the parser.
#[test]
fn damaged_pickles_never_panic() {
    for name in ["stat.pt", "view.pt", "uint32.pt", "lists.pt", "per_token.pt", "ids_only.pt"] {
        let sample = unzip(name);
        fuzz(name, |rng| {
            let mut entries = sample.clone();
            let entry = if rng.u8(0..4) > 0 { 0 } else { rng.usize(..entries.len()) };
            damage(&mut entries[entry].1, rng);
            zip(&entries)
        });
    }
}
