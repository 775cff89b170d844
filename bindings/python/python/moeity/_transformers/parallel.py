"""A stack whose experts are spread over the ranks of a process group."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import partial, update_wrapper
from numbers import Integral
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllreduceOptions
from transformers import PreTrainedModel

from .._native import (
    ExchangeSpec,
    Layer,
    PeerLostError,
    Placement,
    Rebalanced,
    Record,
    Recorder,
    Replicas,
    Spec,
)
from .._stacked import is_quantized
from ..distributed import _together, connect, rebalance
from .hook import block_of, tensors_of
from .passes import Kind, is_capturing
from .shares import first_experts, keep_share, slot_weights
from .stack import Stack, Swapped, Tokens

_NO_BUDGET = 2**62
# In seconds: the default of `ExchangeSpec`, and the range that a process group can wait for.
_DEADLINE, _SHORTEST, _LONGEST = 60.0, 1e-3, 1e8


def _refuse_saving(*_: object, **__: object) -> None:
    raise RuntimeError(
        "this process has only its share of the experts; save the model before swap_moe_blocks"
    )


class ParallelStack(Stack):
    """Every rank must make as many exchanges as the others, so they agree on that in each pass."""

    def __init__(
        self,
        modules: dict[int, Any],
        layers: int,
        spec: Spec,
        dtype: torch.dtype,
        group: dist.ProcessGroup,
        max_tokens: int,
        options: dict[str, Any],
    ) -> None:
        """Connects the ranks, and leaves the model as it is."""
        ranks, slots = group.size(), options.get("expert_slots")
        self._first_experts = _together(lambda: first_experts(spec.experts, ranks, slots), group)
        first = next(iter(modules.values()))
        down = tensors_of(first)[1]
        width = down.shape[2 if first.is_transposed else 1]
        dtype = dtype if is_quantized(down) else down.dtype
        self.sizes = ExchangeSpec(spec, group.size(), max_tokens, width, dtype, **options)
        self.exchange = connect(self.sizes, group, down.device)
        layer, recorder = (
            Layer.parallel(self.exchange),
            Recorder.for_exchange(self.exchange, layers),
        )
        super().__init__(Swapped(layer=layer, recorder=recorder), list(modules))
        self.modules, self.max_tokens = modules, max_tokens
        self.replicas: Replicas | None = None
        if slots is not None:
            row = [expert for ids in self._first_experts for expert in ids]
            placement = Placement([row] * layers, spec.experts, ranks)
            self.replicas = Replicas(placement, group.rank(), down.device)
            self.swapped._rebalance = self._request_rebalance
            recorder.start()
        # A group that outlives `destroy_process_group` can abort the process at its exit.
        self.group = ref(group)
        self._no_tokens = (
            down.new_empty(0, width, dtype=dtype),
            down.new_empty(0, spec.top_k, dtype=torch.int64),
            down.new_empty(0, spec.top_k, dtype=torch.float32),
        )
        # For a block's tokens, and then for its padding.
        self._exchanges, self._last_pass, self._is_serving = (1, 0), list(modules), False
        seconds = float(options.get("deadline", _DEADLINE))
        self._deadline = timedelta(seconds=min(max(seconds, _SHORTEST), _LONGEST))
        self._has_lost_peer = False

    def __deepcopy__(self, memo: object) -> Stack:
        if self.replicas is not None:
            raise RuntimeError("a copy's weights would not follow a rebalance; load another model")
        return self

    def shard(self, model: Any, group: dist.ProcessGroup) -> None:
        """Drops the other ranks' experts from `model`."""

        def keep_own() -> None:
            for module in self.modules.values():
                keep_share(module, self._first_experts[group.rank()])
                block_of(module).experts(tensors_of(module), self._no_tokens[0].dtype)

        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                vars(part)["save_pretrained"] = _refuse_saving
                if generate := getattr(part, "generate", None):
                    vars(part)["generate"] = update_wrapper(
                        partial(self._serving, generate), generate
                    )
        # No rank may begin a step while another still allocates, which can wait for its card.
        _together(keep_own, group)

    def _agree(self, exchanges: tuple[int, int], kind: Kind) -> tuple[tuple[int, int], Kind]:
        """The most exchanges that any rank needs for a block, and the kind of their pass."""
        group = self.group()
        if group is None or is_capturing(self._no_tokens[0]):
            return (min(exchanges[0], 1), min(exchanges[1], 1)), kind
        kinds: list[Kind] = [None, "decode", "prefill"]
        while True:
            most, index, rebalanced = self._meet(group, exchanges, kinds.index(kind), None)
            if rebalanced is None:
                return most, kinds[index]

    def _largest(self, group: dist.ProcessGroup, ours: list[int]) -> list[int]:
        """Over all ranks. A rank that misses the deadline ends the exchange, as it does in one."""
        if self._has_lost_peer:
            raise PeerLostError("another rank was lost in an earlier pass")
        place = "cpu" if "gloo" in dist.get_backend(group) else self._no_tokens[0].device
        values, options = torch.tensor(ours, device=place), AllreduceOptions()
        # Without a timeout of its own, the operation would outlive the wait and delay the exit.
        options.reduceOp, options.timeout = dist.ReduceOp(dist.ReduceOp.MAX), self._deadline
        try:
            group.allreduce([values], options).wait(self._deadline)
        except RuntimeError as error:
            self._has_lost_peer = True
            self.exchange.abandon()
            seconds = self._deadline.total_seconds()
            message = f"another rank failed, or missed the deadline of {seconds:g} s"
            raise PeerLostError(message) from error
        return values.tolist()

    def _meet(
        self, group: dist.ProcessGroup, exchanges: tuple[int, int], kind: int, budget: int | None
    ) -> tuple[tuple[int, int], int, Rebalanced | None]:
        """The ranks' largest `exchanges` and `kind`. If any has a `budget`, all rebalance.

        So a rank that begins a pass, or has finished generating, joins another's rebalance.
        """
        ours = [*exchanges, kind, budget is not None, -(_NO_BUDGET if budget is None else budget)]
        real, padded, kind, is_asked, negated = self._largest(group, ours)
        exchanges = real, padded
        if not is_asked or self.replicas is None:
            return exchanges, kind, None
        if negated > 0:
            raise ValueError("a rank's `max_moves` is negative or not an integer")
        layers = range(max(self.modules) + 1)
        weights = [slot_weights(self.modules[it]) if it in self.modules else [] for it in layers]
        moves = None if -negated == _NO_BUDGET else -negated
        done = rebalance(self.swapped.recorder, self.replicas, weights, group, max_moves=moves)
        return exchanges, kind, done

    def _request_rebalance(self, max_moves: int | None) -> Rebalanced:
        if (group := self.group()) is None:
            raise RuntimeError("the model's process group has been destroyed")
        # A bad budget goes to the other ranks too, so that none is left waiting.
        budget = _NO_BUDGET if max_moves is None else max_moves
        budget = max(-1, min(int(budget), _NO_BUDGET)) if isinstance(budget, Integral) else -1
        done = self._meet(group, (0, 0), 0, budget)[2]
        assert done is not None
        return done

    def _serving(self, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Generates, and then runs this rank's experts for the others until all have finished."""
        output = generate(*args, **kwargs)
        self._is_serving = True
        try:
            while True:
                self._exchanges, self.current.kind = self._agree((0, 0), None)
                if self._exchanges[0] == 0:
                    return output
                with torch.no_grad():
                    for number in self._last_pass:
                        self.modules[number](*self._no_tokens)
        finally:
            self._is_serving = False
            self.current.end()

    def _run(
        self, number: int, real: Tokens, padded: Tokens | None, experts: Any, kind: Kind
    ) -> tuple[Tensor, Tensor | None]:
        hidden, (ids, weights) = real
        tokens, most = len(hidden), self.max_tokens
        # A rank with no padding still runs its experts for that of the others.
        padded = padded or (hidden[:0], (ids[:0], weights[:0]))
        if not self._is_serving:
            if number == self.numbers[0]:
                needed = max(-(-tokens // most), 1), -(-len(padded[0]) // most)
                self._exchanges, _ = self._agree(needed, kind)
                self._last_pass = []
            self._last_pass.append(number)
        for_real, for_padded = self._exchanges
        if tokens > most * for_real or len(padded[0]) > most * for_padded:
            self.exchange.abandon()
            raise ValueError(f"a block has {tokens} tokens: give swap_moe_blocks more `max_tokens`")
        recorder = self.swapped.recorder
        records = [recorder.layer(number, kind, same_pass=it > 0) for it in range(for_real)]
        output = self._send(number, real, experts, records)
        return output, self._send(number, padded, experts, [None] * for_padded)

    def _send(
        self, number: int, tokens: Tokens, experts: Any, records: Sequence[Record | None]
    ) -> Tensor:
        """Makes an exchange for each of `records`."""
        (hidden, routes), most = tokens, self.max_tokens
        output = torch.empty_like(hidden)
        for index, record in enumerate(records):
            part = slice(index * most, (index + 1) * most)
            self.swapped.layer.forward(
                hidden[part],
                (routes[0][part], routes[1][part]),
                experts,
                replicas=self.replicas,
                layer=number,
                record=record,
                profiler=self.swapped.profiler,
                out=output[part],
            )
        return output
