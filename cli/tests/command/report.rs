//! `moeity run --trace`, and `moeity report`.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn events(sandbox: &Sandbox, file: &str, category: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&fs::read(sandbox.path(file)).unwrap()).unwrap();
    let all = trace["traceEvents"].as_array().unwrap().iter();
    all.filter(|event| event["cat"] == category).cloned().collect()
}

fn names(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["name"].as_str().unwrap()).collect()
}

/// Layer 1 of a small model with a shared expert.
fn run(sandbox: &Sandbox, words: &str) -> Call {
    let (model, input) =
        (data("checkpoints/qwen2_moe"), data("checkpoints/qwen2_moe/case.safetensors"));
    sandbox.moeity("run --layer 1").flag("--model", model).flag("--input", input).words(words)
}

#[test]
fn a_traced_run_is_enough_for_the_whole_report() {
    let flags = BACKENDS.map(|backend| format!("--backend {backend}"));
    for flags in flags.iter().map(String::as_str).chain(["--backend cpu --transport processes"]) {
        let sandbox = Sandbox::new();
        let plain = run(&sandbox, flags).words("--ranks 3 --output out/result").succeeds();
        let traced = run(&sandbox, flags)
            .words("--ranks 3 --steps 2 --trace a/b --output out/result --json")
            .succeeds();
        assert_eq!(traced.bytes, plain.bytes, "{flags}");
        assert_eq!(traced.json()["stages"].as_array().unwrap().len(), 6);

        for rank in 0..3 {
            let file = format!("a/b/rank{rank}_trace.json");
            let stages = ["gate", "route", "dispatch", "shared", "dispatch", "experts", "combine"];
            let (kernels, steps) =
                (events(&sandbox, &file, "kernel"), events(&sandbox, &file, "user_annotation"));
            assert_eq!(
                names(&kernels),
                stages.repeat(2).iter().map(|it| format!("moe_{it}")).collect::<Vec<_>>()
            );
            assert_eq!(names(&steps), ["ProfilerStep#0", "ProfilerStep#1"]);
            assert_eq!(events(&sandbox, &file, "ac2g").len(), 2 * kernels.len());
            let rows = &events(&sandbox, &file, "cpu_op")[5]["args"]["Input Dims"][0][0];
            assert_eq!(*rows, traced.json()["ranks"][rank]["rows"], "{flags}");
        }
        let report = sandbox.moeity("report a/b --output out/result --json").succeeds();
        let (json, page) = (report.json(), String::from_utf8(report.bytes).unwrap());
        assert!(
            json["slowest_rank"].as_u64().unwrap() < 3 && json["roofline"][0]["layer"] == 1,
            "{json}"
        );
        assert!(page.matches("<svg").count() == 4 && !page.contains("This needs"), "{flags}");
        assert_eq!(page.contains("say nothing about a GPU"), flags.contains("sim"));
    }
}

#[test]
fn the_experts_that_all_tokens_choose_are_named() {
    let sandbox = Sandbox::new();
    let case = read(data("checkpoints/mixtral/case.safetensors"));
    let (hidden, chosen) = (&case["hidden"], &routes(&case)[0]);
    let same = hidden.slice_rows(0..1).bytes().repeat(200);
    let same = moeity_formats::Tensor::from_bytes(same, hidden.dtype(), &[200, hidden.cols()]);
    write(sandbox.path("input"), &with(&case, "hidden", same));
    let words = "run --backend cpu --layer 1 --input input --ranks 4 --trace t";
    sandbox.moeity(words).flag("--model", data("checkpoints/mixtral")).succeeds();

    for source in ["t", "t/load.safetensors"] {
        let report = sandbox.moeity("report --json").words(source).succeeds().json();
        let [finding] = &report["findings"].as_array().unwrap()[..] else { panic!("{report}") };
        let expert = finding["experts"][0]["expert"].as_i64().unwrap();
        assert!(finding["cause"] == "hot_experts" && chosen.contains_key(&expert), "{report}");
        assert_eq!(finding["rank"], expert / 2);
        assert_eq!(report["savings"][0]["saved_us"].is_null(), source != "t");
    }
}

#[test]
fn merged_files_have_every_rank_and_state_their_error() {
    let sandbox = Sandbox::new();
    run(&sandbox, "--backend cpu --ranks 2 --steps 3 --trace t --gzip --nccl-names").succeeds();
    assert!(sandbox.path("t/rank1_trace.json.gz").is_file());
    let apart = sandbox.moeity("report t --json --merge t/all.rpd").succeeds().json();
    let merged = sandbox.moeity("report t --merge all.json --nccl-names").succeeds();
    assert!(merged.stdout.contains("every clock is within"), "{}", merged.stdout);
    let kernels = events(&sandbox, "all.json", "kernel");
    assert_eq!(names(&kernels).iter().filter(|&&name| name == "ncclKernel_moe_combine").count(), 6);
    for file in ["all.json", "t/all.rpd"] {
        let together = sandbox.moeity("report --json").words(file).succeeds().json();
        let experts = |report: &Value, rank: usize| {
            report["ranks"][rank]["experts_us"].as_f64().unwrap()
                * report["steps"].as_f64().unwrap_or(1.0)
        };
        assert!((0..2).all(|rank| (experts(&together, rank) - experts(&apart, rank)).abs() < 0.01));
    }
}

