//! Files that earlier releases wrote. The recording's sample is read by `load` and by moeity-formats.

use std::time::Duration;

use moeity::DType;
use moeity::profile::{Activity, TraceFile};
use moeity_formats::{ModelConfig, read_placement};
use serde_json::json;

use crate::support::{Sandbox, data};

#[test]
fn traces_of_version_1_are_read() {
    for name in ["v1/trace.json", "v1/trace.rpd"] {
        let report =
            Sandbox::new().moeity("report --json").flag("--", data(name)).succeeds().json();
        let longest = &report["operations"][0];
        assert_eq!(report["slowest_rank"], 1, "{name}");
        assert_eq!([&longest["name"], &longest["calls"]], [&json!("moe_combine"), &json!(2)]);
        assert!((longest["total_us"].as_f64().unwrap() - 406.601).abs() < 1e-6, "{name}");
    }
    let traces = TraceFile::read(data("v1/trace.json")).unwrap();
    let experts = &traces[1].steps[0].spans[3];
    assert_eq!((&*experts.tag, experts.activity), ("moe_experts", Activity::Experts));
    assert_eq!((experts.rows, experts.shape), (Some(34), Some((DType::BF16, 34, 64))));
    assert_eq!(experts.time.start, 1_798_211_291_662_300_786);
    assert_eq!(experts.duration(), Duration::from_nanos(150_642));
}

#[test]
fn exported_load_and_placements_of_version_1_are_read() {
    let load = Sandbox::new().moeity("load --json").flag("--", data("v1/load.json")).succeeds();
    assert_eq!(load.json()["logical_count"], json!([[0, 0, 0, 0], [9, 1, 4, 2], [3, 3, 8, 2]]));
    let config = ModelConfig::read(data("load/config.json")).unwrap();
    for name in ["v1/sglang.json", "v1/ascend.json", "v1/trtllm.yaml"] {
        let placement = read_placement(data(name), 2, Some(&config)).unwrap();
        let expected = [[0, 1, 2, 3, 0, 1], [0, 3, 2, 2, 0, 1], [3, 1, 2, 3, 0, 2]];
        assert_eq!(Vec::from_iter(placement.rows()), expected, "{name}");
    }
}
