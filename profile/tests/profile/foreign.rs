//! Other profilers' files, and files that are no traces.

use std::fs;
use std::path::{Path, PathBuf};

use moeity::profile::{Analysis, Cause};
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::files::report_of;
use crate::planted::Cluster;

pub fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/traces").join(name)
}

fn top(report: &Value) -> Vec<(&str, u64, f64)> {
    let all = report["operations"].as_array().unwrap().iter();
    all.map(|it| {
        (
            it["name"].as_str().unwrap(),
            it["calls"].as_u64().unwrap(),
            it["total_us"].as_f64().unwrap(),
        )
    })
    .collect()
}

#[test]
fn a_real_pytorch_trace_gives_pytorchs_own_self_times() {
    let expected: Value =
        serde_json::from_slice(&fs::read(data("pytorch_cpu.expected.json")).unwrap()).unwrap();
    let report = json!(report_of(&[data("pytorch_cpu.json.gz")]));
    let found = top(&report);
    for (name, us) in expected.as_object().unwrap() {
        let ours = found.iter().find(|it| it.0 == name).unwrap_or_else(|| panic!("{name}")).2;
        assert!((ours - us.as_f64().unwrap()).abs() < 0.1, "{name}: {ours}, not {us}");
    }
    assert_eq!(report["steps"], 3);
    assert!(report["operations"][0]["shape"].as_str().unwrap().starts_with("[["));
}

#[test]
fn kernels_tell_the_slowest_rank_by_their_names() {
    let directory = tempfile::tempdir().unwrap();
    let kernel = |name: &str, dur: Value| json!({"ph": "X", "cat": "kernel", "name": name, "ts": 1, "dur": dur});
    let write = |name: &str, experts: u64| {
        let events = json!([
            {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 9000},
            {"ph": "M", "name": "process_name", "pid": "Spans", "args": {"name": "x"}},
            kernel("fused_moe_kernel", json!(experts)),
            kernel("void deep_ep::intranode::combine<8>(int*)", json!(format!("{}", 2000 - 2 * experts))),
            kernel("attention", json!(-0.5)),
        ]);
        fs::write(directory.path().join(name), json!({ "traceEvents": events }).to_string())
            .unwrap();
        directory.path().join(name)
    };
    // A front end's trace has no rank and no kernel.
    let paths = [
        data("pytorch_cpu.json.gz"),
        write("17-TP-1.trace.json", 800),
        write("17-TP-0.trace.json", 300),
    ];
    let report = report_of(&paths);
    assert_eq!((report.slowest_rank, report.findings[0].cause), (Some(1), Cause::Unknown));
    assert_eq!(top(&json!(report))[1..], [("fused_moe_kernel", 2, 1100.0), ("attention", 2, 0.0)]);

    for (rows, cause) in [(100, Cause::SlowDevice), (800, Cause::HotExperts)] {
        let mut analysis = Analysis::new();
        paths.iter().for_each(|path| analysis.add_file(path).unwrap());
        analysis.add_recording(&Cluster::balanced(2, 1).with_rows(0, 5, rows).recording()).unwrap();
        assert_eq!(
            Vec::from_iter(analysis.report().findings.iter().map(|it| (it.rank, it.cause))),
            [(1, cause)]
        );
    }
}

#[test]
fn rpd_operations_without_a_description_go_by_their_type() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let script = "
        CREATE TABLE rocpd_string (id INTEGER PRIMARY KEY, string);
        CREATE TABLE rocpd_ustring (id INTEGER PRIMARY KEY, string);
        CREATE TABLE rocpd_op (gpuId, start, end, description_id, opType_id);
        INSERT INTO rocpd_string VALUES (1, ''), (2, 'CopyHostToDevice'), (3, 'ck_moe'), (4, 'rccl_main');
        INSERT INTO rocpd_op VALUES (2, 0, 1000, 1, 2), (2, 0, 9000, 4, 1), (3, 0, 3000, 3, 1), (3, 9, 8, 3, 1);";
    Connection::open(&file).unwrap().execute_batch(script).unwrap();
    let report = json!(report_of(&[&file]));
    assert_eq!(
        top(&report),
        [("rccl_main", 1, 9.0), ("ck_moe", 2, 3.0), ("CopyHostToDevice", 1, 1.0)]
    );
    assert_eq!(report["slowest_rank"], 3);

    Connection::open(&file).unwrap().execute_batch("DROP TABLE rocpd_op").unwrap();
    assert!(
        Analysis::new().add_file(&file).unwrap_err().to_string().contains("without RPD's tables")
    );
}

