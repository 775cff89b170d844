"""SGLang's own balancer and loader, run without a GPU or the rest of SGLang."""

import functools
import importlib
import importlib.util
import sys
from dataclasses import dataclass
from types import ModuleType
from types import SimpleNamespace as Settings
from typing import Any
from unittest import mock

import torch


@dataclass(frozen=True)
class Topology:
    ranks: int
    slots: int
    nodes: int
    groups: int | None


@functools.cache
def eplb(module: str) -> Any:
    """Imports a module of sglang.srt.eplb, with no server behind it."""
    if "sglang" not in sys.modules:
        found = importlib.util.find_spec("sglang")
        if found is None or not found.submodule_search_locations:
            sys.exit("SGLang is needed: pip install --no-deps sglang==1.0.1")
        root = found.submodule_search_locations[0]
        for name, path in [("sglang", root), ("sglang.srt", f"{root}/srt")]:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [path]
        sys.modules["sglang.srt.runtime_context"] = mock.Mock()
    return importlib.import_module(f"sglang.srt.eplb.{module}")


def rebalance(load: torch.Tensor, topology: Topology) -> None:
    """What SGLang computes at each rebalance."""
    algorithms = eplb("eplb_algorithms")
    algorithms.rebalance_experts(
        tokens_per_expert=load.unsqueeze(0),
        num_physical_experts=topology.slots,
        num_local_physical_experts=topology.slots // topology.ranks,
        num_groups=topology.groups,
        num_nodes=topology.nodes,
        algorithm=algorithms.compute_algorithm("auto", topology.groups, topology.nodes),
    )


def choices(file: str, shape: torch.Size, topology: Topology, rank: int, seed: int) -> torch.Tensor:
    """The slot that `rank` uses for each expert, after `--init-expert-location file`."""
    location = eplb("expert_location")
    layers, experts = shape
    moe = Settings(
        init_expert_location=file,
        ep_num_redundant_experts=topology.slots - experts,
        ep_dispatch_algorithm="static",
        eplb_algorithm="auto",
        moe_a2a_backend="deepep",
    )
    parallel = Settings(ep_size=topology.ranks, nnodes=topology.nodes, elastic_ep_initial_size=None)
    model = location.ModelConfigForExpertLocation(layers, experts, topology.groups)
    choose = functools.partial(location.compute_logical_to_rank_dispatch_physical_map, seed=seed)
    with (
        mock.patch.multiple(
            location,
            get_exec=lambda: Settings(moe=moe),
            get_parallel=lambda: parallel,
            get_device=lambda: Settings(device="cpu"),
            _prefer_same_node_experts=lambda: True,
            compute_logical_to_rank_dispatch_physical_map=choose,
        ),
        mock.patch.object(type(model), "from_model_config", return_value=model),
        mock.patch("torch.distributed.get_rank", return_value=rank),
    ):
        metadata = location.compute_initial_expert_location_metadata(None, rank)
    slots: torch.Tensor = metadata.logical_to_rank_dispatch_physical_map
    return slots


def delivered(file: str, load: torch.Tensor, topology: Topology, seed: int = 42) -> float:
    """The imbalance if every rank sends an equal part of `load`. SGLang's own seed is 42."""
    slots = torch.zeros(len(load), topology.slots, dtype=torch.float64)
    for rank in range(topology.ranks):
        slots.scatter_add_(1, choices(file, load.shape, topology, rank, seed), load.double())
    ranks = slots.view(len(load), topology.ranks, -1).sum(2)[load.sum(1) > 0]
    return float((ranks.amax(1) / ranks.mean(1)).mean())
