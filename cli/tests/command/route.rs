use std::fs;

use moeity::DType;
use moeity_formats::Tensor;
use serde_json::json;

use crate::support::*;

fn case(name: &str) -> Tensors {
    read(data(&format!("routers/{name}.safetensors")))
}

/// Routes `input` with the config of the case `name`.
fn route(sandbox: &Sandbox, name: &str, input: &Tensors) -> Call {
    write(sandbox.path("in"), &without(&without(input, "ids"), "weights"));
    let config = data(&format!("routers/{name}.config.json"));
    sandbox.moeity("route --input in --output out/result").flag("--config", config)
}

#[test]
fn every_router_matches_transformers_with_the_same_bytes_on_every_backend() {
    let files = fs::read_dir(data("routers")).unwrap().map(|entry| entry.unwrap().file_name());
    let names: Vec<_> = files
        .filter_map(|file| Some(file.to_str()?.strip_suffix(".config.json")?.to_owned()))
        .collect();
    assert_eq!(names.len(), 26);
    let sandbox = Sandbox::new();
    for name in &names {
        let case = case(name);
        let [first, others @ ..] = BACKENDS.map(|backend| {
            let done =
                route(&sandbox, name, &case).flag("--backend", backend).words("--json").succeeds();
            assert_eq!(done.json()["device"]["backend"], backend);
            assert_eq!(done.stderr, "", "{name}");
            done
        });
        for (other, backend) in others.iter().zip(&BACKENDS[1..]) {
            assert!(other.bytes == first.bytes, "{name} differs on {backend}");
        }
        let ours = first.tensors();
        assert_same_routes(&ours, &case, 1e-5, name);
        assert_eq!((ours["ids"].dtype(), ours["weights"].dtype()), (DType::I32, DType::F32));

        let ids = case["ids"].integers().unwrap();
        let count = |expert| ids.iter().filter(|&&id| id == expert).count() as i32;
        let counts: Vec<_> = (0..case["logits"].cols() as i64).map(count).collect();
        assert_eq!(first.json()["counts"], json!(counts), "{name}");
        assert_eq!(first.json()["dropped"], count(-1), "{name}");
        assert_eq!(ours["counts"], Tensor::new(counts.clone(), &[counts.len()]), "{name}");
    }
}

#[test]
fn real_logits_route_as_in_pytorch_but_for_ties_which_go_to_the_lowest_id() {
    let (sandbox, path) = (Sandbox::new(), data("granite/router.safetensors"));
    let call = sandbox.moeity("route --output out/result").flag("--input", &path);
    let ours = routes(&call.flag("--config", data("granite")).succeeds().tensors());
    let theirs = read(path);
    let (logits, mut ties) = (theirs["logits"].floats().unwrap(), 0);
    for ((ours, theirs), logits) in ours.iter().zip(routes(&theirs)).zip(logits.chunks(32)) {
        let mut order: Vec<i64> = (0..32).collect();
        order.sort_by(|&a, &b| logits[b as usize].partial_cmp(&logits[a as usize]).unwrap());
        assert!(order[..8].iter().all(|id| ours.contains_key(id)));
        if logits[order[7] as usize] == logits[order[8] as usize] {
            ties += 1;
        } else {
            // PyTorch's weights were rounded to bf16.
            assert!(theirs.iter().all(|(id, weight)| (ours[id] - weight).abs() <= weight / 200.0));
        }
    }
    assert!(ties > 0);
}

#[test]
fn no_tokens_give_zero_counts() {
    let sandbox = Sandbox::new();
    let input = with(&case("deepseek_v3"), "logits", zeros(&[0, 256]));
    for backend in BACKENDS {
        let ours =
            route(&sandbox, "deepseek_v3", &input).flag("--backend", backend).succeeds().tensors();
        assert_eq!((ours["ids"].shape(), ours["weights"].shape()), (&[0, 8][..], &[0, 8][..]));
        assert_eq!(ours["counts"], Tensor::new(vec![0_i32; 256], &[256]));
    }
}

#[test]
fn a_hash_table_may_be_i64_as_pytorch_saves_it() {
    let (sandbox, name) = (Sandbox::new(), "deepseek_v4_hash");
    let mut input = case(name);
    let expected = route(&sandbox, name, &input).succeeds().bytes;
    for key in ["tid2eid", "input_ids"] {
        input = with(&input, key, Tensor::new(input[key].integers().unwrap(), input[key].shape()));
    }
    assert!(route(&sandbox, name, &input).succeeds().bytes == expected);
}

