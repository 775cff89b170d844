//! Configs to specs. The routers' numbers are tested through the command, against transformers.

use moeity_core::{Activation, Router, Spec};
use moeity_formats::ModelConfig;

const DEEPSEEK: &str = r#"{
  "model_type": "deepseek_v3",
  "n_routed_experts": 256,
  "num_experts_per_tok": 8,
  "n_group": 16,
  "topk_group": 2,
  "routed_scaling_factor": 2.0
}"#;

fn deepseek() -> Spec {
    Spec::new(256, 8)
        .router(Router::sigmoid().groups(16, 2).renormalize_with(1e-20, 0.0).scale(2.0))
}

fn config(model_type: &str, rest: &str) -> moeity_formats::Result<ModelConfig> {
    let sizes = r#""num_experts": 64, "num_experts_per_tok": 4"#;
    let comma = if rest.is_empty() { "" } else { "," };
    ModelConfig::from_json(format!(r#"{{"model_type": "{model_type}", {sizes}{comma} {rest}}}"#))
}

fn router(model_type: &str, rest: &str) -> Router {
    config(model_type, rest).unwrap().spec.router.unwrap()
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let with = |extra: &str| DEEPSEEK.replacen('{', &format!("{{{extra},"), 1).into_bytes();
    let marked = format!("\u{feff}{DEEPSEEK}");
    let forms: [Vec<u8>; 13] = [
        DEEPSEEK.into(),
        marked.clone().into(),
        DEEPSEEK.replace('\n', "\r\n").into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(DEEPSEEK, u16::to_le_bytes),
        utf16(DEEPSEEK, u16::to_be_bytes),
        DEEPSEEK.replace("256", "2.56e2").replace(": 8", ": 8.0").replace("2.0", "2").into(),
        with(r#""num_experts": null, "norm_topk_prob": null, "text_config": null"#),
        with(r#""num_experts": 256, "norm_topk_prob": 1"#),
        with(r#""time_step_limit": [-Infinity, Infinity, NaN], "note": "a \"NaN\" \\""#),
        with(r#""top_k": 50, "index_topk": 2048, "n_groups": 8"#),
        [b"{\"_name_or_path\": \"caf\xe9\",", &DEEPSEEK.as_bytes()[1..]].concat(),
    ];
    for (index, form) in forms.iter().enumerate() {
        assert_eq!(ModelConfig::from_json(form).unwrap().spec, deepseek(), "form {index}");
    }
}

#[test]
fn types_without_a_recorded_case_route_like_their_relatives() {
    for model_type in ["deepseek_v32", "glm_moe_dsa", "kimi_linear"] {
        let config = ModelConfig::from_json(DEEPSEEK.replace("deepseek_v3", model_type)).unwrap();
        assert_eq!((config.spec, config.has_bias), (deepseek(), true));
    }
    for model_type in ["qwen3_5_moe", "gemma4", "llama4"] {
        let text = config(&format!("{model_type}_text"), "").unwrap();
        assert_eq!(
            (text.model_type, text.spec),
            (model_type, config(model_type, "").unwrap().spec)
        );
    }
}

#[test]
fn absent_keys_have_the_defaults_of_transformers_and_nulls_switch_off() {
    let sigmoid = Router::sigmoid().renormalize_with(1e-20, 0.0);
    assert_eq!(router("deepseek_v3", ""), sigmoid.groups(8, 4).scale(2.5));
    let nulls = r#""n_group": null, "topk_group": null, "routed_scaling_factor": null"#;
    assert_eq!(router("deepseek_v3", nulls), sigmoid);
    assert_eq!(router("glm4_moe", ""), sigmoid);
    assert_eq!(router("qwen3_moe", ""), Router::softmax());
    assert_eq!(router("qwen3_next", ""), Router::softmax().renormalize());
    assert_eq!(router("ernie4_5_moe", ""), Router::softmax().renormalize_with(0.0, 1e-12));
}

#[test]
fn a_key_counts_only_for_the_models_that_read_it() {
    let off = r#""norm_topk_prob": false"#;
    assert_eq!(router("mixtral", off), Router::softmax().renormalize());
    assert_eq!(router("minimax_m2", off), Router::sigmoid().renormalize());
    assert_eq!(router("lfm2_moe", off), Router::sigmoid());
    assert_eq!(router("kimi_k3", r#""moe_renormalize": false"#).renormalize, None);
    let groups = r#""n_group": 8, "topk_group": 3"#;
    let v4 = Router::sqrt_softplus().renormalize_with(1e-20, 0.0).scale(1.5);
    assert_eq!(router("deepseek_v4", &format!("{off}, {groups}")), v4);
    assert_eq!(router("deepseek_v2", groups), Router::softmax());
    let limited = format!(r#""topk_method": "group_limited_greedy", {groups}"#);
    assert_eq!(router("deepseek_v2", &limited), Router::softmax().groups_by_best(8, 3));
}

#[test]
fn a_config_says_what_else_a_layer_needs() {
    let config = |model_type, rest| config(model_type, rest).unwrap();
    assert!(config("lfm2_moe", "").has_bias);
    assert!(!config("lfm2_moe", r#""use_expert_bias": false"#).has_bias);
    assert!(!config("gpt_oss", "").has_bias);
    assert!(config("gemma4", "").has_expert_scales);
    assert!(config("llama4", "").spec.weight_on_input);
    assert_eq!(config("longcat_flash", r#""zero_expert_num": 32"#).spec.logits(), 96);
    assert_eq!(config("deepseek_v4", r#""num_hash_layers": 2"#).hash_layers, 2);
    assert_eq!(config("deepseek_v4", r#""mlp_layer_types": ["hash_moe", "moe"]"#).hash_layers, 1);
    assert_eq!(config("deepseek_v3", r#""num_hash_layers": 2"#).hash_layers, 0);
    let latent = r#""hidden_size": 4096, "moe_latent_size": 1024"#;
    assert_eq!(config("nemotron_h", latent).row_width().unwrap(), 1024);
    let nested = r#""hidden_size": 1152, "text_config": {"hidden_size": 2816}"#;
    assert_eq!(config("gemma4", nested).row_width().unwrap(), 2816);
}

#[test]
fn a_bad_value_is_refused_by_name() {
    for (model_type, rest, cause) in [
        ("llama", "", "unknown `model_type` \"llama\". Known types: deepseek_v2, deepseek_v3,"),
        (
            "mixtral",
            r#""num_local_experts": 8"#,
            "`num_local_experts` is 8, but `num_experts` is 64",
        ),
        ("mixtral", r#""moe_k": 2.5"#, "`moe_k` is 2.5, expected a whole number"),
        ("mixtral", r#""moe_k": -4"#, "`moe_k` is -4"),
        ("mixtral", r#""moe_k": "4""#, "`moe_k` is \"4\""),
        ("olmoe", r#""norm_topk_prob": "false""#, "`norm_topk_prob` is \"false\""),
        ("glm4_moe", r#""routed_scaling_factor": NaN"#, "`routed_scaling_factor` is \"NaN\""),
        ("glm4_moe", r#""routed_scaling_factor": 1e300"#, "not finite"),
        ("glm4_moe", r#""n_group": 5, "topk_group": 2"#, "does not divide 64"),
        ("glm4_moe", r#""n_group": 32, "topk_group": 1"#, "only 2 experts are eligible"),
        ("glm4_moe", r#""n_group": 8"#, "`topk_group`"),
        ("deepseek_v3", r#""scoring_func": "softmax""#, "`scoring_func` is \"softmax\""),
        ("deepseek_v2", r#""topk_method": "noaux_tc""#, "`topk_method` is \"noaux_tc\""),
        ("longcat_flash", r#""zero_expert_type": "zero""#, "`zero_expert_type`"),
        ("longcat_flash", r#""zero_expert_num": 1e30"#, "above the limit of 2048"),
    ] {
        let message = config(model_type, rest).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_file_that_is_no_config_is_named_for_what_it_is() {
    for (content, cause) in [
        ("", "is empty"),
        ("[]", "not an object"),
        ("{}", "has no `model_type`"),
        (&DEEPSEEK[..50], "is truncated"),
        ("{\n'a': 1}", "not valid JSON: key must be a string at line 2"),
        ("<!doctype html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (r#"{"model_type": "gemma4", "text_config": {"num_experts": null}}"#, "dense model"),
        (r#"{"model_type": "mixtral", "num_experts": 8, "top_k": 2}"#, "`num_experts_per_tok`"),
    ] {
        let message = ModelConfig::from_json(content).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn each_family_names_its_dense_layers() {
    for (model, keys, dense) in [
        ("mixtral", "", &[][..]),
        ("deepseek_v3", "", &[0, 1, 2]),
        ("deepseek_v32", r#""mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],"#, &[0]),
        ("qwen3_moe", r#""decoder_sparse_step": 2, "mlp_only_layers": [3],"#, &[0, 2, 3]),
        ("llama4", r#""interleave_moe_layer_step": 2,"#, &[0, 2]),
        ("llama4", r#""moe_layers": [0, 3],"#, &[1, 2]),
        ("lfm2_moe", r#""num_dense_layers": 1,"#, &[0]),
        ("ernie4_5_moe", r#""moe_layer_start_index": 1, "moe_layer_end_index": -1,"#, &[0]),
        ("ernie4_5_moe", r#""moe_layer_end_index": 2,"#, &[0, 3]),
        ("nemotron_h", r#""hybrid_override_pattern": "ME*E","#, &[0, 2]),
        ("nemotron_h", r#""layers_block_type": ["moe", "mamba", "moe", "moe"],"#, &[1]),
        ("nemotron_h", r#""layer_types": ["moe", "moe", "mlp", "moe"],"#, &[2]),
        ("deepseek_v2", r#""moe_layer_freq": 2, "first_k_dense_replace": 1,"#, &[0, 1, 3]),
        ("deepseek_v3", r#""moe_layer_freq": [0, 1, 1, 0],"#, &[0, 3]),
        ("kimi_k2", "", &[0, 1, 2]),
        ("kimi_k3", "", &[0]),
        ("gemma4", r#""enable_moe_block": true,"#, &[]),
        ("gemma4", r#""enable_moe_block": false,"#, &[0, 1, 2, 3]),
        ("switch_transformers", r#""encoder_sparse_step": 1, "decoder_sparse_step": 0,"#, &[]),
        ("switch_transformers", r#""encoder_sparse_step": 3,"#, &[0, 2, 3]),
        ("switch_transformers", r#""num_sparse_encoder_layers": 2,"#, &[0, 2]),
        ("mixtral", r#""first_k_dense_replace": 1, "decoder_sparse_step": 2,"#, &[]),
        ("qwen3_5_moe", r#""mlp_only_layers": [1],"#, &[]),
    ] {
        let sizes = r#""num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 1"#;
        let config =
            ModelConfig::from_json(format!(r#"{{"model_type": "{model}", {keys} {sizes}}}"#));
        let config = config.unwrap();
        assert_eq!(
            (config.layers().unwrap(), &config.dense_layers().unwrap()[..]),
            (4, dense),
            "{model}"
        );
    }
}

#[test]
fn a_key_that_cannot_say_which_layers_have_experts_is_refused() {
    for (model_type, key, cause) in [
        ("deepseek_v2", r#""moe_layer_freq": 0"#, "`moe_layer_freq` is 0"),
        ("deepseek_v2", r#""moe_layer_freq": [0, 2]"#, "a list of 0 and 1"),
        ("deepseek_v32", r#""mlp_layer_types": ["dense"]"#, "ends before layer 1"),
        ("qwen3_moe", r#""decoder_sparse_step": 0"#, "`decoder_sparse_step` is 0"),
    ] {
        let config = config(model_type, &format!(r#""num_hidden_layers": 2, {key}"#)).unwrap();
        let message = config.dense_layers().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn the_type_may_be_the_inner_models_or_follow_from_the_architecture() {
    for key in ["text_config", "llm_config", "language_config"] {
        let wrapped = format!(r#"{{"model_type": "kimi_k25", "{key}": {DEEPSEEK}}}"#);
        assert_eq!(ModelConfig::from_json(wrapped).unwrap().spec, deepseek());
    }
    for (class, expected) in [
        ("LongcatFlashForCausalLM", Some("longcat_flash")),
        ("LongcatFlashNgramForCausalLM", Some("longcat_flash")),
        ("DeepseekV32ForCausalLM", Some("deepseek_v32")),
        ("LlamaForCausalLM", None),
    ] {
        let architectures = format!(r#""architectures": ["{class}"]"#);
        let text = DEEPSEEK.replace(r#""model_type": "deepseek_v3""#, &architectures);
        assert_eq!(ModelConfig::from_json(text).ok().map(|it| it.model_type), expected);
    }
}

#[test]
fn a_group_of_one_expert_has_that_experts_score() {
    let sigmoid = Router::sigmoid().renormalize_with(1e-20, 0.0);
    assert_eq!(
        router("glm4_moe", r#""n_group": 64, "topk_group": 8"#),
        sigmoid.groups_by_best(64, 8)
    );
}

#[test]
fn models_outside_transformers_route_as_in_vllm() {
    let groups = r#""n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5"#;
    let biased = r#""score_function": "sigmoid", "moe_router_enable_expert_bias": true"#;
    let grouped = |router: Router| router.renormalize_with(1e-20, 0.0).scale(2.5);
    let (ling, sigmoid) = (format!("{groups}, {biased}"), Router::sigmoid());
    let step = r#""moe_router_scaling_factor": 3, "norm_expert_weight": false"#;
    for (model_type, rest, router, has_bias) in [
        ("bailing_moe", &*ling, grouped(sigmoid.groups(8, 4)), true),
        ("sarvam_moe", &ling, grouped(sigmoid.groups(8, 4)), true),
        ("bailing_moe", groups, grouped(Router::softmax().groups_by_best(8, 4)), false),
        ("minimax_m3", r#""scoring_func": "sigmoid""#, sigmoid.renormalize().scale(2.0), true),
        ("step3p5", step, sigmoid.scale(3.0), true),
        ("afmoe", r#""route_norm": false, "route_scale": 2"#, sigmoid.scale(2.0), true),
        ("hunyuan_v1_moe", r#""moe_topk": [4, 4]"#, Router::softmax().renormalize(), false),
    ] {
        let config = config(model_type, rest).unwrap();
        assert_eq!((config.spec.router, config.has_bias), (Some(router), has_bias), "{model_type}");
    }
}

#[test]
fn a_router_that_no_spec_describes_is_refused() {
    for (model_type, rest, cause) in [
        ("hunyuan_v1_moe", r#""moe_topk": [4, 2]"#, "the same for every layer"),
        ("hunyuan_v1_moe", r#""moe_topk": []"#, "`moe_topk` is []"),
        ("laguna", r#""moe_router_logit_softcapping": 0.5"#, "`moe_router_logit_softcapping`"),
        ("dbrx", r#""ffn_config": {"moe_normalize_expert_weights": 2}"#, "expected 1 or null"),
        ("afmoe", r#""score_func": "softmax""#, "`score_func` is \"softmax\""),
        ("zaya", "", "cannot be routed: its router may choose"),
    ] {
        let message = config(model_type, rest).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn published_spellings_name_the_dense_layers() {
    for (model_type, keys, dense) in [
        ("step3p5", r#""moe_layers_enum": "1, 3""#, &[0, 2][..]),
        ("step3p7", r#""moe_layers_enum": [2, 3]"#, &[0, 1]),
        ("step3p7", r#""first_k_dense_replace": 1"#, &[0]),
        ("minimax_m3", r#""moe_layer_freq": [0, 0, 1, 1]"#, &[0, 1]),
        ("bailing_moe", r#""first_k_dense_replace": 3"#, &[0, 1, 2]),
        ("jamba", r#""expert_layer_period": 3, "expert_layer_offset": 0"#, &[1, 2]),
    ] {
        let config = config(model_type, &format!(r#""num_hidden_layers": 4, {keys}"#)).unwrap();
        assert_eq!(config.dense_layers().unwrap(), dense, "{model_type}");
    }
}

#[test]
fn each_family_names_its_activation() {
    use Activation::*;
    let situ = r#""hidden_act": "situ", "activation_situ_beta": 4"#;
    let capped = format!(r#"{situ}, "activation_situ_linear_beta": 25"#);
    let oai = r#""hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 6"#;
    for (model_type, rest, expected) in [
        ("mixtral", r#""swiglu_limit": 7"#, Silu),
        ("mixtral", r#""hidden_act": "gelu_new""#, GeluTanh),
        ("gemma4", "", GeluTanh),
        ("nemotron_h", r#""hidden_act": "silu""#, ReluSquared),
        ("dbrx", r#""ffn_config": {"ffn_act_fn": {"name": "relu"}}"#, Relu),
        ("deepseek_v4", "", ClampedSilu { limit: 10.0 }),
        ("deepseek_v4", r#""swiglu_limit": 0"#, Silu),
        ("hy_v4", r#""swiglu_limit": 5"#, ClampedSilu { limit: 5.0 }),
        ("step3p7", r#""swiglu_limits": [0, 7]"#, CappedSilu { limit: 7.0 }),
        ("step3p7", r#""swiglu_limits": [7, null]"#, Silu),
        ("bailing_hybrid", r#""expert_swiglu_limit_list": [0, 4]"#, CappedSilu { limit: 4.0 }),
        ("gpt_oss", r#""hidden_act": "silu""#, SwigluOai { alpha: 1.702, limit: 7.0 }),
        ("minimax_m3", oai, SwigluOai { alpha: 1.5, limit: 6.0 }),
        ("kimi_k3", situ, Situ { gate_cap: 4.0, up_cap: None }),
        ("kimi_k3", &capped, Situ { gate_cap: 4.0, up_cap: Some(25.0) }),
        ("inkling2", r#""mlp_up_softcap": 9"#, Situ { gate_cap: 4.0, up_cap: Some(9.0) }),
    ] {
        let activation = config(model_type, rest).unwrap().activation(1).unwrap();
        assert_eq!(activation, expected, "{model_type} with {rest}");
    }
    for (model_type, rest, cause) in [
        ("mixtral", r#""hidden_act": "gelu""#, "`hidden_act` is \"gelu\", expected silu,"),
        ("deepseek_v4", r#""hidden_act": "relu""#, "expected silu, since it has a limit"),
        ("deepseek_v4", r#""swiglu_limit": -1"#, "`swiglu_limit` has -1"),
        ("gpt_oss", r#""swiglu_limit": null"#, "`swiglu_limit` is 0 or null"),
        ("step3p7", r#""swiglu_limits": [7]"#, "`swiglu_limits` ends before layer 1"),
    ] {
        let message = config(model_type, rest).unwrap().activation(1).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
