"""A plugin for SGLang.

MOEITY_SGLANG=1 replaces the balancer of --enable-eplb, and MOEITY_SGLANG_A2A=1 the all-to-all of
--moe-a2a-backend deepep.
"""

from __future__ import annotations

import logging
from typing import Any

from ._arrays import Array
from ._engines import is_set, mismatch, refusal
from ._eplb import budget, is_whole, place

__all__ = ["install", "register"]


def register() -> None:
    """SGLang calls this in each of its processes, as a plugin. It does nothing unless asked."""
    if is_set("MOEITY_SGLANG"):
        install()
    if is_set("MOEITY_SGLANG_A2A"):
        if reason := refusal("sglang"):
            logging.getLogger(__name__).warning("%s", reason)
            return
        from . import _sglang_all_to_all

        _sglang_all_to_all.install()


def install() -> None:
    """Replaces SGLang's balancer by one that replans from the present map.

    It plans for the dispatch algorithm in use. Elastic expert parallelism keeps SGLang's own.
    """
    import torch
    from sglang.srt.eplb import eplb_algorithms
    from sglang.srt.eplb import expert_location as location

    metadata = location.ExpertLocationMetadata
    theirs = metadata.init_by_eplb
    if theirs.__module__ == __name__:
        return
    if versions := mismatch("sglang"):
        logging.getLogger(__name__).warning("moeity's balancer %s, and goes on", versions)

    def init_by_eplb(model_config: Any, logical_count: Array, **options: Any) -> Any:
        settings, sizes = location.get_exec().moe, metadata._init_common(model_config)
        if sizes is None or settings.elastic_ep_backend is not None or any(options.values()):
            return theirs(model_config, logical_count, **options)
        load = torch.as_tensor(logical_count)
        load = load.sum(0, dtype=torch.float64) if load.dim() == 3 else load
        slots, ranks = sizes["num_physical_experts"], sizes["ep_size"]
        present = location.get_global_expert_location_metadata()
        current = None if present is None else present.physical_to_logical_map_cpu
        is_static = settings.ep_dispatch_algorithm == "static"
        groups = sizes["model_config_for_expert_location"].num_groups
        nodes = location.get_parallel().nnodes
        algorithm = eplb_algorithms.compute_algorithm(settings.eplb_algorithm, groups, nodes)
        table = place(
            load,
            slots,
            groups if algorithm.name.endswith("hierarchical") else None,
            nodes,
            ranks,
            current if is_whole(current, load.shape[0], load.shape[1], slots) else None,
            budget(),
            "sglang-static" if is_static else "even",
        )
        # With a rank, SGLang narrows each expert's replicas to the nearest, as it does for a file.
        rank = torch.distributed.get_rank() % ranks if is_static else None
        if versions:
            return metadata.init_by_mapping(model_config, torch.from_numpy(table), moe_ep_rank=rank)
        # This reads each slot alone, so on the device it would wait once for each.
        experts, device = torch.from_numpy(table), location.get_device().device
        replicas = location._compute_logical_to_all_physical_map(
            experts, load.shape[1], ranks, rank
        )
        return metadata._init_raw(
            ranks, experts.to(device), replicas.to(device), sizes["physical_capacity"], rank
        )

    metadata.init_by_eplb = staticmethod(init_by_eplb)
