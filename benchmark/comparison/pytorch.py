"""PyTorch as a contender: on the host's clock, or on a card by graph replays and events."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .measure import CHECKED, Contender, Entry, Outputs
from .settings import Settings

Function = Callable[..., Outputs]
# The arguments of each pass, in turn.
Batches = Sequence[Sequence[Tensor]]


class OnHost:
    def __init__(self, function: Function, batches: Batches, threads: int) -> None:
        self.function, self.batches, self.threads = function, batches, threads

    def time(self, first: int, passes: int) -> float:
        torch.set_num_threads(self.threads)
        function = self.function
        batches = [self.batches[(first + index) % len(self.batches)] for index in range(passes)]
        start = time.perf_counter()
        for batch in batches:
            function(*batch)
        return (time.perf_counter() - start) / passes

    def outputs(self) -> Outputs:
        torch.set_num_threads(self.threads)
        return self.function(*self.batches[CHECKED % len(self.batches)])

    def memory(self) -> None:
        return None


class OnCard:
    """As for moeity, a sample is one graph of all its passes, queued behind an untimed replay."""

    def __init__(self, function: Function, arguments: Sequence[Tensor]) -> None:
        self.call = partial(function, *arguments)
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        # Compiling and tuning cannot be captured, and PyTorch wants them on a stream of their own.
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.call()
        torch.cuda.synchronize()

    def captured(self, passes: int) -> tuple[torch.cuda.CUDAGraph, Outputs]:
        if passes not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for _ in range(passes - 1):
                    self.call()
                self.graphs[passes] = graph, self.call()
        return self.graphs[passes]

    def time(self, first: int, passes: int) -> float:
        graph, _ = self.captured(passes)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / passes

    def outputs(self) -> Outputs:
        graph, outputs = self.captured(1)
        graph.replay()
        return [output.cpu() for output in outputs]

    def memory(self) -> None:
        return None


def beside_a_card(
    settings: Settings,
    forms: dict[str, Function],
    arguments: Sequence[Tensor],
    check: Callable[[Outputs], None],
    passes: int,
) -> list[Entry]:
    """Eager and compiled PyTorch, each to choose among the forms."""

    def make(function: Function, is_compiled: bool) -> Contender:
        if is_compiled:
            # Every shape and form compiles one of a few functions again.
            torch._dynamo.config.recompile_limit = 64
            tuning: dict[str, Any] = {"coordinate_descent_tuning": settings.is_tuned}
            function = torch.compile(function, fullgraph=True, dynamic=False, options=tuning)
        placed = [argument.to(settings.torch_device) for argument in arguments]
        if settings.torch_device == "cpu":
            return OnHost(function, [placed], settings.threads)
        return OnCard(function, placed)

    return [
        Entry(
            peer, {k: partial(make, f, peer == "compiled") for k, f in forms.items()}, check, passes
        )
        for peer in ("PyTorch", "compiled")
        if peer in settings.peers
    ]
