//! Time by part of the MoE layer, the rules that divide it, and files that repeat each other.

use std::fs;

use moeity::profile::Analysis;
use serde_json::{Value, json};

use crate::HOSTILE;
use crate::engine::*;
use crate::files::report_of;
use crate::planted::Cluster;

fn alone(name: &str, us: f64) -> Events {
    let mut events = Events::default();
    events.kernel(name, 0.0, [1.0, us]);
    events
}

#[test]
fn each_librarys_kernels_have_their_part() {
    for (part, name) in include_str!("kernels.txt").lines().map(|it| it.split_once(' ').unwrap()) {
        let breakdown = &alone(name, 5.0).report()["breakdown"];
        assert_eq!(parts(breakdown), format!("{part} 5"), "{name}");
        assert_eq!(breakdown["unplaced_us"], 0.0, "{name}");
    }
}

#[test]
fn every_kernel_of_the_catalog_has_a_rule() {
    let catalog = include_str!("../../../kernels/src/catalog/families.rs");
    let names = catalog.lines().filter_map(|it| it.trim().strip_prefix('"')?.split_once("\" = "));
    let mut events = Events::default();
    names.for_each(|(name, _)| _ = events.kernel(&format!("moeity_{name}"), 0.0, [0.0, 1.0]));
    let breakdown = &events.report()["breakdown"];
    assert!(breakdown["total_us"].as_f64() > Some(20.0) && breakdown["unplaced"] == json!([]));
}

#[test]
fn the_operator_around_a_launch_places_a_kernel_once_in_any_order_of_events() {
    let mut events = Events::default();
    events.host("cpu_op", "vllm::moe_forward", [0.0, 50.0]);
    events.host("cpu_op", "vllm::inplace_fused_experts", [10.0, 10.0]);
    events.host("cpu_op", "vllm::inplace_fused_experts", [12.0, 2.0]);
    events.host("cpu_op", "vllm::inplace_fused_experts", [60.0, 10.0])["tid"] = json!(10);
    events.host("gpu_user_annotation", "fused_moe", [100.0, 900.0]);
    for (launch, us) in [(5.0, 1.0), (13.0, 2.0), (15.0, 4.0), (25.0, 8.0), (65.0, 16.0)] {
        events.kernel("scaled_fp8_quant", launch, [100.0 + launch, us]);
    }
    events.kernel("ncclDevKernel_SendRecv", 80.0, [200.0, 32.0])["args"]["Collective name"] =
        json!("all_to_allv");
    events.kernel("unheard_of", 81.0, [300.0, 64.0])["args"]["Collective name"] =
        json!("broadcast");
    for _ in 0..2 {
        let breakdown = &events.report()["breakdown"];
        assert_eq!(parts(breakdown), "sort 9, all_to_all 32, experts 6, collectives 64, rest 16");
        assert_eq!([&breakdown["total_us"], &breakdown["unplaced"][0]["us"]], [127.0, 16.0]);
        events.0.reverse();
    }
}

#[test]
fn all_to_all_is_hidden_only_while_something_computes() {
    let mut events = Events::default();
    events.host("user_annotation", "step[DECODE bs=1]", [0.0, 10.0]);
    for (name, time) in [
        ("deep_ep::dispatch", [100.0, 100.0]),
        ("deep_ep::combine", [150.0, 150.0]),
        ("attention", [90.0, 30.0]),
        ("fused_moe_kernel", [110.0, 20.0]),
        ("nccl", [130.0, 100.0]),
        ("attention", [295.0, 50.0]),
    ] {
        events.kernel(name, 1.0, time);
    }
    events.kernel("Memcpy DtoD", 1.0, [240.0, 20.0])["cat"] = json!("gpu_memcpy");
    events.kernel("deep_ep::dispatch", 20.0, [400.0, 7.0]);
    let breakdown = &events.report()["breakdown"];
    assert_eq!(breakdown["all_to_all"], json!({"hidden_us": 35.0, "exposed_us": 172.0}));
    assert_eq!(
        breakdown["phases"][0]["all_to_all"],
        json!({"hidden_us": 35.0, "exposed_us": 165.0})
    );
}

#[test]
fn our_own_spans_are_divided_too() {
    let report = json!(Cluster::balanced(2, 2).analysis().report());
    let (breakdown, number) = (&report["breakdown"], |it: &Value| it.as_f64().unwrap());
    let of_ranks = |key| (0..2).map(|it| number(&report["ranks"][it][key])).sum::<f64>();
    let of_part = |at: usize| number(&breakdown["parts"][at]["us"]) / number(&report["steps"]);
    assert!(of_part(0) > 0.0 && breakdown["all_to_all"].is_null(), "{breakdown}");
    assert!((of_part(2) - of_ranks("communication_us")).abs() < 1e-6);
    assert!((of_part(3) - of_ranks("experts_us")).abs() < 1e-6);
}

