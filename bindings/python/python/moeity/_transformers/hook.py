"""The function that transformers calls for a block's routed experts, eager or compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor

from .._arrays import Batch
from .._native import GatedMlp
from .._stacked import Binding, Workspace, is_quantized, refuse_gradients
from .activation import recognize, settings

NAME = "moeity"
PLACE = "_moeity_place"
"""The attribute of a swapped module that has its `Stack` and its layer's number."""

# Kept beside the modules, so that a model can be copied and pickled.
_BLOCKS: WeakKeyDictionary[Any, Block] = WeakKeyDictionary()
_BY_HANDLE: WeakValueDictionary[int, Block] = WeakValueDictionary()
_BY_CONFIG: WeakValueDictionary[int, Workspace] = WeakValueDictionary()
_HANDLES = count()


def tensors_of(module: Any) -> list[Tensor]:
    """The module's weights as they are now, in the order that `borrow` takes."""
    up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    if "down_proj_blocks" in module._parameters:
        names = [f"{up}_blocks", "down_proj_blocks", f"{up}_scales", "down_proj_scales"]
    elif "down_proj_scale_inv" in module._parameters and is_quantized(module.down_proj):
        names = [up, "down_proj", f"{up}_scale_inv", "down_proj_scale_inv"]
    else:
        names = [up, "down_proj"]
    if module.has_bias:
        names += [f"{up}_bias", "down_proj_bias"]
    return [getattr(module, name) for name in names]


def _normalized(module: Any, mlp: GatedMlp, batch: Batch) -> Tensor:
    rows = mlp(batch.input, batch.counts, batch.offsets)
    normalized: Tensor = module._apply_post_expert_norm(rows, batch.row_experts.clamp(min=0))
    return normalized


class Block:
    """What we keep for one experts module."""

    def __init__(self, module: Any) -> None:
        self.module, self.handle = ref(module), next(_HANDLES)
        self._binding = Binding(_BY_CONFIG.setdefault(id(module.config), Workspace()))
        self._settings: list[object] = []

    def experts(
        self, tensors: Sequence[Tensor], dtype: torch.dtype
    ) -> GatedMlp | Callable[[Batch], Tensor]:
        module: Any = self.module()
        if (present := settings(module)) != self._settings:
            self._form, self._settings = recognize(module), present
        mlp = self._binding.over(tensors, self._form, dtype)
        has_norm = getattr(module, "has_post_expert_norm", False)
        return partial(_normalized, module, mlp) if has_norm else mlp

    def run(
        self,
        hidden: Tensor,
        ids: Tensor,
        weights: Tensor,
        tensors: list[Tensor],
        kind: Any,
        padding: Tensor | None,
    ) -> Tensor:
        hidden, routes = hidden.contiguous(), (ids.contiguous(), weights.float().contiguous())
        workspace, place = self._binding.workspace, vars(self.module()).get(PLACE)
        with workspace.lock:
            experts = self.experts(tensors, hidden.dtype)
            if place is None:
                layer = workspace.layer(tensors[0].shape[0], hidden, ids)
                output: Tensor = layer.forward(hidden, routes, experts)
            else:
                output = place[0].forward(place[1], hidden, routes, experts, kind, padding)
        return output


def block_of(module: Any) -> Block:
    block = _BLOCKS.get(module)
    if block is None:
        block = _BLOCKS.setdefault(module, Block(module))
        _BY_HANDLE[block.handle] = block
    return block


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _handle_of(module: Any) -> int:
    """The compiler calls it while it traces, and keeps the graph for that module alone."""
    return block_of(module).handle


def _run_block(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: list[Tensor],
    handle: int,
    kind: Any,
    padding: Tensor | None = None,
) -> Tensor:
    if handle not in _BY_HANDLE:
        raise RuntimeError("this graph runs only while the model that it was traced from exists")
    return _BY_HANDLE[handle].run(hidden, ids, weights, tensors, kind, padding)


torch.library.define(
    "moeity::_block",
    "(Tensor hidden, Tensor ids, Tensor weights, Tensor[] tensors, int handle, str? kind,"
    " Tensor? padding=None) -> Tensor",
)
torch.library.impl("moeity::_block", "default", _run_block)
torch.library.register_fake("moeity::_block", lambda hidden, *_: hidden.new_empty(hidden.shape))


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's weighted sum of its experts' outputs."""
    ids, tensors, kind, padding = top_k_index, tensors_of(module), None, None
    refuse_gradients(hidden_states, top_k_weights, *tensors)
    if getattr(module, "_is_expert_parallel", False):
        # transformers' own expert parallelism marks another rank's experts so.
        ids = ids.masked_fill(ids >= module.num_experts, -1)
    if (place := module.__dict__.get(PLACE)) is not None:
        padding, kind = place[0].current.padding_of(ids), place[0].current.kind
    if torch.compiler.is_compiling():
        arguments = hidden_states, ids, top_k_weights, tensors, _handle_of(module), kind, padding
        output: Tensor = torch.ops.moeity._block(*arguments)
        return output
    return block_of(module).run(hidden_states, ids, top_k_weights, tensors, kind, padding)
