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
fn a_count_of_one_is_singular() {
    let sandbox = Sandbox::new();
    sandbox.moeity("run --backend cpu --record one").succeeds();
    let text = sandbox.moeity("load one").succeeds().stdout;
    assert!(text.contains(": 1 layer of 32 experts") && text.contains("last 1 pass:"), "{text}");
    let text = sandbox.moeity("plan one --ranks 1 --slots 32 --output map").succeeds().stdout;
    assert!(
        text.starts_with("1 layer (1 with load) of 32 experts, in 32 slots on 1 rank\n"),
        "{text}"
    );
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

/// Has `d/a.json` and `d/b.json`, whose sum is [`SUM`].
fn folder() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.put("d/a.json", r#"{"logical_count": [[4, 3, 0, 1]]}"#);
    sandbox.put("d/b.json", r#"{"logical_count": [[5, 0, 2, 1]]}"#);
    sandbox
}

const SUM: [[u64; 4]; 1] = [[9, 3, 2, 2]];

fn total(sandbox: &Sandbox, words: &str) -> Value {
    sandbox.moeity("load --json").words(words).succeeds().json()["logical_count"].take()
}

#[test]
fn a_file_counts_once_however_it_is_named() {
    let sandbox = folder();
    std::os::unix::fs::symlink("a.json", sandbox.path("d/latest.json")).unwrap();
    fs::hard_link(sandbox.path("d/b.json"), sandbox.path("hard")).unwrap();
    for words in ["d", "d d/a.json", "d ./d/../d", "hard d", "d/a.json d/b.json d/latest.json"] {
        assert_eq!(total(&sandbox, words), json!(SUM), "{words}");
    }
}

#[test]
fn a_folders_own_sums_and_plans_do_not_count() {
    let sandbox = folder();
    for _ in 0..2 {
        assert_eq!(total(&sandbox, "d --output d/sum.json"), json!(SUM));
        sandbox.moeity("plan d --ranks 2 --slots 4 --output d/plan.json").succeeds();
    }
    sandbox.put("d/printed.json", sandbox.moeity("load d --json").succeeds().stdout);
    assert!(sandbox.moeity("load d").succeeds().stderr.contains("sum.json is a sum"));
    sandbox.put("d/c.json", r#"{"logical_count": [[1, 1, 1, 1]]}"#);
    assert_eq!(total(&sandbox, "d --output d/sum.json"), json!([[10, 4, 3, 3]]));
}

#[test]
fn a_folder_of_sums_adds_up_without_their_total() {
    let sandbox = folder();
    sandbox.moeity("load d/a.json --output out/a.json").succeeds();
    sandbox.moeity("load d/b.json --output out/b.json").succeeds();
    fs::rename(sandbox.path("out"), sandbox.path("days")).unwrap();
    fs::create_dir(sandbox.path("out")).unwrap();
    for _ in 0..2 {
        assert_eq!(total(&sandbox, "days --output days/all.json"), json!(SUM));
    }
    sandbox.moeity("load days --output days/a.json").fails(2, &["both read and written"]);
}

#[test]
fn a_likely_copy_is_counted_with_a_warning() {
    let sandbox = folder();
    sandbox.put("copy.json", sandbox.get("d/a.json"));
    let warning = |words| sandbox.moeity("load").words(words).succeeds().stderr;
    assert_eq!(warning("d --output sum.json"), "");
    assert!(warning("d copy.json").contains("copy.json has the same load as d/a.json"));
    assert!(warning("d sum.json").contains("sum.json has the same load as the other files"));
}

#[test]
fn a_run_that_is_both_traced_and_recorded_counts_once() {
    let sandbox = Sandbox::new();
    sandbox.moeity("run --backend cpu --trace out --record out/run.safetensors").succeeds();
    assert_eq!(total(&sandbox, "out"), total(&sandbox, "out/run.safetensors"));
}
