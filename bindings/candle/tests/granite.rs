//! The example, on the real model.

use std::process::Command;

use serde_json::Value;

#[test]
#[ignore = "downloads 2.7 GB"]
fn the_example_has_transformers_greedy_tokens_on_one_rank_and_on_three() {
    let greedy: Value =
        serde_json::from_str(include_str!("../../../tests/data/granite/greedy.json")).unwrap();
    let cases = greedy["cases"].as_array().unwrap();
    for ranks in ["1", "3"] {
        let run = Command::new(env!("CARGO"))
            .args([
                "run",
                "--quiet",
                "--release",
                "--example",
                "granite",
                "--",
                "--ids",
                "--ranks",
                ranks,
            ])
            .args(cases.iter().map(|case| case["prompt"].as_str().unwrap()))
            .output()
            .unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let found: Vec<Value> = serde_json::Deserializer::from_slice(&run.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert_eq!(
            found,
            Vec::from_iter(cases.iter().map(|case| case["continuation_ids"].clone()))
        );
    }
}
