use std::fs;

use moeity_core::{Pass, PassKind, Recording, TokenRoutes};
use moeity_formats::{OutputFile, read_recording};

use crate::support::*;

/// What `recording_v1.safetensors` holds: something in every field, and counts of every width.
fn sample() -> Recording {
    let mut it = Recording::new(3, 4, 6, 2).unwrap();
    it.totals.logical = expected(1).rows().flatten().map(|&count| count as u64).collect();
    it.totals.physical = (0..18).map(|at| u64::MAX - at).collect();
    it.totals.by_rank = (0..6).map(|at| at << 32).collect();
    it.traffic = vec![1, 2, 3, 1 << 60];
    (it.overwritten_passes, it.dropped_tokens, it.ids_per_token) = (1 << 33, 17, 2);
    for (at, kind) in
        [PassKind::Prefill, PassKind::Decode, PassKind::Untagged].into_iter().enumerate()
    {
        let (mut pass, mut routes) = (Pass::default(), TokenRoutes::default());
        (pass.number, pass.kind) = ((1 << 33) + at as u64, kind);
        let falling = |from: u32, len| (0..len).map(|step| from - step - at as u32).collect();
        pass.counts.logical = falling(255, 12);
        pass.counts.physical = falling(256, 18);
        pass.counts.by_rank = falling(u32::MAX, 6);
        (routes.rank, routes.pass, routes.layer) = (at % 2, pass.number, 2 - at);
        (routes.logical, routes.physical) = ([3, -1].repeat(at), [5, -1].repeat(at));
        it.passes.push(pass);
        it.tokens.push(routes);
    }
    it
}

fn bytes(recording: &Recording) -> Vec<u8> {
    let scratch = Scratch::new();
    OutputFile::new(scratch.path("it")).unwrap().write_recording(recording).unwrap();
    fs::read(scratch.path("it")).unwrap()
}

#[test]
fn version_1_is_still_read() {
    assert_eq!(read_recording(data("recording_v1.safetensors")).unwrap(), sample());
}

#[test]
fn a_recording_comes_back_whole_from_a_valid_safetensors_file() {
    for recording in [sample(), Recording::new(1, 1, 1, 1).unwrap()] {
        let written = bytes(&recording);
        assert_eq!(written, bytes(&recording));
        safetensors::SafeTensors::deserialize(&written).unwrap();
        assert_eq!(read_recording(Scratch::new().file(written)).unwrap(), recording);
    }
}

#[test]
fn small_counts_take_a_byte_each() {
    let mut recording = Recording::new(61, 256, 288, 32).unwrap();
    let (empty, mut pass) = (bytes(&recording).len(), Pass::default());
    let counts = &mut pass.counts;
    [counts.logical, counts.physical, counts.by_rank] =
        [256, 288, 32].map(|cols| vec![200; 61 * cols]);
    recording.passes.push(pass);
    assert!(bytes(&recording).len() - empty < 61 * (256 + 288 + 32) + 100);
}

#[test]
fn a_later_version_or_a_damaged_recording_is_refused() {
    let (scratch, whole) = (Scratch::new(), bytes(&sample()));
    let later = scratch.file(replaced(&whole, b"version\":\"1\"", b"version\":\"2\""));
    assert_refused(read_recording(&later), "version 2, but this moeity reads only version 1");
    assert_refused(load(&later), "version 2");
    for (old, new, cause) in [
        ("\"traffic\"", "\"traffik\"", "no tensor `traffic`"),
        ("\"shape\":[2,2]", "\"shape\":[1,4]", "`traffic` has shape [1, 4], expected [2, 2]"),
        ("I16", "F16", "has type F16"),
    ] {
        assert_refused(
            read_recording(scratch.file(replaced(&whole, old.as_bytes(), new.as_bytes()))),
            cause,
        );
    }
    assert_refused(read_recording(scratch.file(&whole[..whole.len() - 1])), "truncated");
    assert_refused(read_recording(data("trtllm/rank0.safetensors")), "not a moeity recording");
    let mut ragged = sample();
    ragged.passes[1].counts.logical.pop();
    assert_refused(
        OutputFile::new(scratch.path("it")).unwrap().write_recording(&ragged),
        "another shape",
    );
}
