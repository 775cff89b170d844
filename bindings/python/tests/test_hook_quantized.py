"""Quantised checkpoints through the hook, against the plain model with their weights expanded."""

import json

import pytest
import torch
from moeity.transformers import swap_moe_blocks
from safetensors.torch import load_file, save_file
from test_transformers import PROMPTS, assert_same_logits
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
BLOCK = 32
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 16,
    "initializer_range": 0.1,
}


def fp8(name, weight):
    """A tensor's quantised parts, and their value."""
    if not name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
        return {name: weight}, weight
    rows, cols = (torch.arange(size) // BLOCK for size in weight.shape)
    scales = torch.rand(rows[-1] + 1, cols[-1] + 1) / 100 + 0.002
    each = scales[rows][:, cols]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, codes.float() * each


def fp8_by_tensor(name, weight):
    if ".experts." not in name:
        return {name: weight}, weight
    scale = torch.rand(1, 1) / 100 + 0.002
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scale}, codes.float() * scale


def fp8_but_for_experts(name, weight):
    return ({name: weight}, weight) if ".experts." in name else fp8(name, weight)


def mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        weight = torch.randn_like(weight) if name.endswith("proj_bias") else weight
        return {name: weight}, weight
    shape = len(weight), weight.shape[2], weight.shape[1] // BLOCK
    blocks = torch.randint(256, (*shape, BLOCK // 2), dtype=torch.uint8)
    scales = torch.randint(121, 125, shape, dtype=torch.uint8)
    value = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, value


FP8 = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
FLOATS = ["lm_head", *(f"model.layers.{layer}.mlp.experts" for layer in range(2))]
BY_TENSOR = {"weight_block_size": None, "modules_to_not_convert": ["lm_head", ".*self_attn.*"]}
CASES = {
    "fp8_by_tensor": ("mixtral", fp8_by_tensor, FP8 | BY_TENSOR, 1),
    "fp8": ("mixtral", fp8, FP8, 1),
    "float_experts": ("mixtral", fp8_but_for_experts, FP8 | {"modules_to_not_convert": FLOATS}, 4),
    "mxfp4": ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}, 0.5),
}


def write(case, folder, **sizes):
    """Writes the checkpoint, and returns the plain model."""
    family, quantize, quantization, _ = CASES[case]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | sizes))
    model.save_pretrained(folder / "plain")
    stored, expanded = {}, {}
    for name, weight in load_file(folder / "plain" / "model.safetensors").items():
        parts, expanded[name] = quantize(name, weight)
        stored |= parts
    save_file(expanded, folder / "plain" / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "plain" / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return load(folder / "plain", "eager")


def load(folder, experts="moeity", dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation=experts)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_experts_stay_as_they_are_stored(case, tmp_path):
    plain, model = write(case, tmp_path), load(tmp_path)
    assert_same_logits(model, plain)
    ours, theirs = (it.model.layers[0].mlp.experts for it in (model, plain))
    bytes_a_weight = sum(it.nbytes for it in ours.parameters()) / (3 * theirs.down_proj.numel())
    assert CASES[case][3] <= bytes_a_weight < CASES[case][3] + 0.15
    swap_moe_blocks(model)
    assert_same_logits(model, plain)

    error = load(tmp_path, dtype=torch.bfloat16)(PROMPTS).logits - plain(PROMPTS).logits
    assert error.abs().median() < 0.05 * plain(PROMPTS).logits.std()


@torch.no_grad()
def test_a_block_that_straddles_gate_and_up_is_refused(tmp_path):
    # Apart or joined, the two have four blocks of rows.
    write("fp8", tmp_path, intermediate_size=56)
    with pytest.raises(ValueError, match="intermediate size, 56, is not a multiple"):
        load(tmp_path)(PROMPTS)


def test_a_quantised_model_is_saved_as_it_was_loaded_or_not_at_all(tmp_path):
    plain = write("mxfp4", tmp_path)
    load(tmp_path).save_pretrained(tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), plain)

    write("fp8", tmp_path)
    with pytest.raises(ValueError, match="not serializable"):
        load(tmp_path).save_pretrained(tmp_path / "expanded")
