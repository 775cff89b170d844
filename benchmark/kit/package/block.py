"""A small MoE block, and its result in plain PyTorch on the CPU."""

import moeity
import torch
from comparison import agreement
from torch import Tensor

from .card import Card

EXPERTS, TOP_K, HIDDEN, INNER = 16, 4, 256, 96
SPEC = moeity.Spec(EXPERTS, TOP_K, renormalize=True)


class Block:
    def __init__(self, card: Card, dtype: torch.dtype = torch.bfloat16) -> None:
        self.card, self.dtype = card, dtype
        shapes = [(EXPERTS, HIDDEN), *[(EXPERTS, INNER, HIDDEN)] * 2, (EXPERTS, HIDDEN, INNER)]
        weights = [(torch.randn(shape) / shape[-1] ** 0.5).to(dtype) for shape in shapes]
        self.host_gate, *self.host_matrices = (it.float() for it in weights)
        self.gate, *self.matrices = map(card.place, weights)
        self.experts = moeity.GatedMlp(*self.matrices)
        self.layer = moeity.Layer(SPEC)

    def tokens(self, count: int) -> Tensor:
        """On the card. Rounding decides the last expert of none of them."""
        pool = torch.randn(2 * count + 8, HIDDEN).to(self.dtype)
        best = (pool.float() @ self.host_gate.T).topk(TOP_K + 1).values
        return self.card.place(pool[best[:, -2] - best[:, -1] > 1e-3][:count])

    def forward(
        self,
        hidden: Tensor,
        record: moeity.Record | None = None,
        profiler: moeity.Profiler | None = None,
    ) -> list[Tensor]:
        gate, experts = self.gate, self.experts
        return [self.layer.forward(hidden, gate, experts, record=record, profiler=profiler)]

    def routes(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        best, ids = (hidden.cpu().float() @ self.host_gate.T).topk(TOP_K)
        return ids, best.softmax(-1)

    def counts(self, hidden: Tensor) -> Tensor:
        return self.routes(hidden)[0].flatten().bincount(minlength=EXPERTS)

    def check(self, hidden: Tensor, output: Tensor) -> None:
        (ids, weights), rows = self.routes(hidden), hidden.cpu().float()
        gate, up, down = (it.mT for it in self.host_matrices)
        by_expert = (torch.nn.functional.silu(rows @ gate) * (rows @ up)) @ down
        chosen = by_expert[ids, torch.arange(len(ids)).unsqueeze(1)]
        expected = (weights.unsqueeze(-1) * chosen).sum(1)
        tolerance = 1e-4 if self.dtype == torch.float32 else 1e-2
        agreement.close("the block's outputs", output.cpu(), expected, tolerance)