#[test]
fn what_is_no_trace_is_refused_with_the_reason() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let deep = format!(r#"{{"traceEvents": [{{"pid": {}"#, "[".repeat(100_000));
    for (content, cause) in [
        ("", "is empty"),
        ("\u{89}PNG", "neither JSON nor SQLite"),
        (r#"{"model_type": "mixtral"}"#, "no `traceEvents`"),
        ("[1, 2]", "expected an event"),
        (r#"{"traceEvents": []}"#, "no kernel and no operator"),
        (r#"{"traceEvents": 3}"#, "a list of events"),
        (r#"{"traceEvents": []} {}"#, "trailing"),
        (r#"{"traceEvents": [{"ph": "X", "dur": "soon"}]}"#, "\"soon\" is not a time"),
        (r#"{"traceEvents": [{"ph": "X", "dur": 1e300}]}"#, "is not a time"),
        (r#"{"distributedInfo": {"rank": 5000}, "traceEvents": [{"ph": "X"}]}"#, "1024 ranks"),
        (r#"[{"ph": "X", "args": {"moeity": {"layer": 9999}}}]"#, "1024 layers"),
        (&deep, "recursion limit"),
    ] {
        fs::write(&file, content).unwrap();
        let error = Analysis::new().add_file(&file).unwrap_err().to_string();
        assert!(error.contains(cause), "{content:.80}: {error}");
    }
}

/// The one rank's summary of a trace in which each of `kernels` takes 1 µs.
fn rank_of(file: &str, kernels: impl IntoIterator<Item = String>) -> Value {
    let directory = tempfile::tempdir().unwrap();
    let event = |name| json!({"ph": "X", "cat": "kernel", "name": name, "ts": 1, "dur": 1});
    let events = Vec::from_iter(kernels.into_iter().map(event));
    fs::write(directory.path().join(file), json!({ "traceEvents": events }).to_string()).unwrap();
    json!(report_of(&[directory.path().join(file)]))["ranks"][0].take()
}

#[test]
fn the_end_of_one_word_and_the_next_do_not_make_a_collective() {
    let work = ["small_reduce_kernel", "SmallGather<é>", "func_clamp", "prep_dispatch"];
    let waiting =
        ["all_reduce", "oneshotallreduce", "_Z9allToAllv", "ncclDevKernel", "a::EpCombine"];
    for (names, us) in [(&work[..], 0.0), (&waiting, 1.0)] {
        for name in names {
            assert_eq!(rank_of("a.json", [name.to_string()])["communication_us"], us, "{name}");
        }
    }
}

#[test]
fn communication_is_still_known_after_too_many_names() {
    let names = (0..17_000).map(|number| format!("gemm_{number}")).chain(["nccl".to_owned()]);
    let rank = rank_of("a.json", names);
    assert_eq!([&rank["own_us"], &rank["communication_us"]], [17_000.0, 1.0]);
}

#[test]
fn a_word_that_holds_rank_does_not_hide_the_number() {
    assert_eq!(rank_of("reranker-TP-3.trace.json", ["gemm".to_owned()])["rank"], 3);
}

#[test]
fn an_error_cannot_steer_the_terminal() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"traceEvents": [{"ph": "X", "ts": "\u{9b}2J"}]}).to_string()).unwrap();
    let error = Analysis::new().add_file(&file).unwrap_err().to_string();
    assert!(error.contains("is not a time") && !error.contains(char::is_control), "{error:?}");
}
