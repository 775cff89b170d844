"""The exchange as engines use one: dispatch, their own experts on one batch of tokens, combine."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._arrays import Batch
from ._native import ExchangeSpec, Handle, Spec
from .distributed import connect

# An engine compiles kernels in its first steps, so a rank can be minutes behind the others.
DEADLINE = 600.0


class Shape(NamedTuple):
    """What an engine's layers must have in common to share an exchange."""

    experts: int
    top_k: int
    hidden: int
    dtype: torch.dtype
    payload: tuple[torch.dtype, int] | None = None
    scales: tuple[torch.dtype, int] | None = None


class Received(NamedTuple):
    """A rank's tokens. Ids are local, and -1 for other ranks' experts and in unused rows."""

    rows: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor


class AllToAll:
    """An exchange by token with room for every rank's tokens, so that a step is one round."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        shape: Shape,
        max_tokens: int,
        is_for_decoding: bool,
        spans_hosts: bool,
    ) -> None:
        self.ranks, self.max_tokens = dist.get_world_size(group), max_tokens
        if shape.experts % self.ranks:
            raise ValueError(
                f"moeity needs the {shape.experts} experts to divide among the {self.ranks} "
                "ranks; add redundant experts"
            )
        spec = ExchangeSpec(
            Spec(shape.experts, shape.top_k),
            self.ranks,
            max_tokens,
            shape.hidden,
            shape.dtype,
            transport=("nccl_padded" if is_for_decoding else "nccl")
            if spans_hosts
            else "processes",
            capacity=self.ranks * max_tokens,
            by_token=True,
            deadline=DEADLINE,
            low_latency=is_for_decoding and not spans_hosts,
            payload=shape.payload,
            scales=shape.scales,
        )
        self.experts = spec.experts_of(dist.get_rank(group))
        self._exchange = connect(spec, group, device)
        self._is_for_decoding = is_for_decoding
        self._step: tuple[Batch, Handle] | None = None

    def dispatch(
        self,
        rows: Tensor,
        ids: Tensor,
        weights: Tensor,
        scales: Tensor | None = None,
        most_sent: int | None = None,
    ) -> Received:
        """`most_sent` bounds the tokens of every rank in this step, if the engine knows that.

        Decoding and a graph get as many rows as may have come. Other steps wait for the count.
        """
        most_sent = self.max_tokens if most_sent is None else min(most_sent, self.max_tokens)
        if len(rows) > most_sent:
            raise ValueError(
                f"moeity got {len(rows)} tokens, but the engine's limit is {most_sent}"
            )
        self._step = self._exchange.dispatch(
            rows.contiguous(),
            ids.contiguous(),
            weights.float().contiguous(),
            scales=None if scales is None else scales.contiguous(),
        )
        batch, _ = self._step
        if self._is_for_decoding or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
            used = slice(self.ranks * most_sent)
        else:
            # An engine's kernels may not take an empty batch.
            used = slice(max(int(batch.count), 1))
        scales = None if batch.scales is None else batch.scales[used]
        return Received(batch.input[used], scales, batch.ids[used], batch.weights[used])

    def combine(self, sums: Tensor, out: Tensor | None = None) -> Tensor:
        """Takes a weighted sum for each received row, and returns one for each dispatched token."""
        if self._step is None:
            raise RuntimeError("moeity was asked to combine before a dispatch")
        (batch, handle), self._step = self._step, None
        if sums.data_ptr() != batch.output.data_ptr():
            batch.output[: len(sums)].copy_(sums)
        combined: Tensor = self._exchange.combine(batch, handle, out=out)
        return combined


# All ranks make their layers in the same order, so they connect and reuse together.
shared = cache(AllToAll)
