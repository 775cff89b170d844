"""Running experts on stacked PyTorch weights that may be replaced between calls."""

from __future__ import annotations

from collections.abc import Sequence
from threading import RLock
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from ._native import GatedMlp, Layer, Spec

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "f16"}


class Form(NamedTuple):
    """What the weights do not say of themselves."""

    gate: str = "concatenated"
    activation: str = "silu"
    constants: tuple[float, ...] = ()
    is_transposed: bool = False
    block: tuple[int, ...] = ()
    """The rows and columns of an FP8 scale. Without them, it is for a matrix or a channel."""
    was_joined: bool = False
    """Whether gate and up may have been quantised apart, and then joined, with their scales."""


def is_quantized(values: Tensor) -> bool:
    return values.element_size() == 1


def refuse_gradients(*tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(it.requires_grad for it in tensors):
        raise RuntimeError(
            "an input or a weight needs gradients, but moeity is for inference: "
            "use torch.inference_mode()"
        )


def _evident_block(values: Tensor, scales: Tensor, matrices: int) -> list[int]:
    """Other shapes of scales fit several blocks, since the last block may be partial."""
    if values.ndim == scales.ndim == 3:
        (_, rows, cols), (_, down, across) = values.shape, scales.shape
        if down in (1, matrices, rows) and across == 1:
            return [-(-rows // max(down, 1)), cols]
    raise ValueError(
        f"FP8 scales of shape {tuple(scales.shape)} are not one for each matrix or channel of "
        f"{tuple(values.shape)}; they need three dimensions, and blocks need `scale_block`"
    )


def _fp8_blocks(
    values: Sequence[Tensor], scales: Sequence[Tensor], form: Form
) -> list[Sequence[int]]:
    if not form.block:
        matrices = 2 if form.was_joined else 1, 1
        return [_evident_block(*it) for it in zip(values, scales, matrices, strict=True)]
    # The up projection's blocks would start anew at its first row, and no shape need show that.
    if form.was_joined and (size := values[0].shape[1] // 2) % form.block[0]:
        raise ValueError(
            f"the FP8 experts' intermediate size, {size}, is not a multiple of the "
            f"{form.block[0]} rows of a block; use another experts_implementation"
        )
    return [form.block, form.block]


def _codes_as_bytes(codes: Tensor) -> Tensor:
    if codes.dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"MXFP4 weights must be uint8 or int8, not {codes.dtype}")
    return codes.view(torch.uint8).flatten(2)


def _exponents_as_bytes(scales: Tensor) -> Tensor:
    # By name, because PyTorch has this type only from 2.7 on.
    return scales.view(torch.uint8) if str(scales.dtype) == "torch.float8_e8m0fnu" else scales


def borrow(
    tensors: Sequence[Tensor], form: Form, dtype: torch.dtype, sibling: GatedMlp | None = None
) -> GatedMlp:
    """Experts for rows of `dtype`.

    `tensors` are in pairs, for the first product and the second: the values, their scales if they
    are quantised, and perhaps the biases.
    """
    values, rest = tensors[:2], tensors[2:]
    scales, blocks, stored = None, None, "transposed" if form.is_transposed else "float"
    if is_quantized(values[0]):
        if form.is_transposed or not rest:
            raise ValueError("quantised weights need scales, and cannot be transposed")
        scales, rest = [_exponents_as_bytes(it) for it in rest[:2]], rest[2:]
        if values[0].is_floating_point():
            stored, blocks = "fp8", _fp8_blocks(values, scales, form)
        else:
            stored, values = "mxfp4", [_codes_as_bytes(it) for it in values]
    precision = _PRECISIONS.get(dtype, "f32")
    computed = form.activation, form.constants, precision
    return GatedMlp._stacked(
        values, scales, rest or None, form.gate, stored, blocks, *computed, sibling
    )


class Workspace:
    """The scratch of blocks that take turns. Its users hold `lock`."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.bindings: WeakSet[Binding] = WeakSet()
        self._layers: dict[tuple[object, ...], Layer] = {}

    def layer(self, experts: int, hidden: Tensor, ids: Tensor) -> Layer:
        top_k = ids.shape[-1]
        key = experts, top_k, hidden.device, hidden.dtype, hidden.shape[-1]
        if key not in self._layers:
            self._layers[key] = Layer(Spec(experts, top_k))
        return self._layers[key]


class Binding:
    """One block's `GatedMlp`, which is made again when its tensors are others."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._aliases: list[Tensor] = []
        self._key: object = None

    def over(self, tensors: Sequence[Tensor], form: Form, dtype: torch.dtype) -> GatedMlp:
        key = form, dtype, [it.dtype for it in tensors]
        if key == self._key and all(map(Tensor.is_set_to, tensors, self._aliases)):
            return self._mlp
        # An alias keeps the memory but not the tensor, whose end can then be seen.
        aliases, device = [it.data for it in tensors], tensors[0].device
        others = (it for it in self.workspace.bindings if it._aliases[0].device == device)
        sibling = next((it._mlp for it in others), None)
        self._mlp: GatedMlp = borrow(aliases, form, dtype, sibling)
        self._aliases, self._key = aliases, key
        self.workspace.bindings.add(self)
        return self._mlp
