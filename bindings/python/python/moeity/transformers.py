"""Running the experts of a transformers model on ours.

Importing this registers `experts_implementation="moeity"`. `swap_moe_blocks` sets that for good,
and adds a recorder, a profiler and expert parallelism.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from copy import deepcopy
from os import PathLike
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from ._native import Layer, Recorder, Spec
from ._transformers.hook import NAME, PLACE, block_of, tensors_of
from ._transformers.parallel import ParallelStack
from ._transformers.shares import Share, count_experts, first_experts, keep_share
from ._transformers.stack import Stack, Swapped
from ._transformers.versions import register, shortfall
from .distributed import _together

__all__ = ["MODEL_TYPES", "Swapped", "load_parallel", "swap_moe_blocks"]

_FAMILIES = """
    afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3
    deepseek_v32 deepseek_v4 diffusion_gemma dots1 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe
    exaone_moe flex_olmo flint gemma4 glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa
    gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3
    hy_v4 hy_v4_vl inkling inkling2 inkling2_loop jamba kimi_linear kolibri1 kolibri1_1 laguna
    lara_mini lfm2_moe longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2
    minimax_m3_vl mistral4 mistral_large4 mixtral muse_spark nemotron_h olmoe
    openai_privacy_filter phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe
    qwen3_vl_moe qwen4_exp qwen4_moe solar_open step3p7 unlimited_ocr zaya
"""
MODEL_TYPES = tuple(_FAMILIES.split())
"""The families that are tested. Any other whose experts use transformers' hook is taken too."""

register()

_TOP_K_KEYS = "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k"
# What the hook has set on a module since transformers 5.0.
_MARKS = {"config", "has_bias", "is_transposed"}


def _hooked_modules(model: Any) -> dict[str, Any]:
    found = {path: it for path, it in model.named_modules() if vars(it).keys() >= _MARKS}
    if not found:
        hint = f"; for some families that {reason}" if (reason := shortfall()) else ""
        raise ValueError(f"`model` has no MoE blocks whose experts use transformers' hook{hint}")
    if any(PLACE in vars(module) for module in found.values()):
        raise ValueError("`model` has had its blocks swapped already")
    return found


def _language_stack(model: Any, hooked: dict[str, Any]) -> tuple[Any, int, dict[int, Any]]:
    """The module that runs the language model's layers, their number, and each one's experts."""
    text = model.config.get_text_config()
    paths = [path for path, module in hooked.items() if module.config is text] or list(hooked)
    places = [place for path in paths if (place := re.match(r"(.*?)\.(\d+)\..*", path))]
    if not places:
        raise ValueError("`model` has no list of layers with MoE blocks")
    list_path, modules = places[0][1], dict[int, Any]()
    for place in (it for it in places if it[1] == list_path):
        modules.setdefault(int(place[2]), hooked[place[0]])
    parts = list_path.split(".")
    owners = [model.get_submodule(".".join(parts[:end])) for end in reversed(range(len(parts)))]
    decoder = next((it for it in owners if isinstance(it, PreTrainedModel)), model)
    return decoder, len(model.get_submodule(list_path)), modules


def _spec_of(module: Any) -> Spec:
    """With the model's router if we know it, since a plan needs its groups."""
    config, experts = module.config, count_experts(module)
    try:
        return Spec.from_json(config.to_json_string(use_diff=False))
    except ValueError:
        for key in _TOP_K_KEYS:
            if isinstance(top_k := getattr(config, key, None), int):
                return Spec(experts, top_k)
        raise


def swap_moe_blocks(
    model: nn.Module, group: ProcessGroup | None = None, *, max_tokens: int = 2048, **options: Any
) -> Swapped:
    """Makes the routed experts of a loaded model run on moeity, over the same weights.

    The model must be on its device already.

    With a `group`, each process keeps only its share of the experts and has tokens of its own,
    which it sends `max_tokens` at a time. Each calls the model, or its `generate`, as often as the
    others. `options` go to the `ExchangeSpec`. With `expert_slots` among them, the ranks together
    have room for that many experts in each layer, and can `rebalance`.
    """
    if group is None and options:
        raise TypeError(f"`{next(iter(options))}` needs a group")

    def inspect() -> tuple[dict[str, Any], Any, int, dict[int, Any]]:
        hooked = _hooked_modules(model)
        decoder, layers, modules = _language_stack(model, hooked)
        if len({tensors_of(it)[0].device for it in modules.values()}) > 1:
            raise ValueError("`model` has MoE blocks on several devices; use a process for each")
        if any(getattr(it, "_is_expert_parallel", False) for it in modules.values()):
            raise ValueError("`model` uses transformers' own expert parallelism")
        # Whatever cannot run is refused before the model is changed.
        for module in hooked.values():
            block_of(module).experts(tensors_of(module), decoder.dtype)
        return hooked, decoder, layers, modules

    hooked, decoder, layers, modules = inspect() if group is None else _together(inspect, group)
    first = next(iter(modules.values()))
    spec = _spec_of(first)
    if group is None:
        recorder = Recorder(spec, layers, device=tensors_of(first)[0].device)
        swapped = Swapped(layer=Layer(spec, max_tokens=max_tokens), recorder=recorder)
        stack = Stack(swapped, list(modules))
    else:
        stack = ParallelStack(modules, layers, spec, decoder.dtype, group, max_tokens, options)
        stack.shard(model, group)

    # Other models may have been built from the same config.
    configs = deepcopy([module.config for module in hooked.values()])
    for module, config in zip(hooked.values(), configs, strict=True):
        module.config, config._experts_implementation = config, NAME
    blocks = {
        module: model.get_submodule(path.rpartition(".")[0]) for path, module in hooked.items()
    }
    for number, module in modules.items():
        setattr(module, PLACE, (stack, number))
        stack.watch_block(blocks[module], number)
    stack.watch(decoder)
    return stack.swapped


def load_parallel(
    model_class: Any,
    name: str | PathLike[str],
    group: ProcessGroup,
    *,
    expert_slots: int | None = None,
    max_tokens: int = 2048,
    exchange: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> tuple[Any, Swapped]:
    """Loads a model and swaps its blocks for `group`, but reads only this rank's experts.

    `arguments` go to `model_class.from_pretrained`, and those in `exchange` to the `ExchangeSpec`.
    """
    if reason := shortfall():
        raise ImportError(f"load_parallel {reason}; use from_pretrained and swap_moe_blocks")
    from ._transformers.loading import reading_shares

    options = {"expert_slots": expert_slots, **(exchange or {})}

    def cut(model: Any) -> dict[str, Share]:
        hooked, shares = _hooked_modules(model), dict[str, Share]()
        ours = _language_stack(model, hooked)[2].values()
        for path, module in (it for it in hooked.items() if it[1] in ours):
            ids = first_experts(count_experts(module), group.size(), options["expert_slots"])
            share = keep_share(module, ids[group.rank()])
            shares |= {f"{path}.{name}": share for name in share.names}
        return shares

    def load() -> Any:
        with reading_shares(cut):
            return model_class.from_pretrained(name, experts_implementation=NAME, **arguments)

    model = _together(load, group)
    return model, swap_moe_blocks(model, group, max_tokens=max_tokens, **options)
