from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from typing import Any, Literal, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array, Batch

_Path: TypeAlias = str | PathLike[str]
_Kind: TypeAlias = Literal["prefill", "decode"] | None
_Experts: TypeAlias = GatedMlp | Callable[[Batch], Array | None]
_Scales: TypeAlias = Literal["row_major", "column_major", "ue8m0_row_major", "ue8m0_column_major"]
_Place: TypeAlias = tuple[int, int | None]

__version__: str
__all__ = [
    "Endpoint",
    "Exchange",
    "ExchangeSpec",
    "GatedMlp",
    "Handle",
    "Layer",
    "Layout",
    "Moe",
    "PeerLostError",
    "Placement",
    "Plan",
    "Planner",
    "Profiler",
    "Rebalanced",
    "Record",
    "Recorder",
    "Recording",
    "Replicas",
    "Spec",
    "TooManyRoundsError",
    "Trace",
    "__version__",
    "copies",
    "nccl_id",
    "rebalance",
    "set_num_threads",
]

class PeerLostError(RuntimeError): ...
class TooManyRoundsError(RuntimeError): ...

def set_num_threads(threads: int) -> None: ...

@final
class Spec:
    def __new__(
        cls,
        experts: int,
        top_k: int,
        *,
        score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
        renormalize: bool = False,
        scale: float = 1.0,
        groups: tuple[int, int] | None = None,
        identity_experts: int = 0,
        fused_shared_experts: int = 0,
        shared_weight: float = 1.0,
        weight_on_input: bool = False,
        local_experts: int | None = None,
        bias_on_logits: bool = False,
    ) -> Spec: ...
    @staticmethod
    def from_config(path: _Path) -> Spec: ...
    @staticmethod
    def from_json(text: str) -> Spec: ...
    def with_local_experts(self, count: int) -> Spec: ...
    @property
    def experts(self) -> int: ...
    @property
    def top_k(self) -> int: ...

@final
class Layout:
    @staticmethod
    def sorted() -> Layout: ...
    @staticmethod
    def aligned(block: int) -> Layout: ...
    @staticmethod
    def aiter(block: int) -> Layout: ...
    @staticmethod
    def contiguous(block: int) -> Layout: ...
    @staticmethod
    def masked(max_rows: int) -> Layout: ...
    def keep_remote(self) -> Layout: ...
    def rows(self, spec: Spec, tokens: int) -> int: ...

@final
class Moe:
    def __new__(cls, spec: Spec) -> Moe: ...
    def route(
        self,
        logits: Array,
        *,
        bias: Array | None = None,
        expert_scales: Array | None = None,
        mask: Array | None = None,
        token_count: Array | None = None,
        hash_table: Array | None = None,
        input_ids: Array | None = None,
        out: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]: ...
    def sort(
        self,
        ids: Array,
        layout: Layout | None = None,
        *,
        outputs: Sequence[str] | None = None,
        weights: Array | None = None,
        expert_map: Array | None = None,
        replicas: Replicas | None = None,
        layer: int = 0,
        record: Record | None = None,
        out: dict[str, Array] | None = None,
    ) -> dict[str, Array]: ...
    def permute(
        self,
        hidden: Array,
        positions: Array,
        layout: Layout | None = None,
        *,
        weights: Array | None = None,
        out: Array | None = None,
    ) -> Array: ...
    def permute_fp8(
        self,
        hidden: Array,
        positions: Array,
        dtype: object,
        layout: Layout | None = None,
        *,
        scale_layout: _Scales = "row_major",
        weights: Array | None = None,
        out: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]: ...
    def combine(
        self,
        rows: Array,
        ids: Array,
        weights: Array,
        positions: Array | None = None,
        *,
        weights_applied: bool = False,
        shared: Array | None = None,
        shared_gate: Array | None = None,
        identity_input: Array | None = None,
        expert_map: Array | None = None,
        replicated: bool = False,
        out: Array | None = None,
    ) -> Array: ...
    def check(self) -> None: ...

@final
class GatedMlp:
    def __new__(
        cls,
        gate: Iterable[Array],
        up: Iterable[Array],
        down: Iterable[Array],
        *,
        sibling: GatedMlp | None = None,
        precision: str | None = None,
    ) -> GatedMlp: ...
    @staticmethod
    def _stacked(
        values: Sequence[Array],
        scales: Sequence[Array] | None,
        biases: Sequence[Array] | None,
        gate: str,
        format: str,
        blocks: Sequence[Sequence[int]] | None,
        activation: str,
        constants: Sequence[float],
        precision: str,
        sibling: GatedMlp | None,
    ) -> GatedMlp: ...
    def __call__(
        self,
        rows: Array,
        counts: Array | None = None,
        offsets: Array | None = None,
        *,
        out: Array | None = None,
    ) -> Array: ...

