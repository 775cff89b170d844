"""A plugin for vLLM: --all2all-backend moeity, and --eplb-config '{"policy": "moeity"}'."""

from __future__ import annotations

import logging
import re
import sys
from functools import partial, wraps
from typing import Any, Literal, get_args

from ._arrays import Array
from ._engines import refusal
from ._eplb import budget, is_whole, place

__all__ = ["MoeityEplbPolicy", "register"]

_NAME = "moeity"


class MoeityEplbPolicy:
    """Replans from the present map. MOEITY_MAX_MOVES bounds what one rebalance moves."""

    def rebalance_experts(
        self, stats: Any, old_global_expert_indices: Array | None = None
    ) -> Array:
        """Returns each slot's expert, [layers, slots], for the load in vLLM's `stats`."""
        import torch

        load, old = stats.global_expert_load_window, old_global_expert_indices
        current = old if is_whole(old, load.shape[0], load.shape[1], stats.num_replicas) else None
        sizes = stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus
        return torch.from_numpy(place(load, *sizes, current, budget()))


def register() -> None:
    """vLLM calls this in each of its processes, as a plugin. It only makes the names known."""
    log, reason = logging.getLogger(__name__), refusal("vllm")
    # vLLM's parser refuses the name before any code of ours would see it.
    if reason and re.search(rf"--all2all[-_]backend[ =]{_NAME}\b", " ".join(sys.argv)):
        log.warning("%s", reason)
    for offer in (
        _offer_policy,
        partial(_refuse_all_to_all, reason) if reason else _offer_all_to_all,
    ):
        try:
            offer()
        except Exception:
            # vLLM would stop, even if it was not asked to use us. Another release may well differ.
            level = logging.INFO if reason else logging.ERROR
            log.log(level, "a part of moeity's plugin does not fit this vLLM", exc_info=True)


def _widened(names: Any) -> Any:
    return Literal.__getitem__((*get_args(names), _NAME))


def _offer_policy() -> None:
    from vllm.config import parallel

    # On import, this package asserts that the option lists exactly vLLM's own policies.
    # Without `EplbStats`, its policies have another form than ours.
    from vllm.distributed.eplb.policy import EPLB_POLICIES, EplbStats  # noqa: F401

    EPLB_POLICIES[_NAME] = MoeityEplbPolicy
    parallel.EPLBPolicyOption = _widened(parallel.EPLBPolicyOption)


def _refuse_all_to_all(reason: str) -> None:
    from vllm.config.parallel import ParallelConfig

    their_init = ParallelConfig.__init__

    @wraps(their_init)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        if options.get("all2all_backend") == _NAME:
            raise ValueError(reason)
        their_init(self, *arguments, **options)

    ParallelConfig.__init__ = init


def _offer_all_to_all() -> None:
    from pydantic.dataclasses import rebuild_dataclass
    from vllm.config.parallel import ParallelConfig
    from vllm.distributed.device_communicators.base_device_communicator import (
        DeviceCommunicatorBase,
    )
    from vllm.engine import arg_utils

    field = ParallelConfig.__dataclass_fields__["all2all_backend"]
    if _NAME in get_args(field.type):
        return
    their_init = DeviceCommunicatorBase.__init__
    is_split = ParallelConfig.use_sequence_parallel_moe.fget

    @wraps(their_init)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        their_init(self, *arguments, **options)
        if self.all2all_backend == _NAME:
            from ._vllm_all_to_all import install

            install()
            # Each platform makes its manager from a closed list. This one holds no buffers.
            self.all2all_backend = "allgather_reducescatter"

    @wraps(is_split)
    def use_sequence_parallel_moe(self: Any) -> Any:
        if self.all2all_backend != _NAME:
            return is_split(self)
        # As for DeepEP: otherwise each tensor-parallel rank would send the same tokens.
        smaller = min(self.tensor_parallel_size, self.data_parallel_size)
        return self.enable_expert_parallel and smaller > 1

    DeviceCommunicatorBase.__init__ = init
    ParallelConfig.use_sequence_parallel_moe = property(use_sequence_parallel_moe)
    # The command line reads the first, and validation the others.
    field.type = _widened(field.type)
    ParallelConfig.__annotations__[field.name] = field.type
    ParallelConfig.__pydantic_fields__[field.name].annotation = field.type
    rebuild_dataclass(ParallelConfig, force=True)
    arg_utils._compute_kwargs.cache_clear()
