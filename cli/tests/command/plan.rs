use std::fs;

use moeity_formats::{ModelConfig, read_placement};
use serde_json::{Value, json};

use crate::support::{Call, Sandbox, data};

fn plan(sandbox: &Sandbox, words: &str) -> Call {
    fs::copy(data("load/stat.pt"), sandbox.path("stat.pt")).unwrap();
    fs::copy(data("load/config.json"), sandbox.path("config.json")).unwrap();
    sandbox.moeity("plan stat.pt").words(words)
}

fn figure(report: &Value, key: &str) -> f64 {
    (report[key].as_f64().unwrap() * 1e6).round() / 1e6
}

#[test]
fn every_format_holds_the_same_plan_and_is_a_start_that_stays() {
    let (sandbox, mut loaded_rows) = (Sandbox::new(), Vec::new());
    let config = ModelConfig::read(data("load/config.json")).unwrap();
    for (format, flag) in [
        (
            "sglang",
            "--ep-num-redundant-experts 2 --ep-dispatch-algorithm dynamic --init-expert-location map",
        ),
        ("ascend", r#""expert_map_path":"map""#),
        ("trtllm", r#"load_balancer: "map""#),
    ] {
        let sizes = "--ranks 2 --slots 6 --config config.json";
        let text =
            plan(&sandbox, sizes).words("--output map --format").words(format).succeeds().stdout;
        assert!(text.contains(flag), "{text}");
        let placement = read_placement(sandbox.path("map"), 2, Some(&config)).unwrap();
        loaded_rows.push(placement.rows().skip(1).flatten().copied().collect::<Vec<_>>());
        let again = plan(&sandbox, sizes).words("--from map --output out/result --json --format");
        let again = again.words(format).succeeds();
        assert_eq!(again.json()["moves"], 0);
        assert_eq!(again.bytes, fs::read(sandbox.path("map")).unwrap());
    }
    assert!(loaded_rows.iter().all(|rows| *rows == loaded_rows[0]));
}

#[test]
fn a_budget_bounds_the_moves_from_the_trivial_placement() {
    let sandbox = Sandbox::new();
    let replan = |budget| {
        let words = "--ranks 2 --slots 4 --from trivial --output out/result --json --max-moves";
        plan(&sandbox, words).words(budget).succeeds().json()
    };
    // The ranks have 10 and 6 in one layer, and 6 and 10 in the other. No swap helps either.
    assert_eq!((figure(&replan("9"), "imbalance"), &replan("9")["moves"]), (1.25, &json!(0)));
    fs::write(sandbox.path("hot.json"), r#"{"logical_count": [[5, 5, 1, 1]]}"#).unwrap();
    for (budget, imbalance, moves) in [(1, 1.666667, 0), (2, 1.0, 2)] {
        let words = "plan hot.json --ranks 2 --slots 4 --from trivial --output out/result --json";
        let report =
            sandbox.moeity(words).flag("--max-moves", budget.to_string()).succeeds().json();
        assert_eq!(figure(&report, "imbalance_before"), 1.666667);
        assert_eq!((figure(&report, "imbalance"), &report["moves"]), (imbalance, &json!(moves)));
    }
}

#[test]
fn a_config_gives_groups_where_the_nodes_can_share_them() {
    let sandbox = Sandbox::new();
    let with = |words| {
        plan(&sandbox, "--config config.json --output a.json --json").words(words).succeeds()
    };
    let grouped = with("--ranks 4 --slots 8 --nodes 2").json();
    assert_eq!((&grouped["groups"], figure(&grouped, "lower_bound")), (&json!(2), 1.25));
    assert!(figure(&with("--ranks 4 --slots 8 --nodes 2 --no-groups").json(), "imbalance") < 1.25);
    assert!(with("--ranks 4 --slots 8 --nodes 2 --from a.json").stderr.contains("has raised"));
    let uneven = with("--ranks 3 --slots 6 --nodes 3");
    assert!(uneven.json()["groups"].is_null() && uneven.stderr.contains("3 nodes cannot share"));
}

#[test]
fn the_static_choice_changes_the_figure_and_the_flags() {
    let sandbox = Sandbox::new();
    // Two replicas share three ranks' rows as 2 and 1.
    fs::write(sandbox.path("hot.json"), r#"{"logical_count": [[6, 0]]}"#).unwrap();
    let with = |dispatch| {
        let call =
            sandbox.moeity("plan hot.json --ranks 3 --slots 3 --json --dispatch").words(dispatch);
        call.flag("--output", "my plan.json").succeeds().json()
    };
    assert_eq!(figure(&with("even"), "imbalance"), 1.5);
    let report = with("sglang-static");
    assert_eq!(figure(&report, "imbalance"), 2.0);
    assert!(
        report["flags"].as_str().unwrap().ends_with("static --init-expert-location 'my plan.json'")
    );
}

#[test]
fn vllm_ascend_is_warned_of_layers_that_may_be_dense() {
    let words = "--ranks 2 --slots 6 --format ascend --output out/result";
    let done = plan(&Sandbox::new(), words).succeeds();
    assert!(done.stderr.contains("--config"), "{}", done.stderr);
    assert_eq!(serde_json::from_slice::<Value>(&done.bytes).unwrap()["moe_layer_count"], 3);
}

#[test]
fn what_cannot_be_planned_is_bad_input() {
    let sandbox = Sandbox::new();
    let lacking = json!({"physical_to_logical_map": [[0, 1, 2, 3], [0, 1, 2, 2], [0, 1, 2, 3]]});
    fs::write(sandbox.path("map.json"), lacking.to_string()).unwrap();
    for (words, cause) in [
        ("--ranks 2 --slots 2", "too few for 4 experts"),
        ("--ranks 3 --slots 4", "3 ranks cannot share"),
        ("--ranks 0 --slots 4", "`ranks` must be at least 1"),
        ("--ranks 2 --slots 4 --nodes 4", "cannot share 2 ranks"),
        ("--ranks 2 --slots 4 --groups 3", "cannot share 4 experts"),
        ("--ranks 2 --slots 4 --from map.json", "lacks expert 3 in layer 1"),
        ("--ranks 2 --slots 6 --from map.json", "has 4 slots in a layer, not 6"),
        ("--ranks 2 --slots 4 --max-moves 1", "--from"),
        ("--ranks 2 --slots 4 --dispatch sglang-static --format trtllm", "needs --format sglang"),
        ("--ranks 1 --slots 6 --format ascend", "twice"),
    ] {
        plan(&sandbox, "--output out/result").words(words).fails(2, &[cause]);
    }
}
