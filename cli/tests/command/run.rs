use std::fs;
use std::path::Path;

use moeity::{DType, f16};
use moeity_formats::Tensor;
use serde_json::{Value, json};

use crate::support::*;

const MODELS: [&str; 7] =
    ["deepseek_v3", "glm4_moe", "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe"];

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

pub fn run(sandbox: &Sandbox, model: &str) -> Call {
    let model = data(&format!("checkpoints/{model}"));
    sandbox
        .moeity("run --layer 1 --output out/result")
        .flag("--input", model.join("case.safetensors"))
        .flag("--model", model)
}

/// The ids are transformers', and each row of the output is within 1e-2 of theirs.
fn assert_like_transformers(ours: &Tensors, theirs: &Tensors, case: &str) {
    assert_same_routes(ours, theirs, 1e-4, case);
    let worst = worst_error(ours, theirs);
    println!("{case}: {worst:.1e}");
    assert!(worst < 1e-2, "{case}: {worst}");
}

/// The largest relative L2 error of a row of `output`.
pub fn worst_error(ours: &Tensors, theirs: &Tensors) -> f32 {
    assert_eq!(ours["output"].shape(), theirs["output"].shape());
    let ([found, expected], cols) =
        ([ours, theirs].map(|it| it["output"].floats().unwrap()), theirs["output"].cols());
    let errors = found.chunks(cols).zip(expected.chunks(cols)).map(|(found, expected)| {
        let squares = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2));
        (squares.sum::<f32>() / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
    });
    errors.map(f32::abs).max_by(f32::total_cmp).unwrap()
}

fn matches_on_any_ranks(call: impl Fn() -> Call, case: &Path, backend: &str, name: &str) {
    let [one, others @ ..] = [1, 2, 3, 8]
        .map(|ranks| call().words(&format!("--backend {backend} --ranks {ranks}")).succeeds());
    assert_like_transformers(&one.tensors(), &read(case), &format!("{name} on {backend}"));
    assert_eq!(one.tensors()["output"].dtype(), DType::BF16);
    assert!(one.stderr.lines().all(|line| line.starts_with("downloading")), "{}", one.stderr);
    assert!(
        others.iter().all(|other| other.bytes == one.bytes),
        "{name} on {backend} depends on the ranks"
    );
}

