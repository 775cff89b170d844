//! The example, on the real model.

use std::process::Command;

use serde_json::Value;

/// Each prompt, with transformers' greedy tokens in f32 and the margins by which they won.
fn cases() -> Vec<Value> {
    let greedy: Value =
        serde_json::from_str(include_str!("../../../tests/data/granite/greedy.json")).unwrap();
    greedy["cases"].as_array().unwrap().clone()
}

fn expected() -> Vec<Vec<Value>> {
    cases().iter().map(|case| case["continuation_ids"].as_array().unwrap().clone()).collect()
}

fn generate(flags: &[&str]) -> Vec<Vec<Value>> {
    let run = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--release", "--example", "granite", "--", "--ids"])
        .args(flags)
        .args(cases().iter().map(|case| case["prompt"].as_str().unwrap()))
        .output()
        .unwrap();
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    serde_json::Deserializer::from_slice(&run.stdout).into_iter().map(Result::unwrap).collect()
}

fn gguf_file(mix: &str) -> String {
    let folder = std::env::var("MOEITY_GRANITE_GGUF").expect("`.ci/steps/gguf` sets the folder");
    format!("{folder}/granite-{mix}.gguf")
}

#[test]
#[ignore = "downloads 2.7 GB"]
fn the_example_has_transformers_greedy_tokens_on_one_rank_and_on_three() {
    for ranks in ["1", "3"] {
        assert_eq!(generate(&["--ranks", ranks]), expected());
    }
}

#[test]
#[ignore = "needs the file that `.ci/steps/gguf` converts"]
fn a_gguf_file_in_bf16_gives_transformers_greedy_tokens() {
    assert_eq!(generate(&["--model", &gguf_file("bf16"), "--precision", "f32"]), expected());
}

#[test]
#[ignore = "needs the file that `.ci/steps/gguf` quantises"]
fn a_quantised_gguf_file_departs_only_at_a_close_call_and_alike_on_three_ranks() {
    let file = gguf_file("Q4_K_M");
    let found = generate(&["--model", &file]);
    assert_eq!(generate(&["--model", &file, "--ranks", "3"]), found);
    assert_eq!(found.len(), cases().len());
    for ((ours, theirs), case) in found.iter().zip(expected()).zip(cases()) {
        let departure = (0..theirs.len()).find(|&at| ours[at] != theirs[at]);
        let margin = departure.map(|at| case["margins"][at].as_f64().unwrap());
        assert!(margin.is_none_or(|it| it < 1.0), "token {departure:?} had won by {margin:?}");
    }
}