#[test]
fn a_missing_or_unexpected_bias_gets_a_warning() {
    let sandbox = Sandbox::new();
    let done = route(&sandbox, "deepseek_v3", &without(&case("deepseek_v3"), "bias")).succeeds();
    assert!(done.stderr.contains("warning: routed without `bias`"), "{}", done.stderr);
    let done = route(&sandbox, "mixtral", &with(&case("mixtral"), "bias", zeros(&[8]))).succeeds();
    assert!(done.stderr.contains("warning: routed with `bias`"), "{}", done.stderr);
}

#[test]
fn a_misshapen_tensor_or_an_id_out_of_range_is_refused() {
    let sandbox = Sandbox::new();
    let ids = |id: i64, shape: &[usize]| Tensor::new(vec![id; shape.iter().product()], shape);
    let hash = "deepseek_v4_hash";
    for (name, key, tensor, cause) in [
        ("mixtral", "logits", zeros(&[48, 9]), "`logits` has shape [48, 9], expected [any, 8]"),
        ("mixtral", "logits", zeros(&[8]), "`logits` has shape [8]"),
        ("mixtral", "logits", ids(0, &[48, 8]), "`logits` has type i64"),
        ("longcat_flash", "logits", zeros(&[48, 512]), "expected [any, 768]"),
        ("deepseek_v3", "bias", zeros(&[255]), "`bias` has shape [255], expected [256]"),
        ("deepseek_v3", "bias", zeros(&[16, 16]), "`bias` has shape [16, 16]"),
        ("gemma4", "per_expert_scale", zeros(&[8]), "`per_expert_scale` has shape [8]"),
        ("phimoe", "bias", zeros(&[16]), "takes no bias"),
        (hash, "tid2eid", ids(0, &[128, 5]), "`tid2eid` has shape [128, 5], expected [any, 6]"),
        (hash, "tid2eid", zeros(&[128, 6]), "`tid2eid` has type f32"),
        (hash, "tid2eid", ids(256, &[128, 6]), "holds 256, out of range for 256 experts"),
        (hash, "tid2eid", ids(-1, &[128, 6]), "holds -1, out of range"),
        (hash, "input_ids", ids(0, &[47]), "`input_ids` has shape [47], expected [48]"),
        (hash, "input_ids", ids(128, &[48]), "`input_ids`[0] is 128, out of range"),
        (hash, "input_ids", ids(1 << 32, &[48]), "`input_ids`[0] is 4294967296"),
    ] {
        route(&sandbox, name, &with(&case(name), key, tensor)).fails(2, &[cause]);
    }
    for key in ["logits", "input_ids"] {
        route(&sandbox, hash, &without(&case(hash), key))
            .fails(2, &[&format!("no tensor `{key}`")]);
    }
}

#[test]
fn a_bad_file_is_refused_by_its_name() {
    let sandbox = Sandbox::new();
    let whole = fs::read(data("routers/mixtral.safetensors")).unwrap();
    fs::write(sandbox.path("in"), &whole).unwrap();
    fs::write(sandbox.path("cut"), &whole[..whole.len() - 1]).unwrap();
    fs::copy(data("routers/mixtral.config.json"), sandbox.path("config")).unwrap();
    fs::write(sandbox.path("llama"), r#"{"model_type": "llama"}"#).unwrap();
    let call = |config: &str, input: &str, output: &str| {
        sandbox.moeity(&format!("route --json --config {config} --input {input} --output {output}"))
    };
    call("llama", "in", "out/result").fails(2, &["\"llama\"", "mixtral", "qwen3_next", "builder"]);
    call("absent", "in", "out/result").fails(2, &["absent: no such file"]);
    call("in", "in", "out/result").fails(2, &["in: is not valid JSON"]);
    call("config", "absent", "out/result").fails(2, &["absent: no such file"]);
    call("config", "cut", "out/result").fails(2, &["cut: is truncated"]);
    call("config", "config", "out/result").fails(2, &["config: is not a safetensors file"]);
    call("config", "out", "out/result").fails(2, &["out: is a directory"]);
    call("config", "in", "out").fails(2, &["out: names a directory"]);
    call("config", "in", "out/new/").fails(2, &["names a directory"]);
    call("config", "in", "out/absent/result").fails(2, &["its directory does not exist"]);
}

#[test]
fn the_output_may_not_replace_the_input() {
    let sandbox = Sandbox::new();
    write(sandbox.path("file"), &case("mixtral"));
    let config = data("routers/mixtral.config.json");
    let call = sandbox.moeity("route --input file --output file").flag("--config", config);
    call.fails(2, &["both read and written"]);
    assert_eq!(read(sandbox.path("file")), case("mixtral"));
}
