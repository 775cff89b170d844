//! rocprofv3's three formats, RPD's markers, and gzip around them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use moeity::profile::Analysis;
use rusqlite::Connection;
use serde_json::json;

use crate::engine::{own_times, parts};
use crate::files::report_of;

const HEADER: &str = r#""Kind","Agent_Id","Kernel_Name","Start_Timestamp","End_Timestamp""#;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn gzipped(file: &Path) -> PathBuf {
    let copy = file.with_added_extension("gz");
    fs::write(&copy, gzip(&fs::read(file).unwrap())).unwrap();
    copy
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Analysis::new().add_file(&file).unwrap_err().to_string()
}

#[test]
fn rocprofv3s_formats_agree_and_count_once_together() {
    let directory = tempfile::tempdir().unwrap();
    let files = ["a.json", "a.csv", "a.db"].map(|name| directory.path().join(name));
    let dispatch = |agent: u32, kernel: u32, end: f64| {
        let info = json!({"agent_id": {"handle": agent}, "kernel_id": kernel});
        json!({"start_timestamp": 1000, "end_timestamp": end, "dispatch_info": info})
    };
    let process = json!({
        "agents": [{"id": {"handle": 70}, "node_id": 3}, {"id": {"handle": 71}, "node_id": 2}],
        "buffer_records": {"kernel_dispatch":
            [dispatch(70, 1, 9000.0), dispatch(71, 1, 3000.0), dispatch(71, 2, 2000.0)]},
        "kernel_symbols": [
            {"kernel_id": 1, "kernel_name": "_Z.kd", "formatted_kernel_name": "fmoe(int, int)"},
            {"kernel_id": 2, "kernel_name": "ncclDevKernel"},
        ],
    });
    fs::write(&files[0], json!({"rocprofiler-sdk-tool": [process]}).to_string()).unwrap();
    let rows = "K,\"Agent 3\",\"fmoe(int, int)\",1000,9000.0\r\nK,2,\"fmoe(int, int)\",1000,3000\r\n\
                K,2,ncclDevKernel,1000,2000\r\n,,,,\r\n  \r\n";
    fs::write(&files[1], format!("\u{feff}{HEADER}\r\n{rows}")).unwrap();
    let script = "
        CREATE TABLE rocpd_info_kernel_symbol_0a (id INTEGER PRIMARY KEY, display_name);
        CREATE TABLE rocpd_kernel_dispatch_0a (agent_id, kernel_id, start, end);
        CREATE VIEW rocpd_kernel_dispatch AS SELECT * FROM rocpd_kernel_dispatch_0a;
        INSERT INTO rocpd_info_kernel_symbol_0a VALUES (1, 'fmoe(int, int)'), (2, 'ncclDevKernel');
        INSERT INTO rocpd_kernel_dispatch_0a VALUES (3, 1, 1000, 9000), (2, 1, 1000, 3000), (2, 2, 1000, 2000);";
    Connection::open(&files[2]).unwrap().execute_batch(script).unwrap();

    let all = [files.clone(), files.each_ref().map(|file| gzipped(file))].concat();
    for paths in all.chunks(1).chain([&all[..]]) {
        let report = json!(report_of(paths));
        assert_eq!(parts(&report["breakdown"]), "experts 10, collectives 1", "{paths:?}");
        assert_eq!(own_times(&report), [(0, 2.0), (1, 8.0)], "{paths:?}");
    }
    let later = "ALTER TABLE rocpd_kernel_dispatch_0a RENAME start TO start_id";
    Connection::open(&files[2]).unwrap().execute_batch(later).unwrap();
    assert!(refusal(fs::read(&files[2]).unwrap()).contains("rocpd convert"));
}

#[test]
fn rpds_markers_give_steps_and_operators_in_both_schemas() {
    for labels in ["rocpd_string", "rocpd_ustring"] {
        let directory = tempfile::tempdir().unwrap();
        let script = format!(
            "CREATE TABLE rocpd_string (id INTEGER PRIMARY KEY, string);
            CREATE TABLE IF NOT EXISTS {labels} (id INTEGER PRIMARY KEY, string);
            CREATE TABLE rocpd_op (id INTEGER PRIMARY KEY, gpuId, start, end, description_id, opType_id);
            CREATE TABLE rocpd_api (id INTEGER PRIMARY KEY, pid, tid, start, end, apiName_id, args_id);
            CREATE TABLE rocpd_api_ops (api_id, op_id);
            INSERT INTO rocpd_string VALUES (1, 'UserMarker'), (2, 'hipLaunchKernel'), (3, 'Cijk');
            INSERT INTO {labels} VALUES (4, 'step[DECODE bs=1]'), (5, 'fused_experts');
            INSERT INTO rocpd_api VALUES (1, 8, 8, 0, 900, 1, 4), (2, 8, 8, 100, 200, 1, 5),
                (3, 8, 8, 150, 160, 2, 0), (4, 8, 8, 300, 310, 2, 0);
            INSERT INTO rocpd_op VALUES (1, 0, 5000, 8000, 3, 3), (2, 0, 8000, 9000, 3, 3);
            INSERT INTO rocpd_api_ops VALUES (3, 1), (3, 1), (4, 2);"
        );
        let file = directory.path().join("a.rpd");
        Connection::open(&file).unwrap().execute_batch(&script).unwrap();
        let report = json!(report_of(&[gzipped(&file)]));
        assert_eq!(parts(&report["breakdown"]["phases"][0]), "experts 3, rest 1");
        let packed = fs::read(gzipped(&file)).unwrap();
        assert!(refusal(&packed[..packed.len() - 9]).contains("is truncated"));
    }
}

#[test]
fn a_table_that_cannot_be_trusted_is_refused() {
    let unnamed = json!({"rocprofiler-sdk-tool": [{"buffer_records": {"kernel_dispatch": [
        {"start_timestamp": 0, "end_timestamp": 1,
         "dispatch_info": {"agent_id": {"handle": 1}, "kernel_id": 5}}]}}]});
    for (content, cause) in [
        (format!("{HEADER}\nK,2,a,1.61E+15,1.61E+15"), "`1.61E+15` is not a number"),
        (format!("{HEADER}\nK,2,a,1,2\nK,2,a"), "line 3 has 3 fields, not 5"),
        (format!("{HEADER}\n"), "has no kernel"),
        (HEADER.replace("Kind", "Counter_Name"), "lacks the column `Kind`"),
        (unnamed.to_string(), "kernel 5 has no symbol"),
    ] {
        let error = refusal(&content);
        assert!(error.contains(cause), "{content}: {error}");
    }
}

#[test]
fn a_gzip_bomb_is_refused() {
    let filler = gzip(&[b' '; 1 << 20]).repeat(10_000);
    for start in ["{\"traceEvents\": [", "SQLite format 3\0"] {
        let error = refusal([gzip(start.as_bytes()), filler.clone()].concat());
        assert!(error.contains("over 200 times its size"), "{error}");
    }
}
