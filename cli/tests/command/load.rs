use std::fs;

use moeity_formats::{OutputFile, read_recording};
use serde_json::{Value, json};

use crate::support::{Sandbox, data};

fn counts(times: u64) -> Value {
    json!([[0, 0, 0, 0], [9, 1, 4, 2], [3, 3, 8, 2]].map(|row| row.map(|count| count * times)))
}

#[test]
fn files_of_every_engine_add_up_and_export() {
    let sandbox = Sandbox::new();
    let mut call = sandbox.moeity("load --json --output out/result");
    let names = ["stat.pt", "per_pass", "trtllm", "recording_v1.safetensors"];
    call.command.args(names.map(|name| data("load").join(name)));
    let done = call.succeeds();
    assert_eq!(done.json()["logical_count"], counts(4));
    assert_eq!(done.json()["files"].as_array().unwrap().len(), 6);
    let exported: Value = serde_json::from_slice(&done.bytes).unwrap();
    assert_eq!(exported, json!({"logical_count": counts(4)}));
}

#[test]
fn text_shows_each_layer_that_has_load() {
    let text = Sandbox::new().moeity("load").flag("--", data("load/stat.pt")).succeeds().stdout;
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(text.contains("1 16 2.25 0 0 (56.2%), 2 (25.0%)"), "{text}");
    assert!(text.ends_with("layers with no load: 1"), "{text}");
}

#[test]
fn the_ranks_recordings_are_merged_for_their_balance() {
    let sandbox = Sandbox::new();
    let mut recording = read_recording(data("load/recording_v1.safetensors")).unwrap();
    for (name, rows) in [("a", [100, 0]), ("b", [0, 200])] {
        recording.passes.iter_mut().for_each(|pass| pass.counts.by_rank = rows.repeat(3));
        OutputFile::new(sandbox.path(name)).unwrap().write_recording(&recording).unwrap();
    }
    let report = sandbox.moeity("load a b --json").succeeds().json();
    assert_eq!(report["logical_count"], counts(2));
    assert_eq!(report["recording"]["balancedness"], json!({"10": 0.75, "100": 0.75, "1000": 0.75}));
    assert_eq!(report["recording"]["traffic"][0], json!([2, 4]));
    let text = sandbox.moeity("load a b").succeeds().stdout;
    assert!(text.contains("last 3 passes: 0.7500") && text.contains("not kept: 34"), "{text}");
}

#[test]
fn bad_files_are_bad_input() {
    let sandbox = Sandbox::new();
    let load = || sandbox.moeity("load --output out/result");
    load().words("absent.pt").fails(2, &["absent.pt", "no such file"]);
    load().flag("--", data("load/refused_call.pt")).fails(2, &["refused_call.pt", "never run"]);
    assert!(!sandbox.path("pickle-was-run").exists());
    fs::write(sandbox.path("a.json"), r#"{"logical_count": [[1, -1]]}"#).unwrap();
    load().words("a.json").fails(2, &["a.json", "negative"]);
}