#[test]
fn every_model_matches_transformers_with_the_same_bytes_on_any_ranks() {
    let sandbox = Sandbox::new();
    for (model, backend) in
        MODELS.into_iter().flat_map(|model| BACKENDS.map(|backend| (model, backend)))
    {
        let case = data(&format!("checkpoints/{model}/case.safetensors"));
        matches_on_any_ranks(|| run(&sandbox, model), &case, backend, model);
    }
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn granite_from_the_hub_matches_transformers() {
    let (sandbox, case) = (Sandbox::new(), data("granite/layer12.safetensors"));
    let call = || {
        let call = sandbox.moeity("run --layer 12 --output out/result").flag("--model", GRANITE);
        call.flag("--input", &case).online()
    };
    BACKENDS.into_iter().for_each(|backend| matches_on_any_ranks(call, &case, backend, "granite"));
}

#[test]
#[ignore = "downloads 2.7 GB, and needs the double and NVRTC that .ci/steps/ptx puts in place"]
fn granite_on_executed_ptx_matches_transformers_and_the_simulator() {
    const TOKENS: usize = 16;
    let (sandbox, mut case) = (Sandbox::new(), read(data("granite/layer12.safetensors")));
    case.values_mut().for_each(|tensor| *tensor = tensor.slice_rows(0..TOKENS));
    write(sandbox.path("in"), &case);
    let run = |flags: &str| {
        let call = sandbox.moeity("run --layer 12 --input in --output out/result").words(flags);
        call.flag("--model", GRANITE).online().succeeds()
    };
    let simulated = run("--backend sim32 --ranks 1");
    for ranks in [1, 2] {
        let found = run(&format!("--backend cuda --ranks {ranks}"));
        let kernels = found.kernels_run_as_ptx();
        assert_like_transformers(&found.tensors(), &case, &format!("{kernels} kernels as PTX"));
        assert!(found.bytes == simulated.bytes, "{ranks} ranks differ from the simulator");
    }
}

#[test]
fn with_no_model_it_replays_real_logits_on_two_ranks() {
    let sandbox = Sandbox::new();
    let report = sandbox.moeity("run --json --steps 3").succeeds().json();
    let column = |list: &str, key: &str| {
        Vec::from_iter(report[list].as_array().unwrap().iter().map(|it| it[key].clone()))
    };
    assert_eq!(column("stages", "name"), ["route", "dispatch", "experts", "combine"]);
    assert!(column("stages", "mean_us").iter().all(|time| time.as_f64() > Some(0.0)));
    assert_eq!(
        (column("ranks", "tokens"), column("ranks", "rows")),
        (vec![json!(128); 2], vec![json!(1048), json!(1000)])
    );
    assert_eq!(
        (&report["high_water"], &report["agreement"]["same_experts"]),
        (&json!(1048), &json!(256))
    );
    assert!(sandbox.moeity("run").succeeds().stdout.contains("reference: 256 of 256 tokens"));
}

#[test]
fn the_input_sets_the_type_and_may_be_empty_or_shorter_than_the_ranks() {
    let (sandbox, case) = (Sandbox::new(), read(data("checkpoints/qwen2_moe/case.safetensors")));
    let run = |hidden: Tensor, flags: &str| {
        write(sandbox.path("in"), &with(&case, "hidden", hidden));
        let call = sandbox.moeity("run --layer 1 --input in --output out/result").words(flags);
        call.flag("--model", data("checkpoints/qwen2_moe")).succeeds().tensors()
    };
    let (values, shape) = (case["hidden"].floats().unwrap(), case["hidden"].shape());
    let halves = Tensor::new(values.iter().map(|&x| f16::from_f32(x)).collect(), shape);
    for (hidden, flags) in
        [(Tensor::new(values.clone(), shape), "--ranks 5 --pre-reduced"), (halves, "--ranks 64")]
    {
        let ours = run(hidden.clone(), flags);
        assert_eq!(ours["output"].dtype(), hidden.dtype());
        assert_like_transformers(&ours, &case, flags);
    }
    for flags in ["", "--ranks 3", "--backend sim64 --ranks 2"] {
        assert_eq!(run(zeros(&[0, 64]), flags)["output"].shape(), [0, 64]);
    }
}

#[test]
fn bad_input_is_refused_by_its_cause_and_leaves_no_file() {
    let (sandbox, source) = (Sandbox::new(), data("checkpoints/deepseek_v3"));
    let (weights, config) = (
        fs::read(source.join("model.safetensors")).unwrap(),
        fs::read(source.join("config.json")).unwrap(),
    );
    let variant = |name: &str, key: &str, value: Value, bytes: usize| {
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config[key] = value;
        fs::create_dir(sandbox.path(name)).unwrap();
        fs::write(sandbox.path(name).join("config.json"), config.to_string()).unwrap();
        fs::write(sandbox.path(name).join("model.safetensors"), &weights[..bytes]).unwrap();
    };
    variant("sound", "unused", json!(0), weights.len());
    variant("cut", "unused", json!(0), weights.len() - 9);
    variant("unknown", "model_type", json!("llama"), weights.len());
    variant("gptq", "quantization_config", json!({"quant_method": "gptq"}), weights.len());
    let case = read(source.join("case.safetensors"));
    write(sandbox.path("in"), &case);
    write(sandbox.path("narrow"), &with(&case, "hidden", zeros(&[4, 63])));
    write(sandbox.path("integers"), &with(&case, "hidden", Tensor::new(vec![0_i32; 64], &[1, 64])));
    write(sandbox.path("unnamed"), &without(&case, "hidden"));
    fs::write(sandbox.path("short"), &fs::read(sandbox.path("in")).unwrap()[..900]).unwrap();

    for (flags, cause) in [
        (
            "--model sound --layer 1 --input narrow",
            "`hidden` has shape [4, 63], expected [any, 64]",
        ),
        ("--model sound --layer 1 --input integers", "`hidden` has type i32"),
        ("--model sound --layer 1 --input unnamed", "no tensor `hidden`"),
        ("--model sound --layer 1 --input short", "short: is truncated"),
        ("--model sound --layer 0 --input in", "layer 0 is dense"),
        ("--model sound --layer 2 --input in", "has no layer 2"),
        ("--model cut --layer 1 --input in", "model.safetensors: is truncated"),
        ("--model unknown --layer 1 --input in", "\"llama\""),
        ("--model gptq --layer 1 --input in", "quantised with \"gptq\""),
        ("--model ./absent --layer 1 --input in", "no such directory"),
        ("--model sound --input in", "--layer"),
        ("--ranks 0", "--ranks"),
        ("--capacity 0", "--capacity"),
        ("--deadline nan", "positive number"),
        ("--backend cpu --transport nccl", "needs a GPU for each of 2 ranks"),
    ] {
        sandbox.moeity("run --output out/result").words(flags).fails(2, &[cause]);
    }
}
