"""What the bundled experts are held to on a card: a layer of `torch._grouped_mm`, and cuBLAS."""

import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from .measure import Outputs
from .pytorch import OnCard, OnHost
from .rows import moving
from .settings import Failure

Combine = Callable[[Tensor, Tensor, Tensor], Tensor]
COMBINES: dict[str, Combine] = {
    "gather and sum": moving.weighted_sums,
    "embedding_bag": moving.bags,
}
SAMPLES = 7


@dataclass(frozen=True)
class Sorted:
    """Each token's ids and weights, each row's assignment, and where each expert's rows end."""

    ids: Tensor
    weights: Tensor
    order: Tensor
    ends: Tensor


class Layer:
    """Qwen3's block in bf16. Nothing in a pass waits for the card, so it can be captured."""

    def __init__(
        self, device: str, experts: int, top_k: int, hidden: int, intermediate: int
    ) -> None:
        def matrices(*shape: int) -> Tensor:
            empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
            return empty.normal_(std=shape[-1] ** -0.5)

        self.top_k, self.numbers = top_k, torch.arange(experts, device=device)
        self.gate = matrices(experts, hidden)
        self.gate_up = matrices(experts, 2 * intermediate, hidden)
        self.down = matrices(experts, hidden, intermediate)
        # One product with as many multiply-adds for a row as an expert has.
        self.dense = matrices(3 * intermediate, hidden)

    def sort(self, x: Tensor) -> Sorted:
        best, ids = functional.linear(x, self.gate).topk(self.top_k)
        by_expert, order = ids.flatten().sort()
        # `bincount` would wait for the card.
        ends = torch.searchsorted(by_expert, self.numbers, right=True, out_int32=True)
        return Sorted(ids, best.softmax(-1), order, ends)

    def experts(self, x: Tensor, by: Sorted) -> Tensor:
        """`_grouped_mm` takes [E, K, N] in either order of strides, and the groups' ends as i32."""
        rows = x.index_select(0, by.order // self.top_k)
        gate, up = torch._grouped_mm(rows, self.gate_up.mT, offs=by.ends).chunk(2, -1)
        return torch._grouped_mm(functional.silu(gate) * up, self.down.mT, offs=by.ends)

    def forward(self, x: Tensor, combine: Combine) -> Tensor:
        by = self.sort(x)
        rows = torch.arange(len(by.order), device=x.device)
        positions = torch.empty_like(rows).scatter_(0, by.order, rows).view_as(by.ids)
        return combine(self.experts(x, by), positions, by.weights)

    def check(self, x: Tensor, output: Tensor) -> None:
        """Holds the last token to a loop over its experts in f32."""
        by, token = self.sort(x), x[-1].float()
        expected = torch.zeros_like(token)
        for expert, weight in zip(by.ids[-1].tolist(), by.weights[-1].tolist(), strict=True):
            gate, up = (self.gate_up[expert].float() @ token).chunk(2)
            expected += weight * (self.down[expert].float() @ (functional.silu(gate) * up))
        error = float((output[-1].float() - expected).norm() / expected.norm())
        if not error < 3e-2:
            raise Failure(f"PyTorch's layer is off by {error:.1e} of its size")


def _queued(work: Callable[[], Outputs]) -> float:
    """Seconds between two events. The first run keeps the card busy while the second is queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


class Batches:
    """Passes of `tokens` each. They hit other experts, so the weights come from memory."""

    def __init__(self, layer: Layer, tokens: int) -> None:
        passes, gate = min(max(128 // tokens, 2), 32), layer.gate
        self.layer, self.device = layer, gate.device
        self.inputs = list(gate.new_empty(passes, tokens, gate.shape[1]).normal_())

    def layer_us(self, combine: Combine) -> float:
        self.layer.check(self.inputs[0], self.layer.forward(self.inputs[0], combine))
        return self._time(lambda: [self.layer.forward(x, combine) for x in self.inputs])

    def experts_us(self) -> float:
        passes = [(x, self.layer.sort(x)) for x in self.inputs]
        return self._time(lambda: [self.layer.experts(x, by) for x, by in passes])

    def dense_us(self) -> float:
        passes = [x.repeat(self.layer.top_k, 1) for x in self.inputs]
        return self._time(lambda: [torch.matmul(rows, self.layer.dense.T) for rows in passes])

    def _time(self, work: Callable[[], Outputs]) -> float:
        """The median microseconds of a pass."""
        if self.device.type == "cpu":
            samples = [OnHost(work, [()], torch.get_num_threads()).time(0, 1) for _ in range(3)]
        else:
            try:
                graph = OnCard(work, ())
                samples = [graph.time(0, 1) for _ in range(SAMPLES)]
            except RuntimeError:
                # Except on sm_90 and sm_100, `_grouped_mm` is a loop that waits for the card.
                traceback.print_exc()
                print("It could not be captured, so this time includes its launches.")
                samples = [_queued(work) for _ in range(SAMPLES)]
        return 1e6 * statistics.median(samples) / len(self.inputs)