#[test]
fn the_environment_turns_the_profiler_on() {
    let sandbox = Sandbox::new();
    let profiled = |window: &str| {
        run(&sandbox, "--backend cpu --ranks 2 --steps 5").env("MOEITY_PROFILE", window)
    };
    let lines = profiled("1").succeeds().stderr;
    assert_eq!(
        lines.matches("Profile execute duration [Step]: [moe_gate]:").count(),
        10,
        "{lines}"
    );
    assert_eq!(profiled("first=2,steps=2,ranks=1,dir=t").succeeds().stderr, "");
    assert_eq!(
        names(&events(&sandbox, "t/rank1_trace.json", "user_annotation")),
        ["ProfilerStep#2", "ProfilerStep#3"]
    );
    assert!(sandbox.moeity("report t").succeeds().stdout.contains("Only 1 of 2 ranks"));
    assert_eq!(profiled("0").succeeds().stderr, "");
    profiled("frist=2").fails(2, &["MOEITY_PROFILE", "frist=2"]);
}

#[test]
fn a_window_that_takes_no_step_says_what_it_waited_for() {
    let sandbox = Sandbox::new();
    for (window, awaited) in [
        ("first=5,dir=t", "step from number 5 on"),
        ("phase=decode", "decode step from number 0 on"),
    ] {
        let engine = run(&sandbox, "--backend cpu --ranks 2 --steps 5");
        let told = engine.env("MOEITY_PROFILE", window).succeeds().stderr;
        for rank in 0..2 {
            let line = format!("rank {rank} profiled nothing: it ran no {awaited}");
            assert!(told.contains(&line), "{window}: {told}");
        }
    }
}

#[test]
fn other_engines_files_are_read() {
    let sandbox = Sandbox::new();
    let top =
        sandbox.moeity("report").flag("--", data("traces/pytorch_cpu.json.gz")).succeeds().stdout;
    assert!(top.contains("aten::addmm"), "{top}");
    let load = json!({"logical_count": [[0, 0, 0, 0], [100.0, 100, 900, 100]]});
    fs::write(sandbox.path("load.json"), load.to_string()).unwrap();
    let report = sandbox.moeity("report load.json --ranks 2 --json").succeeds().json();
    assert_eq!(
        (&report["slowest_rank"], &report["findings"][0]["rank"]),
        (&json!(null), &json!(1))
    );
    assert_eq!(report["findings"][0]["experts"], json!([{"layer": 1, "expert": 2, "load": 3.0}]));
    assert!(sandbox.moeity("report load.json").succeeds().stdout.contains("2 of layer 1"));
}

/// Each rank's rows over the mean.
fn loads(sandbox: &Sandbox, words: &str) -> Vec<f64> {
    let report = sandbox.moeity("report --ranks 2 --json").words(words).succeeds().json();
    let load = |rank: &Value| (rank["load"].as_f64().unwrap() * 100.0).round() / 100.0;
    report["ranks"].as_array().unwrap().iter().map(load).collect()
}

#[test]
fn load_that_is_not_in_whole_counts_keeps_its_ratios() {
    let sandbox = Sandbox::new();
    for scale in [1.0, 1e-3, 1e-300, 1e30] {
        let load = json!({"logical_count": [([0.4, 0.4, 0.6, 1.4].map(|it| it * scale))]});
        sandbox.put("load.json", load.to_string());
        assert_eq!(loads(&sandbox, "load.json"), [0.57, 1.43], "{scale}");
    }
}

#[test]
fn load_counts_once() {
    let sandbox = Sandbox::new();
    sandbox.put("other.json", r#"{"logical_count": [[0, 0, 0, 0], [32, 0, 0, 0], [0, 0, 0, 0]]}"#);
    for name in ["meta_info.json", "rank0.safetensors", "rank1.safetensors"] {
        sandbox.put(&format!("d/{name}"), fs::read(data("load/trtllm").join(name)).unwrap());
    }
    sandbox.moeity("load d --output d/sum.json").succeeds();
    fs::hard_link(sandbox.path("other.json"), sandbox.path("hard")).unwrap();
    // The statistics have 16 rows for each rank.
    for words in ["d", "d/meta_info.json d/rank0.safetensors d/rank1.safetensors", "d hard"] {
        assert_eq!(loads(&sandbox, &format!("other.json {words}")), [1.5, 0.5], "{words}");
    }
}

#[test]
fn bad_input_is_refused_and_nothing_is_written() {
    let sandbox = Sandbox::new();
    run(&sandbox, "--backend cpu --ranks 2 --trace t").succeeds();
    let whole = fs::read(sandbox.path("t/rank0_trace.json")).unwrap();
    fs::write(sandbox.path("cut.json"), &whole[..whole.len() / 2]).unwrap();
    fs::write(sandbox.path("copy.json"), whole).unwrap();
    fs::write(sandbox.path("t/config.json"), "{}").unwrap();
    fs::copy(data("traces/pytorch_cpu.json.gz"), sandbox.path("torch.gz")).unwrap();
    for (words, cause) in [
        ("absent", "absent cannot be read"),
        ("cut.json", "cut.json is truncated"),
        ("t/config.json", "is not a trace"),
        ("out", "out has no trace"),
        ("t copy.json", "as an earlier trace has"),
        ("t --ranks 2", "only for another engine's load"),
        ("t --peak-gbps 0", "positive"),
        ("t --merge absent/all.json", "directory does not exist"),
        ("copy.json --merge copy.json", "both read and written"),
        ("torch.gz --merge out/all.json", "not written by moeity"),
        ("t/load.safetensors --merge out/all.json", "needs a trace"),
    ] {
        sandbox.moeity("report --output out/result").words(words).fails(2, &[cause]);
    }
    assert!(
        sandbox.moeity("report t t/rank0_trace.json").succeeds().stderr.contains("config.json")
    );
    run(&sandbox, "--trace cut.json/t").fails(2, &["cut.json is not a directory"]);
    run(&sandbox, "--backend cpu --ranks 2 --capacity 1 --max-rounds 1 --trace out/t")
        .fails(1, &["rounds"]);
}