#[test]
fn a_users_rules_come_first_and_bad_ones_name_their_line() {
    let (directory, mut events) = (tempfile::tempdir().unwrap(), alone("my_fast_gemm", 1.0));
    events.host("user_annotation", "Shared MLP", [5.0, 5.0]);
    events.kernel("fused_moe_kernel", 6.0, [10.0, 2.0]);
    events.kernel("fused_moe_kernel", 11.0, [20.0, 4.0]);
    let (rules, mut analysis) = (directory.path().join("rules"), Analysis::new());
    let text = "\u{feff}# mine\r\nrouter My*Gemm # the gate\r\n\r\nrest\t* inside shared*mlp\r\n";
    fs::write(&rules, text).unwrap();
    analysis.add_rules(&rules).unwrap();
    analysis.add_file(events.save(&directory, "trace", 0)).unwrap();
    assert_eq!(parts(&json!(analysis.report())["breakdown"]), "router 1, experts 4, rest 2");

    for (text, cause) in [
        ("\ngemms a".to_owned(), "line 2 the part `gemms`"),
        ("rest".to_owned(), "line 1 a rule that is not"),
        ("rest a inside".to_owned(), "line 1 a rule that is not"),
        ("rest _".to_owned(), "line 1 a rule that is not"),
        ("rest a inside b\n".repeat(64), "more than 64 rules with `inside`"),
        ("rest a\n".repeat(10_000), "over 64 KiB"),
    ] {
        fs::write(&rules, text).unwrap();
        let error = Analysis::new().add_rules(&rules).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_breakdown_comes_first_and_an_unplaced_name_stays_text() {
    let directory = tempfile::tempdir().unwrap();
    let mut report = report_of(&[alone(HOSTILE, 1.0).save(&directory, "trace", 0)]);
    report.set_baseline(report.clone());
    let (text, html) = (report.to_string(), report.html());
    assert!(text.starts_with("1 rank\n\npart ") && !text.contains('\x1b'), "{text}");
    assert!(html.contains("<main>\n<section class=\"\">\n<h3>Where the time goes"));
    assert!(!html.contains("<script") && html.contains("no rule placed"));
    assert!(serde_json::to_string(&report).unwrap().starts_with("{\"breakdown\":"));
    assert_eq!(json!(report)["breakdown"]["unplaced"][0]["name"], HOSTILE);
}

#[test]
fn sglangs_merged_trace_counts_once_beside_the_ranks_and_alone() {
    let (directory, mut merged) = (tempfile::tempdir().unwrap(), Events::default());
    let mut files = Vec::new();
    for rank in 0..2 {
        let mut events = alone("attention", 1000.0);
        files.push(events.save(&directory, &format!("run-TP-{rank}.trace.json"), rank));
        for event in &mut events.0 {
            event["pid"] = json!(format!("[TP0{rank}] {}", event["pid"]));
            event["ts"] = json!(1000 * rank);
        }
        merged.0.append(&mut events.0);
    }
    let merged = merged.save(&directory, "merged-run.trace.json", 0);
    let [first, second] = [&files[0], &files[1]];
    for paths in [&[&merged][..], &[&merged, first, second], &[second, first, first, &merged]] {
        let report = json!(report_of(paths));
        assert_eq!(own_times(&report), [(0, 1000.0), (1, 1000.0)]);
        assert_eq!(report["findings"], json!([]));
    }
}

#[test]
fn replicas_that_share_rank_numbers_stay_apart() {
    for name in ["run-TP-{tp}-DP-{dp}.trace.json", "dp{dp}_pp0_tp{tp}_rank{tp}.1.pt.trace.json"] {
        let directory = tempfile::tempdir().unwrap();
        let files = [(0, 0, 1e3), (0, 1, 1e3), (1, 0, 1e3), (1, 1, 3e3)].map(|(tp, dp, us)| {
            let name = name.replace("{tp}", &tp.to_string()).replace("{dp}", &dp.to_string());
            alone("attention", us).save(&directory, &name, tp)
        });
        assert_eq!(own_times(&json!(report_of(&files))), [(0, 1e3), (1, 1e3), (2, 1e3), (3, 3e3)]);
    }
}

#[test]
fn waiting_in_deepseeks_all_to_all_is_not_work() {
    let ranks = [3000.0, 1000.0].map(|us| {
        let mut events = alone("attention", us);
        events.kernel("void dpsk::ep::internode::combine<false, 8>(int4*)", 0.0, [us, 3100.0 - us]);
        events
    });
    let finding = &report_of_ranks(&ranks)["findings"][0];
    assert_eq!((&finding["rank"], &finding["excess_us"]), (&json!(0), &json!(2000.0)));
}
