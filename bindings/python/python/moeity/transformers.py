"""Swapping the MoE blocks of a transformers model for ours."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from ._native import ExchangeSpec, GatedMlp, Layer, Profiler, Recorder, Spec
from .distributed import _together, connect

__all__ = ["MODEL_TYPES", "Swapped", "swap_moe_blocks"]

MODEL_TYPES = (
    "deepseek_v3",
    "glm4_moe",
    "granitemoe",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
)
"""The models whose blocks can be swapped."""


@dataclass(kw_only=True)
class Swapped:
    """What a model's blocks share. The recorder is stopped until it is started."""

    layer: Layer
    recorder: Recorder
    profiler: Profiler | None = None
    """Set it to time each block's stages."""


class _Block(nn.Module):
    """Keeps the old block's children, so that the model's parameters keep their names."""

    def __init__(self, old: nn.Module, number: int, swapped: Swapped, first: _Block | None) -> None:
        super().__init__()
        for name, child in old.named_children():
            self.add_module(name, child)
        self._number, self._swapped = number, swapped
        self._first = [first or self]  # in a list, or it would become a child
        self._address: int | None = None

    def _bind(self) -> None:
        """Takes the weights where they are now, since `to` may have replaced them."""
        parts: dict[str, Any] = dict(self.named_children())
        gate_up, down = parts["experts"].gate_up_proj.detach(), parts["experts"].down_proj.detach()
        if self._address == gate_up.data_ptr():
            return
        first, (gate, up) = self._first[0], gate_up.chunk(2, dim=1)
        sibling = None if first is self or first._address is None else first._routed
        self._routed: GatedMlp = GatedMlp(gate, up, down, sibling=sibling)
        router = parts.get("gate") or parts["router"]
        self._gate = router.weight.detach()
        self._options = {"bias": getattr(router, "e_score_correction_bias", None)}
        shared = parts.get("shared_experts") or parts.get("shared_expert")
        if shared is not None and shared.gate_proj.weight.numel() > 0:
            linears = shared.gate_proj, shared.up_proj, shared.down_proj
            gate, up, down = ([linear.weight.detach()] for linear in linears)
            self._options["shared"] = GatedMlp(gate, up, down, sibling=self._routed)
            if "shared_expert_gate" in parts:
                self._options["shared_gate"] = parts["shared_expert_gate"].weight.detach()
        self._address = gate_up.data_ptr()

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self._bind()
        swapped, options = self._swapped, dict[str, Any](self._options)
        output: torch.Tensor = swapped.layer.forward(
            hidden_states.contiguous(),
            self._gate,
            self._routed,
            layer=self._number,
            record=swapped.recorder.layer(self._number),
            profiler=swapped.profiler,
            **options,
        )
        return output


def _find_blocks(model: Any) -> list[tuple[int, nn.Module, str]]:
    """Each MoE block's layer number, its layer, and its name there."""
    config = model.config
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"`model` is a {config.model_type}, not one of {', '.join(MODEL_TYPES)}")
    if config.hidden_act != "silu":
        raise ValueError(f"`model` has the activation {config.hidden_act}, not silu")
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError("`model` is quantised")
    found = []
    for number, layer in enumerate(model.base_model.layers):
        for name, block in layer.named_children():
            if isinstance(block, _Block):
                raise ValueError("`model` has had its blocks swapped already")
            if hasattr(getattr(block, "experts", None), "gate_up_proj"):
                found.append((number, layer, name))
    if not found:
        raise ValueError("`model` has no MoE blocks with fused experts, as transformers 5 makes")
    return found


def swap_moe_blocks(
    model: nn.Module, group: ProcessGroup | None = None, *, max_tokens: int = 2048, **options: Any
) -> Swapped:
    """Makes every MoE block of a loaded model run on moeity, over the same weights.

    The model must be on its device already.

    With a `group`, each process keeps only its share of the experts and has tokens of its own:
    up to `max_tokens` a call, in as many calls as the others. `options` go to its `ExchangeSpec`.
    """
    loaded: Any = model
    blocks, layers = _find_blocks(loaded), len(loaded.base_model.layers)
    spec = Spec.from_json(loaded.config.to_json_string(use_diff=False))
    all_experts = [getattr(layer, name).experts for _, layer, name in blocks]
    like = all_experts[0].down_proj
    if any(experts.down_proj.device != like.device for experts in all_experts):
        raise ValueError("`model` has MoE blocks on several devices; use a process for each")

    if group is None:
        if options:
            raise TypeError(f"`{next(iter(options))}` needs a group")
        swapped = Swapped(
            layer=Layer(spec, max_tokens=max_tokens),
            recorder=Recorder(spec, layers, device=like.device),
        )
    else:
        if group.size() > spec.experts:
            raise ValueError(f"`group` has {group.size()} ranks for {spec.experts} experts")
        sizes = ExchangeSpec(spec, group.size(), max_tokens, like.shape[1], like.dtype, **options)
        exchange, own = connect(sizes, group, like.device), sizes.experts_of(group.rank())
        swapped = Swapped(
            layer=Layer.parallel(exchange), recorder=Recorder.for_exchange(exchange, layers)
        )
        for weights in (it for experts in all_experts for it in experts.parameters()):
            weights.data = weights.data[own.start : own.stop].clone()

    def swap() -> None:
        first = None
        for number, layer, name in blocks:
            block = _Block(getattr(layer, name), number, swapped, first)
            block._bind()
            layer.add_module(name, block)
            first = first or block

    if group is None:
        swap()
    else:
        # No rank may begin a step while another still allocates, which can wait for its card.
        _together(swap, group)
    return swapped
