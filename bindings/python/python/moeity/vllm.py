"""A balancer policy for vLLM: --enable-eplb --eplb-config '{"policy": "moeity"}'."""

from __future__ import annotations

import logging
from typing import Any

from ._arrays import Array
from ._eplb import budget, is_whole, place

__all__ = ["MoeityEplbPolicy", "register"]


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
    """vLLM calls this in each of its processes, as a plugin. It only makes the name known."""
    try:
        from vllm.distributed.eplb.policy import EPLB_POLICIES, EplbStats  # noqa: F401
    except ImportError as error:
        logging.getLogger(__name__).info("this vLLM has no EPLB policies of our form: %s", error)
    else:
        EPLB_POLICIES["moeity"] = MoeityEplbPolicy
