"""Setting up and rebalancing through a torch.distributed group. Tokens then travel without it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from . import _native
from ._native import (
    Endpoint,
    Exchange,
    ExchangeSpec,
    Rebalanced,
    Recorder,
    Recording,
    Replicas,
    nccl_id,
)

__all__ = ["connect", "merged", "rebalance"]

_T = TypeVar("_T")


def _gather(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _together(work: Callable[[], _T], group: dist.ProcessGroup | None) -> _T:
    """Does `work` on every rank. If it fails on one, all raise, and none is left waiting."""
    try:
        result = work()
    except Exception as error:
        _gather(str(error) or repr(error), group)
        raise
    for rank, message in enumerate(_gather(None, group)):
        if message is not None:
            raise RuntimeError(f"rank {rank} failed: {message}")
    return result


def connect(
    spec: ExchangeSpec,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
) -> Exchange:
    """Makes this rank's end of an exchange. All ranks of `group` call it together."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)

    def begin() -> Endpoint | bytes:
        if spec.ranks != ranks:
            raise ValueError(f"`spec` has {spec.ranks} ranks, but the group has {ranks}")
        return nccl_id(device or "cuda") if spec.is_collective else Endpoint(spec, rank, device)

    ours = _together(begin, group)
    if isinstance(ours, bytes):
        return Exchange.over_nccl(spec, rank, _gather(ours, group)[0], device or "cuda")
    Endpoint._try_links(spec, rank, device, lambda message: _gather(message, group))
    addresses = _gather(ours.address, group)
    return _together(lambda: ours.connect(addresses), group)


def merged(recording: Recording, group: dist.ProcessGroup | None = None) -> Recording:
    """All ranks' recordings as one, on every rank."""
    recordings: list[Recording] = _gather(recording, group)
    return reduce(Recording.merge, recordings)


def _all_to_all(ours: list[bytes], group: dist.ProcessGroup | None) -> list[bytes]:
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
    sent = torch.tensor([len(message) for message in ours], device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    joined = torch.from_numpy(np.frombuffer(bytearray().join(ours), np.uint8)).to(device)
    theirs = joined.new_empty(int(received.sum()))
    dist.all_to_all_single(theirs, joined, received.tolist(), sent.tolist(), group)
    return [message.numpy().tobytes() for message in torch.split(theirs.cpu(), received.tolist())]


def _slot_rows(tensor: torch.Tensor, layer: int, slots: int) -> torch.Tensor:
    """The same memory, with a row for each slot."""
    ours = f"`weights` of layer {layer}"
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{ours} has a {type(tensor).__name__}, not a tensor")
    shape = tuple(tensor.shape)
    if shape[:1] != (slots,):
        raise ValueError(f"{ours} has a tensor of shape {shape}, but a rank has {slots} slots")
    # A transposed matrix moves in the order of its memory.
    order = sorted(range(1, tensor.ndim), key=tensor.stride, reverse=True)
    rows = tensor.detach().permute(0, *order)
    if not rows[0].is_contiguous():
        raise ValueError(f"{ours} has a tensor with gaps in a slot: strides {tensor.stride()}")
    rows = rows.view(slots, rows[0].numel())
    # Where the type is kept, the ranks compare it.
    is_float = rows.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return rows if is_float else rows.view(torch.uint8)


def rebalance(
    recorder: Recorder,
    replicas: Replicas,
    weights: Sequence[Sequence[torch.Tensor]],
    group: dist.ProcessGroup | None = None,
    *,
    max_moves: int | None = None,
    groups: int | None = None,
) -> Rebalanced:
    """Replans for the load since the last rebalance, moves the weights and updates `replicas`.

    All ranks of `group` call it between the same two steps. `weights` has a list for each layer, of
    tensors of any type whose first dimension is this rank's slots; they change in place.
    `max_moves` and `groups` are as for a `Planner`.
    """
    has_begun = False

    def all_to_all(ours: list[bytes]) -> list[bytes]:
        nonlocal has_begun
        if not has_begun:
            ranks = dist.get_world_size(group)
            if len(ours) != ranks:
                raise ValueError(f"`replicas` have {len(ours)} ranks, but the group has {ranks}")
            has_begun = True
            _together(lambda: None, group)
        return _all_to_all(ours, group)

    try:
        slots = replicas.placement.table.shape[1] // dist.get_world_size(group)
        rows = []
        for layer, tensors in enumerate(weights):
            if isinstance(tensors, torch.Tensor):
                raise TypeError("`weights` must have a list of tensors for each layer")
            rows += [(layer, _slot_rows(tensor, layer, slots)) for tensor in tensors]
        return _native.rebalance(recorder, replicas, rows, all_to_all, groups, max_moves)
    except Exception as error:
        # The library tells the other ranks of the errors that come later.
        if not has_begun:
            _gather(str(error) or repr(error), group)
        raise
