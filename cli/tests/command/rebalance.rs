use std::fs;

use moeity_formats::read_recording;
use serde_json::{Value, json};

use crate::run::run;
use crate::support::*;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_bare_run_lowers_the_imbalance_and_keeps_the_output() {
    let sandbox = Sandbox::new();
    let report = sandbox.moeity("run --backend cpu --json").succeeds().json();
    let first = &report["rebalances"][0];
    assert!(
        number(&first["recorded_imbalance"]) > 1.02 && number(&first["moves"]) > 0.0,
        "{report}"
    );
    assert!(
        (number(&report["imbalance"]) / number(&first["planned_imbalance"]) - 1.0).abs() < 0.01
    );
    assert!(number(&report["imbalance"]) < 1.015, "{report}");
    let alone = sandbox.moeity("run --backend cpu --ranks 1 --json").succeeds().json();
    assert_eq!([&first["output_hash"], &report["output_hash"]], [&alone["output_hash"]; 2]);
    let other =
        sandbox.moeity("run --backend cpu --pre-reduced --steps 1 --json").succeeds().json();
    assert_ne!(other["output_hash"], alone["output_hash"]);
    let text = sandbox.moeity("run --backend cpu").succeeds().stdout;
    assert!(text.contains("replanned to 1.0") && text.contains(", the same"), "{text}");
}

#[test]
fn live_rebalancing_keeps_the_bytes_on_every_backend_and_transport() {
    let sandbox = Sandbox::new();
    let flags = BACKENDS
        .map(|backend| (backend, ""))
        .into_iter()
        .chain([("cpu", "--transport processes --slots 20")]);
    for (backend, more) in flags {
        let call = || run(&sandbox, "deepseek_v3").words(&format!("--backend {backend} --json"));
        let live = call()
            .words(&format!("--ranks 4 --capacity 20 --steps 3 --rebalance-every 1 {more}"))
            .succeeds();
        assert!(number(&live.json()["rebalances"][0]["moves"]) > 0.0);
        assert_eq!(live.json()["rebalances"][1]["moves"], 0, "the same load moves nothing again");
        assert!(live.bytes == call().succeeds().bytes, "{backend} {more}");
    }
}

#[test]
fn a_recording_has_all_steps_and_ranks_under_the_models_layer_and_its_plan_runs() {
    let sandbox = Sandbox::new();
    let call = || run(&sandbox, "olmoe").words("--backend cpu --ranks 4 --json");
    let first = call().words("--steps 3 --record load.safetensors").succeeds();
    let recording = read_recording(sandbox.path("load.safetensors")).unwrap();
    let mut expected = vec![0; 2 * recording.experts];
    first.tensors()["ids"]
        .integers()
        .unwrap()
        .iter()
        .for_each(|&id| expected[recording.experts + id as usize] += 3);
    assert_eq!((recording.layers, recording.ranks, recording.passes.len()), (2, 4, 3));
    assert_eq!(recording.totals.logical, expected);

    let slots = recording.experts + 4;
    sandbox
        .moeity(&format!("plan load.safetensors --ranks 4 --slots {slots} --output map.json"))
        .succeeds();
    let placed = call().words("--placement map.json").succeeds();
    assert!(placed.bytes == first.bytes);
    assert!(number(&placed.json()["imbalance"]) < number(&first.json()["imbalance"]));
}

#[test]
fn a_placement_that_does_not_fit_is_refused() {
    let sandbox = Sandbox::new();
    let all: Vec<_> = (0..32).collect();
    let refused = |rows: Value, ranks: usize, causes: &[&str]| {
        fs::write(sandbox.path("map.json"), json!({ "physical_to_logical_map": rows }).to_string())
            .unwrap();
        sandbox
            .moeity(&format!("run --backend cpu --ranks {ranks} --placement map.json"))
            .fails(2, causes);
    };
    refused(json!([all]), 3, &["map.json", "3 ranks"]);
    refused(json!([Vec::from_iter((0..32).map(|slot| slot % 31))]), 2, &["map.json", "expert 31"]);
    refused(json!([all[..16]]), 2, &["map.json", "32 experts"]);
    sandbox
        .moeity("run --steps 2 --rebalance-every 1 --slots 30")
        .fails(2, &["too few for 32 experts"]);
    sandbox.moeity("run --steps 2 --rebalance-every 0").fails(2, &["--rebalance-every"]);
}

#[test]
fn asking_for_a_rebalance_gives_one_or_a_warning() {
    let sandbox = Sandbox::new();
    let call =
        || run(&sandbox, "olmoe").words("--backend cpu --ranks 2 --rebalance-every 3 --json");
    assert_eq!(call().succeeds().json()["rebalances"][0]["after_steps"], 3);
    assert!(call().words("--steps 3").succeeds().stderr.contains("before the first rebalance"));
}

#[test]
fn a_plan_says_when_groups_stay_split_and_leaves_an_idle_layer_alone() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("load.json"), r#"{"logical_count": [[0, 0], [16, 3]]}"#).unwrap();
    fs::write(
        sandbox.path("old.json"),
        r#"{"physical_to_logical_map": [[1, 0, 1, 1], [0, 0, 0, 1]]}"#,
    )
    .unwrap();
    let plan = || {
        sandbox.moeity(
            "plan load.json --ranks 2 --nodes 2 --slots 4 --from old.json --output new.json --json",
        )
    };
    plan().words("--dispatch sglang-static").succeeds();
    let new: Value = serde_json::from_slice(&fs::read(sandbox.path("new.json")).unwrap()).unwrap();
    assert_eq!(new["physical_to_logical_map"][0], json!([1, 0, 1, 1]));
    let split = plan().words("--groups 2 --max-moves 0").succeeds();
    assert!(
        split.stderr.contains("a group is still on several nodes in 1 layer;")
            && split.json()["groups"].is_null()
    );
}
