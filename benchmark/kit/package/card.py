"""PyTorch's streams and graphs, and what stands in for them in a rehearsal on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

Work = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Card:
    device: str

    def place(self, tensor: Tensor) -> Tensor:
        """Always a copy."""
        return tensor.to(self.device, copy=True)

    @contextmanager
    def busy_side_stream(self) -> Iterator[None]:
        """What is queued inside waits some 50 ms, so work on any other stream would come first."""
        if self.device == "cpu":
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            yield
        torch.cuda.synchronize()

    def capture(self, work: Work) -> Work:
        """Returns a function that replays `work` and gives its results. `work` must be warm."""
        if self.device == "cpu":
            return work
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = work()

        def replay() -> Sequence[Tensor]:
            graph.replay()
            return results

        return replay
