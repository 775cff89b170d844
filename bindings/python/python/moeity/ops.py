"""The stages and the experts as PyTorch custom ops, for `torch.compile` and `torch.export`.

Importing this registers `torch.ops.moeity`. They are for inference, and change no argument.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar
from weakref import finalize

import torch
from torch import Tensor

from ._native import Layout, Moe, Spec
from ._stacked import Binding, Form, Workspace, refuse_gradients

__all__: list[str] = []

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WORKSPACE = Workspace()
# By the identity of a block's `down`, for as long as that lives.
_BINDINGS: dict[int, Binding] = {}


def _op(name: str, fake: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Like `torch.library.custom_op`, without the Python that it runs in every call."""

    def register(function: _Function) -> _Function:
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"moeity::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(f"moeity::{name}", "default", function)
        torch.library.register_fake(f"moeity::{name}", fake)
        return function

    return register


@cache
def _stages(
    experts: int,
    top_k: int,
    score: Any = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    groups: Any = None,
) -> Moe:
    """It is kept for ever, since a graph may have captured its memory."""
    return Moe(
        Spec(experts, top_k, score=score, renormalize=renormalize, scale=scale, groups=groups)
    )


@cache
def _layout(block: int) -> Layout:
    return Layout.contiguous(block)


def _rows(assignments: Any, experts: int, block: int) -> Any:
    """`Layout.rows`, for sizes that may be symbols."""
    if block < 1:
        raise ValueError(f"`block` is {block}, not a positive number")
    in_use = torch.sym_min(assignments, experts)  # type: ignore[no-untyped-call]
    return (assignments + in_use * (block - 1)) // block * block


def _fake_route(logits: Tensor, top_k: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    ids = logits.new_empty((*logits.shape[:-1], top_k), dtype=torch.int32)
    return ids, torch.empty_like(ids, dtype=torch.float32)


@_op("route", _fake_route)
def _route(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    score: str = "softmax",
    renormalize: bool = False,
    scale: float = 1.0,
    groups: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    kept = None if groups is None else tuple(groups)
    moe = _stages(logits.shape[-1], top_k, score, renormalize, scale, kept)
    return moe.route(logits.contiguous(), bias=bias)


def _fake_sort(ids: Tensor, experts: int, block: int = 1) -> tuple[Tensor, ...]:
    shapes = ids.shape, [experts], [experts + 1], [_rows(ids.numel(), experts, block)]
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


@_op("sort", _fake_sort)
def _sort(ids: Tensor, experts: int, block: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    moe, names = _stages(experts, ids.shape[-1]), ("positions", "counts", "offsets", "row_experts")
    index = moe.sort(ids.contiguous(), _layout(block), outputs=names)
    return index["positions"], index["counts"], index["offsets"], index["row_experts"]


def _fake_permute(hidden: Tensor, positions: Tensor, experts: int, block: int = 1) -> Tensor:
    return hidden.new_empty((_rows(positions.numel(), experts, block), hidden.shape[-1]))


@_op("permute", _fake_permute)
def _permute(hidden: Tensor, positions: Tensor, experts: int, block: int = 1) -> Tensor:
    moe = _stages(experts, positions.shape[-1])
    # An op's result depends only on its arguments, so the padding has a value.
    rows = _fake_permute(hidden, positions, experts, block).zero_()
    moe.permute(hidden.contiguous(), positions.contiguous(), _layout(block), out=rows)
    return rows


def _fake_combine(rows: Tensor, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    return rows.new_empty((*ids.shape[:-1], rows.shape[-1]))


@_op("combine", _fake_combine)
def _combine(rows: Tensor, ids: Tensor, weights: Tensor, positions: Tensor, experts: int) -> Tensor:
    routes = ids.contiguous(), weights.float().contiguous(), positions.contiguous()
    output: Tensor = _stages(experts, ids.shape[-1]).combine(rows.contiguous(), *routes)
    return output


def _pair(name: str, first: Tensor | None, second: Tensor | None) -> list[Tensor]:
    pair = [it for it in (first, second) if it is not None]
    if len(pair) == 1:
        raise ValueError(f"`up_{name}` and `down_{name}` go together")
    return pair


@_op("experts", lambda hidden, *_, **__: hidden.new_empty(hidden.shape))
def _experts(
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: str = "concatenated",
    activation: str = "silu",
    constants: Sequence[float] | None = None,
    transposed: bool = False,
    scale_block: Sequence[int] | None = None,
) -> Tensor:
    if (up_scales is not None) != (up.element_size() == 1):
        raise ValueError("`up_scales` must be given if and only if `up` is quantised")
    tensors = [
        up,
        down,
        *_pair("scales", up_scales, down_scales),
        *_pair("bias", up_bias, down_bias),
    ]
    refuse_gradients(*tensors)
    form = Form(gate, activation, tuple(constants or ()), transposed, tuple(scale_block or ()))
    routes = ids.contiguous(), weights.float().contiguous()
    with _WORKSPACE.lock:
        if (binding := _BINDINGS.get(id(down))) is None:
            binding = _BINDINGS[id(down)] = Binding(_WORKSPACE)
            finalize(down, _BINDINGS.pop, id(down))
        mlp = binding.over(tensors, form, hidden.dtype)
        layer = _WORKSPACE.layer(up.shape[0], hidden, ids)
        output: Tensor = layer.forward(hidden.contiguous(), routes, mlp)
    return output
