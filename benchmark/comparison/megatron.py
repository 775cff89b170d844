"""Dispatch and combine as in Megatron-LM's all-to-all dispatcher, with every buffer reused."""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from .data import TOP_K, blank
from .measure import Outputs
from .rows.moving import unpermute_into


class Megatron:
    """`factors` are what each expert multiplies its rows by, when the output is to be checked."""

    def __init__(self, x: Tensor, ids: Tensor, weights: Tensor, factors: Tensor, most: int) -> None:
        self.x, self.ids, self.weights, self.factors = x, ids.flatten(), weights, factors
        self.permuted = blank(x.dtype, len(self.ids), x.shape[1])
        self.received, self.sorted = (blank(x.dtype, most, x.shape[1]) for _ in range(2))
        self.arrivals, self.output = blank(torch.int64, len(factors)), blank(x.dtype, *x.shape)
        self.places = torch.arange(max(most, len(self.ids)))
        # The local expert of each run of arriving rows.
        self.local = torch.arange(len(factors)) % (len(factors) // dist.get_world_size())

    def _inverse(self, order: Tensor) -> Tensor:
        return torch.empty_like(order).scatter_(0, order, self.places[: len(order)])

    def step(self, has_experts: bool) -> None:
        ranks, order = dist.get_world_size(), self.ids.argsort(stable=True)
        torch.index_select(self.x, 0, order // TOP_K, out=self.permuted)
        counts = self.ids.bincount(minlength=len(self.factors))
        dist.all_to_all_single(self.arrivals, counts)
        sent, got = (it.view(ranks, -1).sum(1).tolist() for it in (counts, self.arrivals))
        received, rows = self.received[: sum(got)], self.sorted[: sum(got)]
        dist.all_to_all_single(received, self.permuted, got, sent)
        experts, by_expert = self.local.repeat_interleave(self.arrivals).sort(stable=True)
        torch.index_select(received, 0, by_expert, out=rows)
        if has_experts:
            rows *= self.factors.view(ranks, -1)[dist.get_rank(), experts, None].to(rows.dtype)
        torch.index_select(rows, 0, self._inverse(by_expert), out=received)
        dist.all_to_all_single(self.permuted, received, sent, got)
        positions = self._inverse(order).view(-1, TOP_K)
        unpermute_into(self.output, self.permuted, positions, self.weights, 32)

    def time(self, first: int, passes: int) -> float:
        start = time.perf_counter()
        for _ in range(passes):
            self.step(has_experts=False)
        return (time.perf_counter() - start) / passes

    def outputs(self) -> Outputs:
        self.step(has_experts=True)
        return [self.output]

    def memory(self) -> None:
        return None
