//! Blocks that are quantised or not SiLU, in each precision.

use std::fs;
use std::path::PathBuf;

use moeity_formats::Tensor;
use serde_json::{Value, json};

use crate::run::worst_error;
use crate::support::*;

/// Each case, and whether int8 applies to it.
const CASES: [(&str, bool); 12] = [
    ("fp8_block", false),
    ("fp8_channel", false),
    ("gguf_mixed", true),
    ("gguf_q4_k_m", true),
    ("gpt_oss", false),
    ("int4", true),
    ("llama4", false),
    ("mxfp4_gpt_oss", true),
    ("nemotron_h", false),
    ("nvfp4_ct", true),
    ("nvfp4_modelopt", true),
    ("qwen3_next", false),
];

fn model(case: &str) -> PathBuf {
    let directory = data(&format!("experts/{case}"));
    if case.starts_with("gguf") { directory.join("model.gguf") } else { directory }
}

/// Puts the case's input, as f32, in `in`. Returns what is expected.
fn prepare(sandbox: &Sandbox, case: &str) -> Tensors {
    let expected = read(data(&format!("experts/{case}/case.safetensors")));
    let hidden = Tensor::new(expected["hidden"].floats().unwrap(), expected["hidden"].shape());
    write(sandbox.path("in"), &with(&expected, "hidden", hidden));
    expected
}

fn run(sandbox: &Sandbox, case: &str, flags: &str) -> Success {
    let call = sandbox.moeity("run --layer 1 --input in --output out/result --json");
    call.flag("--model", model(case)).words(flags).succeeds()
}

fn every_case_matches_transformers(backend: &str) {
    let sandbox = Sandbox::new();
    for (case, takes_int8) in CASES {
        let (expected, mut coarser_than) = (prepare(&sandbox, case), 0.0);
        let precisions = [("f32", 1e-4), ("bf16", 1e-2), ("int8", 3e-2)];
        for (precision, tolerance) in precisions.into_iter().take(2 + usize::from(takes_int8)) {
            let flags = format!("--backend {backend} --precision {precision}");
            let [one, three] =
                [1, 3].map(|ranks| run(&sandbox, case, &format!("{flags} --ranks {ranks}")));
            let (name, error) = (format!("{case} {flags}"), worst_error(&one.tensors(), &expected));
            println!("{name}: {error:.1e}");
            assert_same_routes(&one.tensors(), &expected, 1e-4, &name);
            // A precision that was ignored would be no worse than the one before it.
            assert!(coarser_than < error && error < tolerance, "{name}: {error}");
            assert!(one.bytes == three.bytes, "{name} depends on the ranks");
            assert_eq!(one.stderr, "", "{name}");
            coarser_than = error;
        }
    }
}

#[test]
fn every_case_matches_transformers_on_the_reference() {
    every_case_matches_transformers("reference");
}

#[test]
fn every_case_matches_transformers_on_the_cpu() {
    every_case_matches_transformers("cpu");
}

/// Runs each case in bf16 on one rank and on three, and returns each run.
fn every_case_on_matrix_cores(backend: &str) -> Vec<Success> {
    let (sandbox, mut runs) = (Sandbox::new(), Vec::new());
    for (case, _) in CASES {
        let (expected, name) = (prepare(&sandbox, case), format!("{case} on {backend}"));
        let flags = |ranks| format!("--backend {backend} --precision bf16 --ranks {ranks}");
        let [one, three] = [1, 3].map(|ranks| run(&sandbox, case, &flags(ranks)));
        let error = worst_error(&one.tensors(), &expected);
        println!("{name}: {error:.1e}");
        assert_same_routes(&one.tensors(), &expected, 1e-4, &name);
        assert!(1e-4 < error && error < 1e-2, "{name}: {error}");
        assert!(one.bytes == three.bytes, "{name} depends on the ranks");
        runs.extend([one, three]);
    }
    runs
}

#[test]
fn every_case_matches_transformers_on_simulated_matrix_cores() {
    for run in ["sim32", "sim64"].into_iter().flat_map(every_case_on_matrix_cores) {
        assert_eq!(run.stderr, "");
    }
}

#[test]
#[ignore = "needs the double and NVRTC that .ci/steps/ptx puts in place"]
fn every_case_as_ptx_matches_transformers_and_the_simulator() {
    let [executed, simulated] = ["cuda", "sim32"].map(every_case_on_matrix_cores);
    for (index, (executed, simulated)) in executed.iter().zip(simulated).enumerate() {
        executed.kernels_run_as_ptx();
        assert!(
            executed.bytes == simulated.bytes,
            "{} differs from the simulator",
            CASES[index / 2].0
        );
    }
}

