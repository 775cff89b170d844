"""Each family's whole block in transformers, under both its names there, against `moeity run`."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_families import HIDDEN, ROUTED, TOKENS, model_without_weights, moeity, tiny_config
from transformers.core_model_loading import revert_weight_conversion

REFUSED = {
    **dict.fromkeys(
        "axk1 diffusion_gemma ergo ernie4_5_vl_moe gemma4 jetmoe muse_spark".split(),
        "can be routed, but not run",
    ),
    **dict.fromkeys(["dbrx", "switch_transformers"], "has no layer"),
}


def last_block(family, config):
    """The model without weights, and its last block's parts by name, with random ones."""
    model = model_without_weights(family, config)
    modules = [(name, it) for name, it in model.named_modules() if hasattr(it, "experts")]
    name, block = modules[-1] if modules else ("layers.0.mlp", torch.nn.Identity())
    # Granite's shared expert is beside the block.
    shared = name.rsplit(".", 1)[0] + ".shared_mlp"
    parts = {name: block} | {key: it for key, it in model.named_modules() if key == shared}
    torch.manual_seed(0)
    for part in parts.values():
        for key, tensor in part.to_empty(device="cpu").eval().state_dict().items():
            if tensor.is_floating_point():
                # The experts' products are large enough to reach the clamps.
                tensor.normal_(std=0.3 if "expert" in key or tensor.dim() == 1 else HIDDEN**-0.5)
    return model, parts


@pytest.mark.parametrize("family", ROUTED)
@torch.no_grad()
def test_a_familys_block_runs_as_in_transformers_or_is_refused(family, tmp_path):
    config, text = tiny_config(family, is_changed=False)
    text._experts_implementation = "eager"
    model, parts = last_block(family, text)
    (tmp_path / "config.json").write_text(config.to_json_string())
    hidden = torch.randn(1, TOKENS, HIDDEN)
    save_file({"hidden": hidden[0]}, tmp_path / "in")
    layer = re.search(r"\.(\d+)", next(iter(parts)))[1]

    in_memory = {
        f"{name}.{key}": tensor
        for name, part in parts.items()
        for key, tensor in part.state_dict().items()
    }
    for tensors in [in_memory, revert_weight_conversion(model, dict(in_memory))]:
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, tmp_path / "model.safetensors")
        flags = f"--model . --layer {layer} --input in --output out --backend cpu --threads 1"
        result = moeity(f"run {flags}", tmp_path)
        if family in REFUSED:
            assert result.returncode == 2 and REFUSED[family] in result.stderr, result.stderr
            return
        assert (result.returncode, result.stderr) == (0, ""), sorted(tensors)[-8:]
        outputs = (part(hidden) for part in parts.values())
        expected = sum(it[0] if isinstance(it, tuple) else it for it in outputs).reshape(TOKENS, -1)
        errors = (load_file(tmp_path / "out")["output"] - expected).norm(dim=1)
        assert (errors / expected.norm(dim=1)).max() < 1e-4
