"""The swapped blocks of one stack of layers, which share a layer, a recorder and a profiler."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._native import Layer, Profiler, Rebalanced, Recorder
from .passes import Kind, Pass, rows_of

Routes = tuple[Tensor, Tensor]
Tokens = tuple[Tensor, Routes]

# The parts of a block that the model runs itself, and the spans that a `Layer` would give them.
_TAGS = {
    "gate": "moe_gate",
    "router": "moe_gate",
    "shared_expert": "moe_shared",
    "shared_experts": "moe_shared",
}


@dataclass(kw_only=True)
class Swapped:
    """What a model's blocks share. The recorder starts stopped, unless there are `expert_slots`."""

    layer: Layer
    recorder: Recorder
    profiler: Profiler | None = None
    """Set it to time each block's stages, with a step for each forward pass."""
    _rebalance: Callable[[int | None], Rebalanced] | None = field(
        default=None, init=False, repr=False
    )

    def rebalance(self, max_moves: int | None = None) -> Rebalanced:
        """Replans for the load since the last call, and moves at most `max_moves` experts.

        Every rank calls it between two forward passes. While the ranks generate, one rank's call is
        enough: the others join it.
        """
        if self._rebalance is None:
            raise ValueError("rebalancing needs a model set up with a group and `expert_slots`")
        return self._rebalance(max_moves)


class Stack:
    """Runs the blocks of the layers with these `numbers` on one device."""

    def __init__(self, swapped: Swapped, numbers: list[int]) -> None:
        self.swapped, self.numbers, self.current = swapped, numbers, Pass()
        self._step, self._span, self._is_step_of_blocks = ExitStack(), ExitStack(), False

    def __deepcopy__(self, memo: object) -> Stack:
        """A copy of the model has weights of its own, and shares the rest."""
        return self

    def watch(self, decoder: Any) -> None:
        """Follows the passes of the module that runs the layers."""
        self._positional = tuple(inspect.signature(decoder.forward).parameters)
        decoder.register_forward_pre_hook(self._begin_pass, with_kwargs=True)
        decoder.register_forward_hook(self._end_pass, always_call=True)

    def watch_block(self, block: Any, number: int) -> None:
        """Times the router and the shared experts of a layer's MoE block."""
        for name, part in block.named_children():
            if name in _TAGS:
                part.register_forward_pre_hook(partial(self._begin_span, _TAGS[name], number))
                part.register_forward_hook(self._end_span, always_call=True)

    def _begin_span(self, tag: str, number: int, *_: object) -> None:
        if not torch.compiler.is_compiling() and self.swapped.profiler is not None:
            self._span.enter_context(self.swapped.profiler.span(tag, number))

    def _end_span(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._span.close()

    def _begin_pass(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.current.begin({**dict(zip(self._positional, args, strict=False)), **kwargs})
        if not torch.compiler.is_compiling():
            self._begin_step(self.current.kind)

    def _end_pass(self, *_: object) -> None:
        self.current.end()
        if not torch.compiler.is_compiling():
            self._step.close()

    def _begin_step(self, kind: Kind) -> bool:
        """Begins one of the profiler's, unless the caller has."""
        profiler = self.swapped.profiler
        if profiler is None or profiler._is_in_step():
            return False
        self._step.enter_context(profiler.step(kind))
        return True

    def forward(
        self,
        number: int,
        hidden: Tensor,
        routes: Routes,
        experts: Any,
        kind: Kind,
        padding: Tensor | None,
    ) -> Tensor:
        # A compiled pass calls nothing of ours but its blocks, so they begin and end its step.
        if number == self.numbers[0]:
            self._is_step_of_blocks = self._begin_step(kind)
            self.current.padded_rows = rows_of(padding)
        is_last = True
        try:
            rows = None if padding is None else self.current.padded_rows
            padded = None
            if rows is not None:
                # Padding is no load, so it has a call of its own. An id of -1 is left out.
                rows = rows.to(hidden.device)
                padded = hidden[rows], (routes[0][rows], routes[1][rows])
                routes = routes[0].index_fill(0, rows, -1), routes[1]
            output, of_padded = self._run(number, (hidden, routes), padded, experts, kind)
            if rows is not None and of_padded is not None:
                output.index_copy_(0, rows, of_padded)
            is_last = number == self.numbers[-1]
            return output
        finally:
            if is_last:
                self.current.padded_rows = None
                if self._is_step_of_blocks:
                    self._step.close()

    def _run(
        self, number: int, real: Tokens, padded: Tokens | None, experts: Any, kind: Kind
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs of both sets of tokens. Only the first is recorded."""
        swapped = self.swapped
        run = partial(swapped.layer.forward, layer=number, profiler=swapped.profiler)
        output = run(*real, experts, record=swapped.recorder.layer(number, kind))
        return output, None if padded is None else run(*padded, experts)