#[test]
fn a_gpu_runs_floats_in_f32_and_quantised_weights_in_bf16_unless_told() {
    let sandbox = Sandbox::new();
    for case in ["gpt_oss", "llama4", "nemotron_h", "qwen3_next"] {
        let expected = prepare(&sandbox, case);
        let found = run(&sandbox, case, "--backend sim64");
        assert!(worst_error(&found.tensors(), &expected) < 1e-4, "{case}");
    }
    prepare(&sandbox, "int4");
    assert_eq!(run(&sandbox, "int4", "--backend sim32").json()["precision"], "bf16");
    let call = sandbox.moeity("run --layer 1 --input in --backend sim32 --precision f32");
    call.flag("--model", model("int4")).fails(2, &["int4 weights only in bf16"]);
}

#[test]
fn moved_and_placed_experts_keep_the_bytes() {
    let sandbox = Sandbox::new();
    for (case, more) in [
        ("nvfp4_ct", "--transport processes"),
        ("nvfp4_modelopt", "--precision int8"),
        ("mxfp4_gpt_oss", "--precision bf16"),
        ("gguf_mixed", "--precision int8"),
        ("llama4", ""),
    ] {
        prepare(&sandbox, case);
        let run =
            |flags: &str| run(&sandbox, case, &format!("--backend cpu --ranks 4 {more} {flags}"));
        let (plain, live) = (run("--record load"), run("--rebalance-every 1 --slots 12"));
        assert!(live.json()["rebalances"][0]["moves"].as_u64() > Some(0), "{case}");
        let plan = sandbox.moeity("plan load --ranks 4 --slots 12 --output plan.json");
        plan.flag("--config", model(case)).succeeds();
        assert!(
            live.bytes == plain.bytes && run("--placement plan.json").bytes == plain.bytes,
            "{case}"
        );
    }
}

#[test]
fn the_report_names_the_formats_and_the_precision_that_ran() {
    let sandbox = Sandbox::new();
    prepare(&sandbox, "gguf_q4_k_m");
    let report = run(&sandbox, "gguf_q4_k_m", "--backend cpu").json();
    assert_eq!(
        (&report["formats"], &report["precision"]),
        (&json!(["q4_k", "q4_k", "q6_k"]), &json!("f32"))
    );

    prepare(&sandbox, "fp8_channel");
    let [bf16, int8] = ["bf16", "int8"]
        .map(|it| run(&sandbox, "fp8_channel", &format!("--backend cpu --precision {it}")));
    assert!(int8.bytes == bf16.bytes && int8.stderr.contains("run in 16 bits"), "{}", int8.stderr);

    let file = |name| fs::read(model("fp8_channel").join(name)).unwrap();
    let mut config: Value = serde_json::from_slice(&file("config.json")).unwrap();
    config["dtype"] = "float16".into();
    sandbox.put("half/config.json", config.to_string());
    sandbox.put("half/model.safetensors", file("model.safetensors"));
    let call = sandbox.moeity("run --model half --layer 1 --input in --output out/result");
    let half = call.words("--backend cpu --precision bf16").succeeds();
    assert!(half.stdout.contains("weights in fp8, precision f16") && half.bytes != bf16.bytes);
}

#[test]
fn a_gguf_file_serves_as_a_config() {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "deepseek_v3", "hidden_size": 512, "n_routed_experts": 12,
        "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5,
    });
    sandbox.put("config.json", config.to_string());
    let mut random = fastrand::Rng::with_seed(3);
    let mut tensor = |shape: &[usize]| {
        Tensor::new((0..shape.iter().product()).map(|_: usize| random.f32()).collect(), shape)
    };
    write(
        sandbox.path("in"),
        &[("logits".into(), tensor(&[9, 12])), ("bias".into(), tensor(&[12]))].into(),
    );
    for words in ["route --input in --output out/result", "size --ranks 4 --tokens 64"] {
        let [ours, theirs] = [model("gguf_mixed"), "config.json".into()]
            .map(|it| sandbox.moeity(words).flag("--config", it).succeeds());
        assert!((ours.bytes, ours.stdout) == (theirs.bytes, theirs.stdout), "{words}");
    }
}

#[test]
fn no_part_of_a_gguf_file_is_ever_overwritten() {
    let (sandbox, bytes) = (Sandbox::new(), fs::read(model("gguf_mixed")).unwrap());
    let parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    parts.iter().for_each(|part| sandbox.put(part, &bytes));
    prepare(&sandbox, "gguf_mixed");
    sandbox.put("load.json", json!({"logical_count": [vec![1; 12], vec![1; 12]]}).to_string());
    for words in [
        "run --layer 1 --input in --model",
        "route --input in --config",
        "plan load.json --ranks 2 --slots 12 --config",
    ] {
        for part in parts {
            let call = sandbox.moeity(words).words(parts[0]).flag("--output", part);
            call.fails(2, &["is both read and written"]);
            assert!(sandbox.get(part) == bytes);
        }
    }
}
