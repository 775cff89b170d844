"""The token path of a Mixture-of-Experts layer: routing, counting and all-to-all.

It takes PyTorch tensors and NumPy arrays without copying them. `moeity.distributed`, `moeity.ops`
and `moeity.transformers` need PyTorch.
"""

from ._align import moe_align_block_size
from ._arrays import Batch
from ._eplb import rebalance_experts
from ._native import (
    Endpoint,
    Exchange,
    ExchangeSpec,
    GatedMlp,
    Handle,
    Layer,
    Layout,
    Moe,
    PeerLostError,
    Placement,
    Plan,
    Planner,
    Profiler,
    Rebalanced,
    Record,
    Recorder,
    Recording,
    Replicas,
    Spec,
    TooManyRoundsError,
    Trace,
    __version__,
    copies,
    nccl_id,
    set_num_threads,
)

__all__ = [
    "Batch",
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
    "moe_align_block_size",
    "nccl_id",
    "rebalance_experts",
    "set_num_threads",
]
