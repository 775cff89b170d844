//! Which layers a plan has: those that the config gives experts, and all those of `--from`.

use serde_json::{Value, json};

use crate::support::Sandbox;

const LOADED: [[u32; 4]; 2] = [[9, 8, 1, 1], [1, 1, 8, 9]];
/// No plan comes to this row by itself.
const ODD: [u32; 4] = [3, 0, 2, 1];

fn sandbox(config: Value, load: Value) -> Sandbox {
    let mut keys = json!({"model_type": "deepseek_v3", "n_routed_experts": 4, "n_group": 1,
        "num_experts_per_tok": 2, "first_k_dense_replace": 0});
    keys.as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
    let sandbox = Sandbox::new();
    sandbox.put("config.json", keys.to_string());
    sandbox.put("load.json", json!({"logical_count": load}).to_string());
    sandbox
}

/// A file of `format`, whose `layers` are all [`ODD`].
fn start(format: &str, layers: &[usize]) -> String {
    let devices =
        json!({"device_list": [{"device_expert": ODD[..2]}, {"device_expert": ODD[2..]}]});
    let numbered = Value::from_iter(layers.iter().map(|layer| (layer.to_string(), json!(ODD))));
    match format {
        "sglang" => json!({"physical_to_logical_map": vec![ODD; layers.len()]}),
        "ascend" => json!({"layer_list": vec![devices; layers.len()]}),
        _ => json!({"initial_global_assignments": numbered}),
    }
    .to_string()
}

/// Each row of the plan, with its number or position.
fn plan(sandbox: &Sandbox, format: &str, words: &str) -> Vec<(usize, Value)> {
    let call = sandbox.moeity("plan load.json --ranks 2 --slots 4 --output out/result");
    let text =
        String::from_utf8(call.flag("--format", format).words(words).succeeds().bytes).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let rows = |key| list(&serde_json::from_str::<Value>(&text).unwrap()[key]).into_iter();
    let row = |layer: Value| {
        list(&layer["device_list"]).iter().flat_map(|it| list(&it["device_expert"])).collect()
    };
    match format {
        "sglang" => rows("physical_to_logical_map").enumerate().collect(),
        "ascend" => rows("layer_list").map(row).enumerate().collect(),
        _ => text
            .lines()
            .filter_map(|line| line.strip_prefix("  ")?.split_once(':'))
            .map(|(layer, row)| (layer.parse().unwrap(), row.parse().unwrap()))
            .collect(),
    }
}

fn numbers(rows: &[(usize, Value)]) -> Vec<usize> {
    rows.iter().map(|row| row.0).collect()
}

#[test]
fn a_draft_layer_that_the_load_lacks_stays_as_it_is() {
    let sandbox =
        sandbox(json!({"num_hidden_layers": 2, "num_nextn_predict_layers": 1}), json!(LOADED));
    for format in ["trtllm", "ascend", "sglang"] {
        sandbox.put("from", start(format, &[0, 1, 2]));
        let rows = plan(&sandbox, format, "--from from --config config.json");
        assert_eq!((numbers(&rows), &rows[2].1), (vec![0, 1, 2], &json!(ODD)), "{format}");
    }
    sandbox.put("from", start("trtllm", &[0, 1, 2]));
    assert_eq!(plan(&sandbox, "trtllm", "--from from")[2], (2, json!(ODD)));
    assert_eq!(numbers(&plan(&sandbox, "sglang", "--from from --config config.json")), [0, 1]);
    let fresh =
        "plan load.json --ranks 2 --slots 4 --config config.json --format trtllm --output p";
    assert!(sandbox.moeity(fresh).succeeds().stderr.contains("lacks layer 2"));
}

#[test]
fn a_layer_that_the_start_leaves_out_stays_out() {
    let sandbox = sandbox(json!({}), json!([[0, 0, 0, 0], LOADED[0], LOADED[1]]));
    for (format, expected) in [("trtllm", [1, 2]), ("ascend", [0, 1])] {
        sandbox.put("from", start(format, &[1, 2]));
        assert_eq!(numbers(&plan(&sandbox, format, "--from from")), expected);
    }
}

#[test]
fn a_map_by_position_skips_a_dense_layer_even_if_a_draft_layer_makes_up_the_number() {
    let config =
        json!({"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1});
    let sandbox = sandbox(config, json!(LOADED));
    sandbox.put("from", start("ascend", &[1, 2, 3]));
    assert_eq!(numbers(&plan(&sandbox, "trtllm", "--from from --config config.json")), [1, 2, 3]);
}

#[test]
fn only_every_second_layer_has_experts_at_a_frequency_of_2() {
    let load = json!([LOADED[0], [0, 0, 0, 0], LOADED[1], [0, 0, 0, 0]]);
    let sandbox = sandbox(json!({"num_hidden_layers": 4, "moe_layer_freq": 2}), load);
    assert_eq!(numbers(&plan(&sandbox, "ascend", "--config config.json")), [0, 1]);
    assert_eq!(numbers(&plan(&sandbox, "trtllm", "--config config.json")), [0, 2]);
}
