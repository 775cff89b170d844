"""Setting up through a torch.distributed group. Tokens then travel without it."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._native import Endpoint, Exchange, ExchangeSpec, Recording, nccl_id

__all__ = ["connect", "merged"]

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
