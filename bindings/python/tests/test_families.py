"""Each MoE family of transformers, built tiny, against `moeity route` on its saved config."""

import importlib
import inspect
import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

MODELS = Path(transformers.__file__).parent / "models"
WITHOUT_HOOK = ["dbrx", "doge", "jetmoe", "llama4", "nllb_moe", "switch_transformers"]
WITH_HOOK = [
    path.parent.name
    for path in MODELS.glob("*/modeling_*.py")
    if b"\n@use_experts_implementation" in path.read_bytes()
]
UNROUTED = ["doge", "inkling", "nllb_moe", "zaya"]
ROUTED = sorted({*WITH_HOOK, *WITHOUT_HOOK} - {*UNROUTED})

TOKENS, EXPERTS, HIDDEN, LAYERS = 40, 32, 384, 6
SIZES = {
    "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
    "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts": 3,
    "hidden_size d_model": HIDDEN,
    "num_hidden_layers num_layers n_layers": LAYERS,
    "moe_intermediate_size expert_ffn_hidden_size": 8,
    "intermediate_size ffn_hidden_size d_ff": 24,
    "shared_expert_intermediate_size shared_intermediate_size share_expert_dim": 12,
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size moe_hidden_size": 16,
}
# What a default config lacks, or cannot have at these sizes.
NEEDS = {
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * (LAYERS - 1)},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [8, 8], "num_attention_heads": 3},
    "gemma4": {"enable_moe_block": True},
    "hunyuan_v1_moe": {"head_dim": 8},
    "lfm2_moe": {"layer_types": ["full_attention"] * LAYERS},
    "nemotron_h": {"layers_block_type": ["moe", "mlp", "moe"] * (LAYERS // 3)},
    "phimoe": {"num_experts_per_tok": 2},
    "qwen4_exp": {"layer_types": ["linear_attention"] * LAYERS},
    "unlimited_ocr": {"num_attention_heads": 8, "num_key_value_heads": 8},
}
TOWERS = {
    "dots3_note": {key: {"adapter_out_dim": HIDDEN} for key in ("vision_config", "audio_config")},
    "inkling2": {"vision_config": {"text_hidden_size": HIDDEN}},
    "inkling2_loop": {"vision_config": {"text_hidden_size": HIDDEN}},
    "muse_spark": {"audio_config": {"out_hidden_size": HIDDEN}},
}
# For each key that shapes a router, a value that is nobody's default.
CHANGES = {
    "routed_scaling_factor route_scale router_scaling_factor": 1.7,
    "moe_routed_scaling_factor moe_router_scaling_factor": 1.7,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "scoring_func": "sigmoid",
    "expert_selection_fn": "sigmoid",
    "moe_norm_min": 0.9,
    "moe_normalize_expert_weights": None,
    "use_expert_bias": False,
    "router_jitter_noise": 0.3,
    "expert_capacity": 2,
    "zero_expert_num": 8,
    "norm_topk_prob": "the opposite",
}
ROUTER_KEYS = {*" ".join(CHANGES).split(), "moe_renormalize", "num_expert_group"}
LAYER_KEYS = {"mlp_layer_types", "first_k_dense_replace", "mlp_only_layers", "num_dense_layers"}


def by_key(table):
    return {key: value for keys, value in table.items() for key in keys.split()}


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def config_class(family):
    name = {"inkling": "inkling_mm_model", "nllb_moe": "nllb-moe"}.get(family, family)
    return transformers.CONFIG_MAPPING[name]


def tiny_config(family, is_changed):
    """The whole model's config, and its language model's."""
    values = by_key(SIZES) | NEEDS.get(family, {})
    if is_changed:
        source = inspect.getsource(modeling(family))
        values |= {k: v for k, v in by_key(CHANGES).items() if re.search(rf"config\.{k}\b", source)}

    def options(kind):
        for key in ("thinker_config", "text_config"):
            if key in kind.sub_configs:
                inner = kind.sub_configs[key]
                if inner is transformers.AutoConfig:
                    inner = type(getattr(kind(), key))
                return {key: options(inner)} | TOWERS.get(family, {})
        chosen = {key: value for key, value in values.items() if key in kind.__dataclass_fields__}
        if "norm_topk_prob" in chosen:
            chosen["norm_topk_prob"] = not kind.norm_topk_prob
        if "ffn_config" in kind.sub_configs:
            chosen["ffn_config"] = options(kind.sub_configs["ffn_config"])
            chosen["attn_config"] = {"rope_theta": 1e4}
        return chosen

    config = config_class(family)(**options(config_class(family)))
    text = getattr(config, "thinker_config", config)
    return config, getattr(text, "text_config", text)


def model_without_weights(family, config):
    kind = next(
        kind
        for name, kind in vars(modeling(family)).items()
        if re.fullmatch(r"\w+(?<!PreTrained)Model", name)
        and getattr(kind, "config_class", None) is type(config)
    )
    with torch.device("meta"):
        return kind(config)


def blocks_by_layer(family, config):
    """The modules that hold a router and its experts, with no weights yet and no second stack."""
    model = model_without_weights(family, config)
    blocks = {}
    for path, module in getattr(model, "encoder", model).named_modules():
        if hasattr(module, "experts") or type(module).__name__ == "JetMoeMoE":
            blocks.setdefault(int(re.search(r"\.(\d+)", path)[1]), module)
    return blocks


class Logits(TorchFunctionMode):
    """Keeps the first product that has a column for each expert."""

    def __init__(self, columns):
        super().__init__()
        self.columns, self.value = columns, None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_product = function is torch.nn.functional.linear
        if self.value is None and is_product and result.shape[-1] == self.columns:
            self.value = result.reshape(TOKENS, -1).clone()
        return result


def spread(ids, weights, columns):
    """[tokens, experts], with 0 for the experts that were not chosen."""
    ids, weights = ids.reshape(TOKENS, -1).long(), weights.reshape(TOKENS, -1).float()
    return torch.zeros(TOKENS, columns + 1).scatter(1, ids % (columns + 1), weights)[:, :columns]


def weights_in_transformers(family, block, hidden, columns):
    match family:
        case "gemma4" | "diffusion_gemma" | "longcat_flash":
            _, weights, ids = block.router(hidden[0])
            return spread(ids, weights, columns)
        case "llama4":
            return block.router(hidden[0])[0]
        case "jetmoe":
            _, tokens, weights, counts, _ = block.router(hidden[0])
            ids = torch.arange(columns).repeat_interleave(torch.tensor(counts))
            return torch.zeros(TOKENS, columns).index_put((tokens, ids), weights)

    seen = []

    def experts(rows, ids, weights):
        seen.append((ids, weights))
        return torch.ones_like(rows)

    block.experts.forward = experts
    output = block(hidden)
    [(ids, weights)] = seen
    if family == "switch_transformers":
        return (ids.reshape(TOKENS, -1) * weights.reshape(TOKENS, 1)).float()
    # Some blocks scale the experts' sum instead of the weights. These two transform it further.
    output = output[0] if isinstance(output, tuple) else output
    gain = 1 if family in ("axk1", "muse_spark") else output.mean()
    return spread(ids, weights, columns) * gain


def randomized(block):
    """Fills the block, with shared experts of 0, and returns what `moeity route` needs of it."""
    inputs = {}
    for name, tensor in block.to_empty(device="cpu").eval().state_dict().items():
        if "shared" in name or not tensor.is_floating_point():
            tensor.zero_()
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            inputs["bias"] = tensor.uniform_(0, 0.3).flatten()
        elif name.endswith("per_expert_scale"):
            inputs["per_expert_scale"] = tensor.uniform_(0.5, 2)
        else:
            tensor.normal_(std=1 if tensor.dim() == 1 else HIDDEN**-0.5)
    return inputs


def without(config, keys):
    return {
        key: without(value, keys) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in keys
    }


def moeity(arguments, directory):
    command = ["moeity", *arguments.split()]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


ROUTE = "route --config config.json --input in --output out --backend cpu"


def planned_layers(config, loaded, directory):
    """The layers that `moeity plan` takes to have experts. It refuses load in any other."""
    (directory / "config.json").write_text(json.dumps(config))
    load = {"logical_count": [[int(layer in loaded)] * EXPERTS for layer in range(LAYERS)]}
    (directory / "load.json").write_text(json.dumps(load))
    options = f"--config config.json --ranks 1 --slots {EXPERTS} --format trtllm --output plan"
    result = moeity(f"plan load.json {options}", directory)
    assert result.returncode == 0, result.stderr
    return [int(row) for row in re.findall(r"^  (\d+):", (directory / "plan").read_text(), re.M)]


def test_at_least_70_families_are_routed():
    assert len(ROUTED) >= 70


@pytest.mark.parametrize("is_changed", [False, True], ids=["defaults", "changed"])
@pytest.mark.parametrize("family", ROUTED)
@torch.no_grad()
def test_a_family_routes_as_in_transformers(family, is_changed, tmp_path):
    config, text = tiny_config(family, is_changed)
    blocks = blocks_by_layer(family, text)
    block = blocks[max(blocks)]
    inputs = randomized(block)
    columns = EXPERTS + getattr(text, "zero_expert_num", 0)
    with Logits(columns) as logits:
        expected = weights_in_transformers(family, block, torch.randn(1, TOKENS, HIDDEN), columns)
    inputs["logits"] = logits.value * (text.output_multiplier if family == "muse_spark" else 1)

    saved = json.loads(config.to_json_string())
    saved = saved if is_changed else without(saved, ROUTER_KEYS)
    (tmp_path / "config.json").write_text(json.dumps(saved))
    save_file(inputs, tmp_path / "in")
    # It warns of a bias or of scales that the family should not have, or should.
    result = moeity(ROUTE, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    routes = load_file(tmp_path / "out")
    ours = spread(routes["ids"], routes["weights"], columns)
    assert torch.equal(ours != 0, expected != 0)
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)
    if not is_changed:
        saved = without(saved, ROUTER_KEYS | LAYER_KEYS - {*NEEDS.get(family, ())})
        assert planned_layers(saved, blocks, tmp_path) == sorted(blocks)


@pytest.mark.parametrize("family", UNROUTED)
def test_the_other_families_are_refused_with_the_reason(family, tmp_path):
    config_class(family)().save_pretrained(tmp_path)
    save_file({"logits": torch.zeros(1, 1)}, tmp_path / "in")
    assert "cannot be routed: its router" in moeity(ROUTE, tmp_path).stderr
