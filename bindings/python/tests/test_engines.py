"""The plugins against the engines' own code, from their wheels, with no server behind it."""

import importlib
import importlib.metadata
import importlib.util
import pickle
import sys
from types import ModuleType
from types import SimpleNamespace as Settings
from typing import Literal
from unittest import mock

import pytest
import torch
from moeity import Placement, Planner
from test_balance import loads, moved

pytestmark = pytest.mark.real


def hollow(monkeypatch, *packages):
    """Makes packages importable without running their __init__, which would want a GPU."""
    root = importlib.util.find_spec(packages[0]).submodule_search_locations[0]
    for name in packages:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        sys.modules[name].__path__ = ["/".join([root, *name.split(".")[1:]])]


def load_plugin(group):
    importlib.metadata.entry_points(group=group)["moeity"].load()()


def test_vllms_policy_is_found_by_name_and_moves_far_less_than_its_own(monkeypatch):
    hollow(monkeypatch, "vllm", "vllm.distributed", "vllm.distributed.eplb")
    monkeypatch.setitem(
        sys.modules, "vllm.config.parallel", Settings(EPLBPolicyOption=Literal["default"])
    )
    load_plugin("vllm.general_plugins")
    module = importlib.import_module("vllm.distributed.eplb.policy")
    theirs, ours = (
        module.EPLB_POLICIES["default"](),
        pickle.loads(pickle.dumps(module.EPLB_POLICIES["moeity"]())),
    )
    before, after = (module.EplbStats(load.int(), 72, 1, 1, 8) for load in loads())
    old = theirs.rebalance_experts(before)
    their_new, our_new = (policy.rebalance_experts(after, old) for policy in (theirs, ours))
    their_imbalance, imbalance = (
        Planner(8, 72).imbalance(after.global_expert_load_window, Placement(it, 64, 8))
        for it in (their_new, our_new)
    )
    assert our_new.dtype == their_new.dtype and imbalance <= 1.01 * their_imbalance
    assert 0 < moved(old, our_new, 8) < moved(old, their_new, 8) / 4
    monkeypatch.setenv("MOEITY_MAX_MOVES", "4")
    assert 0 < moved(old, ours.rebalance_experts(after, old), 8) <= 4
    # While vLLM scales up, the old map is narrower or has holes.
    for partial in (old[:, :64], old.where(old > 0, -1)):
        assert ours.rebalance_experts(after, partial).unique().tolist() == list(range(64))


@pytest.mark.parametrize("dispatch", ["static", "dynamic"])
def test_sglangs_hook_moves_far_less_and_delivers_its_balance(monkeypatch, dispatch):
    for name in [name for name in sys.modules if name.startswith("sglang")]:
        del sys.modules[name]
    hollow(monkeypatch, "sglang", "sglang.srt")
    moe = Settings(
        ep_num_redundant_experts=8,
        ep_dispatch_algorithm=dispatch,
        eplb_algorithm="deepseek",
        moe_a2a_backend="deepep",
        elastic_ep_backend=None,
    )
    resources, context = Settings(expert_location_metadata=None), mock.Mock()
    context.get_exec, context.get_resources = lambda: Settings(moe=moe), lambda: resources
    context.get_parallel = lambda: Settings(ep_size=8, nnodes=2, elastic_ep_initial_size=None)
    context.get_device = lambda: Settings(device="cpu")
    monkeypatch.setitem(sys.modules, "sglang.srt.runtime_context", context)
    location = importlib.import_module("sglang.srt.eplb.expert_location")
    model = location.ModelConfigForExpertLocation(8, 64, 4)
    monkeypatch.setattr(location, "_prefer_same_node_experts", lambda: True)
    monkeypatch.setattr(type(model), "from_model_config", staticmethod(lambda _: model))
    before, after = loads()

    def rebalance(load):
        """The map, and the imbalance that SGLang's own tables deliver."""
        rows = torch.zeros(8, 72)
        for rank in range(8):
            monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            made = location.ExpertLocationMetadata.init_by_eplb(None, load[None].int())
            table, chosen = made.physical_to_logical_map, made.logical_to_rank_dispatch_physical_map
            even = (load / made.logical_to_all_physical_map_num_valid).gather(1, table)
            rows = rows + even if chosen is None else rows.scatter_add(1, chosen, load)
        ranks = rows.view(8, 8, 9).sum(2)
        return made, float((ranks.amax(1) / ranks.mean(1)).mean())

    load_plugin("sglang.srt.plugins")
    (their_old, _), (their_new, their_imbalance) = rebalance(before), rebalance(after)
    assert location.ExpertLocationMetadata.init_by_eplb.__module__.startswith("sglang")
    monkeypatch.setenv("MOEITY_SGLANG", "1")
    load_plugin("sglang.srt.plugins")
    resources.expert_location_metadata = old = rebalance(before)[0]
    new, imbalance = rebalance(after)
    maps = [it.physical_to_logical_map for it in (old, new, their_old, their_new)]
    assert imbalance <= 1.01 * their_imbalance
    assert 0 < moved(*maps[:2], 8) < moved(*maps[2:], 8) / 4
    old.update(new, list(range(8)))
