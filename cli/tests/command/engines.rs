//! `moeity report` on other engines' traces and load, and on folders that were used before.

use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, SystemTime};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::*;

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// SGLang's files of two ranks, whose experts take `us` in each decode step, and its `load`.
fn capture(sandbox: &Sandbox, directory: &str, steps: u32, us: [u32; 2], load: [u32; 4]) {
    for (rank, us) in us.into_iter().enumerate() {
        let step = |step: u32| {
            let (ts, args) = (step * 10_000, json!({"correlation": step}));
            [
                ("user_annotation", "step[DECODE bs=8]", ts, 10),
                ("cuda_runtime", "cudaGraphLaunch", ts + 1, 1),
                ("kernel", "fused_moe_kernel", ts + 20, us),
            ]
            .map(|(cat, name, ts, dur)| {
                json!({"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args})
            })
        };
        let trace = json!({"traceEvents": Vec::from_iter((0..steps).flat_map(step))}).to_string();
        sandbox.put(&format!("{directory}/1.5-TP-{rank}-EP-{rank}.trace.json.gz"), gzip(trace));
    }
    sandbox.put(&format!("{directory}/load.json"), json!({"logical_count": [load]}).to_string());
}

fn report(sandbox: &Sandbox, words: &str) -> Value {
    sandbox.moeity("report --json").words(words).succeeds().json()
}

fn causes(report: &Value) -> Value {
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["rank"], it["cause"]]))
        .collect()
}