@final
class Layer:
    def __new__(cls, spec: Spec, layout: Layout | None = None, *, max_tokens: int = 0) -> Layer: ...
    @staticmethod
    def parallel(exchange: Exchange) -> Layer: ...
    def forward(
        self,
        hidden: Array,
        gate: Array | tuple[Array, Array],
        experts: _Experts,
        *,
        bias: Array | None = None,
        shared: GatedMlp | None = None,
        shared_gate: Array | None = None,
        expert_map: Array | None = None,
        replicas: Replicas | None = None,
        layer: int = 0,
        record: Record | None = None,
        profiler: Profiler | None = None,
        out: Array | None = None,
    ) -> Array: ...
    def check(self) -> None: ...

@final
class ExchangeSpec:
    def __new__(
        cls,
        spec: Spec,
        ranks: int,
        max_tokens: int,
        hidden: int,
        dtype: object,
        *,
        transport: Literal["threads", "processes", "nccl", "nccl_padded"] = "processes",
        capacity: int | None = None,
        max_rounds: int | None = None,
        layout: Layout | None = None,
        expert_slots: int | None = None,
        by_token: bool = False,
        pre_reduced: bool = False,
        weights_applied: bool = False,
        quantize: object | None = None,
        scale_layout: _Scales = "row_major",
        deadline: float = 60.0,
        low_latency: bool = False,
        payload: tuple[object, int] | None = None,
        scales: tuple[object, int] | None = None,
    ) -> ExchangeSpec: ...
    def experts_of(self, rank: int) -> range: ...
    @property
    def ranks(self) -> int: ...
    @property
    def is_collective(self) -> bool: ...
    @property
    def is_low_latency(self) -> bool: ...
    @property
    def uncached_only_bytes(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...

@final
class Endpoint:
    def __new__(cls, spec: ExchangeSpec, rank: int, device: object | None = None) -> Endpoint: ...
    @property
    def address(self) -> bytes: ...
    @staticmethod
    def _try_links(
        spec: ExchangeSpec,
        rank: int,
        device: object | None,
        all_gather: Callable[[bytes], Sequence[bytes]],
    ) -> None: ...
    def connect(self, addresses: Sequence[bytes]) -> Exchange: ...

def nccl_id(device: object) -> bytes: ...

@final
class Handle:
    @property
    def rounds_left(self) -> int: ...

@final
class Exchange:
    @staticmethod
    def over_nccl(spec: ExchangeSpec, rank: int, id: bytes, device: object) -> Exchange: ...
    def forward(
        self,
        hidden: Array,
        ids: Array,
        weights: Array,
        experts: _Experts,
        *,
        shared: Array | None = None,
        shared_gate: Array | None = None,
        replicas: Replicas | None = None,
        layer: int = 0,
        record: Record | None = None,
        out: Array | None = None,
        scales: Array | None = None,
    ) -> Array: ...
    def dispatch(
        self,
        hidden: Array,
        ids: Array,
        weights: Array,
        *,
        scales: Array | None = None,
        replicas: Replicas | None = None,
        layer: int = 0,
        record: Record | None = None,
    ) -> tuple[Batch, Handle]: ...
    def dispatch_send(
        self,
        hidden: Array,
        ids: Array,
        weights: Array,
        *,
        scales: Array | None = None,
        replicas: Replicas | None = None,
        layer: int = 0,
        record: Record | None = None,
    ) -> Handle: ...
    def dispatch_receive(self, handle: Handle) -> Batch: ...
    def combine(
        self,
        outputs: Batch | Array,
        handle: Handle,
        *,
        shared: Array | None = None,
        shared_gate: Array | None = None,
        identity_input: Array | None = None,
        out: Array | None = None,
    ) -> Array: ...
    def combine_send(self, outputs: Batch | Array, handle: Handle) -> None: ...
    def combine_receive(
        self,
        handle: Handle,
        *,
        shared: Array | None = None,
        shared_gate: Array | None = None,
        identity_input: Array | None = None,
        out: Array | None = None,
    ) -> Array: ...
    def synchronize(self) -> None: ...
    def abandon(self) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def rounds(self) -> int: ...
    @property
    def high_water(self) -> int: ...

@final
class Record: ...

@final
class Recorder:
    def __new__(
        cls,
        spec: Spec,
        layers: int,
        *,
        passes: int = 1000,
        tokens: int = 0,
        rank: int = 0,
        ranks: int = 1,
        expert_slots: int | None = None,
        device: object | None = None,
    ) -> Recorder: ...
    @staticmethod
    def for_exchange(
        exchange: Exchange, layers: int, *, passes: int = 1000, tokens: int = 0
    ) -> Recorder: ...
    def layer(self, layer: int, kind: _Kind = None, *, same_pass: bool = False) -> Record: ...
    def start(self) -> None: ...
    def stop(self) -> None: ...
    def reset(self) -> None: ...
    def snapshot(self, passes: int | None = None) -> Recording: ...

@final
class Recording:
    def __new__(cls, data: bytes) -> Recording: ...
    def __getnewargs__(self) -> tuple[bytes]: ...
    @staticmethod
    def load(path: _Path) -> Recording: ...
    def save(self, path: _Path) -> None: ...
    def merge(self, other: Recording) -> Recording: ...
    def balancedness(self, passes: int) -> float | None: ...
    @property
    def logical(self) -> NDArray[np.int64]: ...
    @property
    def physical(self) -> NDArray[np.int64]: ...
    @property
    def by_rank(self) -> NDArray[np.int64]: ...
    @property
    def traffic(self) -> NDArray[np.int64]: ...
    @property
    def passes(self) -> list[Mapping[str, Any]]: ...
    @property
    def tokens(self) -> list[Mapping[str, Any]]: ...
    @property
    def overwritten_passes(self) -> int: ...
    @property
    def dropped_tokens(self) -> int: ...

@final
class Placement:
    def __new__(cls, table: Array, experts: int, ranks: int, nodes: int = 1) -> Placement: ...
    @staticmethod
    def trivial(layers: int, experts: int, ranks: int, slots: int, nodes: int = 1) -> Placement: ...
    @staticmethod
    def load(path: _Path, ranks: int) -> Placement: ...
    @property
    def table(self) -> NDArray[np.int64]: ...

@final
class Replicas:
    def __new__(cls, placement: Placement, rank: int, device: object | None = None) -> Replicas: ...
    def update(self, placement: Placement) -> None: ...
    @property
    def placement(self) -> Placement: ...

@final
class Plan:
    @property
    def placement(self) -> Placement: ...
    @property
    def imbalance(self) -> float: ...
    @property
    def lower_bound(self) -> float: ...
    @property
    def moves(self) -> int: ...

@final
class Planner:
    def __new__(
        cls,
        ranks: int,
        slots: int,
        *,
        nodes: int = 1,
        groups: int | None = None,
        dispatch: str = "even",
        max_moves: int | None = None,
    ) -> Planner: ...
    def plan(self, load: Array, current: Placement | None = None) -> Plan: ...
    def imbalance(self, load: Array, placement: Placement) -> float: ...

@final
class Rebalanced:
    @property
    def recorded_imbalance(self) -> float: ...
    @property
    def plan(self) -> Plan: ...

def rebalance(
    recorder: Recorder,
    replicas: Replicas,
    weights: Sequence[tuple[int, Array]],
    all_to_all: Callable[[list[bytes]], list[bytes]],
    groups: int | None,
    max_moves: int | None,
) -> Rebalanced: ...
def copies(old: Placement, new: Placement) -> list[tuple[int, int, _Place, _Place]]: ...

@final
class Profiler:
    def __new__(
        cls,
        *,
        rank: int = 0,
        ranks: int = 1,
        capacity: int | None = None,
        device: object | None = None,
    ) -> Profiler: ...
    def start(self, window: str = "") -> None: ...
    def finish(self) -> None: ...
    def step(self, kind: _Kind = None) -> AbstractContextManager[None]: ...
    def _is_in_step(self) -> bool: ...
    def span(self, tag: str, layer: int | None = None) -> AbstractContextManager[None]: ...
    def set_capturing(self, is_capturing: bool) -> None: ...
    def collect(self) -> Trace: ...

@final
class Trace:
    @property
    def lines(self) -> list[str]: ...
    @property
    def statistics(self) -> list[Mapping[str, Any]]: ...
    @property
    def lost(self) -> int: ...
