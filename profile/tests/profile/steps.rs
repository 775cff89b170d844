//! Steps from vLLM's and SGLang's annotations.

use moeity::profile::Analysis;
use serde_json::{Value, json};

use crate::engine::*;
use crate::files::report_of;
use crate::planted::Cluster;

const PREFILL: &str = "step[EXTEND bs=2 toks=64]";
const DECODE: &str = "step[DECODE bs=2]";

/// Steps that begin 100 ms apart from `first` on, each with its experts' time.
fn rank(first: usize, steps: &[(&str, f64)]) -> Events {
    let mut events = Events::default();
    for (at, &(annotation, us)) in (first..).zip(steps) {
        events.step(annotation, at as f64 * 1e5, &[("attention", 100.0), ("fused_moe_kernel", us)]);
    }
    events
}

fn findings(report: &Value) -> Value {
    let all = report["findings"].as_array().unwrap().iter();
    all.map(|it| json!([it["rank"], it["phase"], it["excess_us"]])).collect()
}

#[test]
fn a_kernel_is_of_the_step_that_launched_it() {
    for [prefill, decode, idle] in [
        [PREFILL, DECODE, "step[IDLE bs=0]"],
        ["step[MIXED bs=2]", "step[VERIFY bs=2 g_sk=30]", "step[DRAFT bs=2]"],
        [
            "execute_context_1(888)_generation_3(3)",
            "execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk5sqsq32sqsk5)",
            "execute_context_0(0)_generation_0(0)",
        ],
    ] {
        let mut events = rank(0, &[(prefill, 900.0), (decode, 10.0), (decode, 30.0), (idle, 1.0)]);
        events.host("user_annotation", "ProfilerStep#1", [0.0, 1e6]);
        events.step(decode, 9e5, &[]);
        events.kernel("sampler", 50.0, [2000.0, 7.0]);
        let report = events.report();
        let phases = report["breakdown"]["phases"].as_array().unwrap().iter();
        assert_eq!(
            Vec::from_iter(phases.map(|it| format!(
                "{} {}: {}",
                it["steps"],
                it["phase"],
                parts(it)
            ))),
            ["1 \"prefill\": experts 900, rest 100", "2 \"decode\": experts 20, rest 100"]
        );
        assert_eq!([&report["steps"], &report["breakdown"]["total_us"]], [4.0, 1348.0]);
    }
}

#[test]
fn without_launches_the_devices_annotations_give_the_steps() {
    let mut events = rank(0, &[(DECODE, 50.0)]);
    events.0.retain(|event| event["cat"] != "cuda_runtime");
    for stream in [7, 8] {
        events.host("gpu_user_annotation", DECODE, [20.0, 150.0])["tid"] = json!(stream);
    }
    let phase = &events.report()["breakdown"]["phases"][0];
    assert_eq!((&phase["steps"], &*parts(phase)), (&json!(1), "experts 50, rest 100"));
}

#[test]
fn a_rank_is_judged_step_by_step_with_prefill_and_decode_apart() {
    let usual = [[(PREFILL, 9000.0); 3], [(DECODE, 200.0); 3], [(DECODE, 200.0); 3]].concat();
    let (mut paused, mut slow_in_decode) = (usual.clone(), usual.clone());
    paused[4].1 = 50_000.0;
    slow_in_decode[3..].fill((DECODE, 400.0));
    // By their totals, rank 1 would be late and rank 2 would not.
    let report = report_of_ranks(&[&usual, &paused, &slow_in_decode].map(|it| rank(0, it)));
    assert_eq!(findings(&report), json!([[2, "decode", 200.0]]));
    assert!(report["findings"][0]["message"].as_str().unwrap().contains("a decode step"));
}

#[test]
fn captures_that_began_apart_are_paired_by_the_clock() {
    let shrinking = Vec::from_iter((0..7).map(|step| (DECODE, 6400.0 / f64::from(1 << step))));
    let slower = Vec::from_iter(shrinking.iter().map(|&(name, us)| (name, 1.5 * us)));
    assert_eq!(
        findings(&report_of_ranks(&[rank(0, &shrinking), rank(2, &shrinking[2..])])),
        json!([])
    );
    let report = report_of_ranks(&[rank(0, &shrinking), rank(2, &slower[2..])]);
    assert_eq!(findings(&report), json!([[1, "decode", 200.0]]));
}

#[test]
fn a_ranks_files_of_each_stage_are_one_rank_and_their_merge_adds_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let files = [(1, DECODE, "a-TP-0-DECODE"), (0, PREFILL, "a-TP-0-EXTEND")]
        .map(|(first, step, name)| rank(first, &[(step, 50.0)]).save(&directory, name, 0));
    let mut merged = rank(0, &[(PREFILL, 50.0), (DECODE, 50.0)]);
    merged.0.iter_mut().for_each(|it| it["pid"] = json!(format!("[TP00] {}", it["pid"])));
    let (merged, [decode, prefill]) = (&merged.save(&directory, "merged", 0), files.each_ref());
    for paths in [&[decode, prefill][..], &[merged, decode, prefill], &[prefill, merged, decode]] {
        let text = report_of(paths).to_string();
        assert!(text.starts_with("1 rank, 2 steps (1 prefill, 1 decode)\n"), "{text}");
    }
}

#[test]
fn a_rank_that_is_hot_in_one_layer_costs_that_layers_extra_rows() {
    let directory = tempfile::tempdir().unwrap();
    let mut analysis = Analysis::new();
    let files = save_ranks(&directory, &[0, 1].map(|_| rank(0, &[(DECODE, 1000.0); 3])));
    files.iter().for_each(|file| analysis.add_file(file).unwrap());
    // Each rank is the busiest in one layer, so their totals are equal.
    let mut recording = Cluster::balanced(2, 2).recording();
    recording.totals.by_rank = vec![3000, 1000, 1000, 3000];
    analysis.add_recording(&recording).unwrap();
    assert_eq!(findings(&json!(analysis.report())), json!([[0, null, 250.0], [1, null, 250.0]]));
}