#[test]
fn the_engines_load_tells_hot_experts_from_a_slow_device() {
    let sandbox = Sandbox::new();
    capture(&sandbox, "hot", 4, [200, 600], [1000, 1000, 3000, 3000]);
    capture(&sandbox, "slow", 4, [200, 600], [2000; 4]);
    let hot = report(&sandbox, "hot");
    assert_eq!(causes(&hot), json!([[1, "hot_experts"]]));
    assert_eq!(hot["savings"][0]["saved_us"], 200.0);
    assert_eq!(causes(&report(&sandbox, "slow")), json!([[1, "slow_device"]]));

    // Under this placement the same load is even, and no longer explains the time.
    sandbox.put("hot/map.json", r#"{"physical_to_logical_map": [[0, 2, 3, 1, 2, 3]]}"#);
    let placed = report(&sandbox, "hot --placement hot/map.json");
    assert_eq!((causes(&placed), &placed["notes"]), (json!([[1, "slow_device"]]), &json!([])));
    let call = |words| sandbox.moeity("report --placement hot/map.json").words(words);
    call("hot --output hot/map.json").fails(2, &["both read and written"]);
    call("hot/1.5-TP-0-EP-0.trace.json.gz").fails(2, &["only for another engine's load"]);
}

#[test]
fn a_dump_of_passes_knows_the_ranks_that_had_the_rows() {
    let sandbox = Sandbox::new();
    let dump = json!({
        "last_physical_to_logical_map": [[0, 2, 1, 3]],
        "records": [{"global_physical_count": [[100, 200, 100, 400]]}],
    });
    sandbox.put("dump.json", dump.to_string());
    assert_eq!(report(&sandbox, "dump.json --ranks 2")["ranks"][1]["load"], 1.25);
}

#[test]
fn a_baseline_of_another_length_is_compared_by_the_step() {
    let sandbox = Sandbox::new();
    capture(&sandbox, "before", 9, [200, 800], [1000, 1000, 3000, 3000]);
    capture(&sandbox, "after", 3, [375, 375], [2000; 4]);
    let baseline = &report(&sandbox, "after --baseline before")["baseline"];
    let changes = baseline["changes"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(changes.map(|it| json!([it["measure"], it["baseline"], it["value"]]))),
        json!([
            ["experts", 500.0, 375.0],
            ["total", 500.0, 375.0],
            ["slowest_rank", 1.6, 1.0],
            ["imbalance", 1.5, 1.0]
        ])
    );
    assert_eq!(baseline["report"]["findings"][0]["rank"], 1);
    let shown = sandbox.moeity("report after --baseline before --output out/result").succeeds();
    assert!(shown.stdout.contains("-25.0%") && shown.stdout.contains("Baseline: Rank 1 has"));
    assert!(String::from_utf8(shown.bytes).unwrap().contains("<td>-25.0%</td>"));
    sandbox.moeity("report after --baseline absent").fails(2, &["absent cannot be read"]);
    sandbox
        .moeity("report after --baseline before --output before/load.json")
        .fails(2, &["both read and written"]);

    sandbox.put("rules.gz", gzip("combine fused_moe"));
    let ruled = report(&sandbox, "after --baseline before --rules rules.gz");
    assert_eq!(ruled["baseline"]["changes"][0]["measure"], "combine");
    assert_eq!(ruled["baseline"]["changes"][0]["percent"], -25.0);
}

#[test]
fn gzipped_load_reads_like_the_plain_file_and_counts_once() {
    let sandbox = Sandbox::new();
    sandbox.moeity("run --backend cpu --ranks 2 --record ours.safetensors").succeeds();
    sandbox.put("stat.pt", fs::read(data("load/stat.pt")).unwrap());
    sandbox.put("counts.json", r#"{"logical_count": [[100, 100, 900, 100]]}"#);
    for name in ["ours.safetensors", "stat.pt", "counts.json"] {
        let (packed, plain) = (gzip(sandbox.get(name)), report(&sandbox, name));
        sandbox.put(&format!("{name}.d/{name}.gz"), &packed);
        assert_eq!(report(&sandbox, &format!("{name}.d")), plain, "{name}");
        sandbox.put("cut.gz", &packed[..packed.len() - 9]);
        sandbox.moeity("report cut.gz").fails(2, &["cut.gz", "truncated"]);
    }
    sandbox.put("stat.pt.d/stat.pt", sandbox.get("stat.pt"));
    let loaded = sandbox.moeity("load --json stat.pt.d").succeeds().json();
    assert_eq!(loaded["files"].as_array().unwrap().len(), 1);
    sandbox.put("bomb.gz", gzip([b'x'; 1 << 20]).repeat(10_000));
    sandbox.moeity("report bomb.gz").fails(2, &["over 256 MiB"]);
}

#[test]
fn a_folder_that_was_used_before_gives_the_latest_run() {
    for (earlier, later) in [("--ranks 4", ""), ("--ranks 2", "--gzip"), ("--ranks 4 --gzip", "")] {
        let sandbox = Sandbox::new();
        let run =
            |flags: &str| sandbox.moeity("run --backend cpu --trace t").words(flags).succeeds();
        run(&format!("--steps 5 {earlier}"));
        sandbox.moeity("report t --merge t/old.json").succeeds();
        for file in fs::read_dir(sandbox.path("t")).unwrap() {
            let file = File::open(file.unwrap().path()).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(60)).unwrap();
        }
        run(&format!("--steps 3 --ranks 2 {later}"));
        let ending = if later.is_empty() { "json" } else { "json.gz" };
        let named = format!("t/rank0_trace.{ending} t/rank1_trace.{ending} t/load.safetensors");
        sandbox.moeity("report t --merge t/all.json").succeeds();
        sandbox.put("t/empty.json", "");
        sandbox.put("t/frontend.json", r#"{"traceEvents": []}"#);
        let whole = sandbox.moeity("report --json t").succeeds();
        assert_eq!(whole.json(), report(&sandbox, &named), "{earlier}, {later}");
        assert!(whole.stderr.contains("old.json") && whole.stderr.contains("empty.json is empty"));

        sandbox.moeity("run --backend cpu --ranks 2 --trace u").succeeds();
        sandbox.moeity("report t u").fails(2, &["as an earlier trace has"]);
    }
}
