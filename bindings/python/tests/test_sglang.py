"""The plugin inside the installed SGLang, on the CPU. `.ci/steps/engines` runs this."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from engine_support import (
    EXPERTS,
    HIDDEN,
    INNER,
    PATIENCE,
    TOP_K,
    block_weights,
    in_own_process,
    on_ranks,
    pretend_version,
    qwen_config,
    qwen_output,
    tokens_of,
)
from test_balance import loads, moved
from torch.overrides import TorchFunctionMode

pytestmark = pytest.mark.real
pytest.importorskip("sglang", reason="needs SGLang, which .ci/steps/engines installs")

from sglang.srt import distributed  # noqa: E402
from sglang.srt import runtime_context as context  # noqa: E402
from sglang.srt.eplb import expert_distribution  # noqa: E402
from sglang.srt.eplb import expert_location as location  # noqa: E402
from sglang.srt.layers import dp_attention  # noqa: E402
from sglang.srt.layers.moe.fused_moe_triton import layer as fused  # noqa: E402
from sglang.srt.layers.moe.utils import initialize_moe_config  # noqa: E402
from sglang.srt.model_executor.runner_utils import deepep_adapter  # noqa: E402
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import prepare_server_args  # noqa: E402

Metadata = location.ExpertLocationMetadata
DEEPEP = "--moe-a2a-backend deepep"


def parsed(folder, flags, variable=None, **sizes):
    """Loads the plugins and checks the arguments, as `sglang serve` does."""
    if variable:
        os.environ[variable] = "1"
    config = qwen_config()
    config.update(sizes)
    config.save_pretrained(folder)
    load_plugins()
    common = "--device cpu --dtype float32 --skip-tokenizer-init --chunked-prefill-size 512"
    arguments = prepare_server_args(["--model-path", str(folder), *f"{common} {flags}".split()])
    arguments.resolve_once()
    return arguments


def become_rank(arguments, rank):
    context.publish(arguments, role="scheduler", ranks=context.SpawnRanks(rank, gpu_id=rank))
    initialize_moe_config()


def join_group(arguments, folder, rank):
    become_rank(arguments, rank)
    distributed.init_distributed_environment(2, rank, f"file://{folder}/store", rank, "gloo")
    distributed.initialize_model_parallel()
    dp_attention.initialize_dp_attention(arguments)


def without_minus_one(dispatcher, received):
    """SGLang's GPU runners skip an id of -1. Its PyTorch experts take only distinct, real ids."""
    weights, ids, _ = received.topk_output
    others = (ids.amax(1, keepdim=True).clamp(min=0) + torch.arange(1, TOP_K + 1)) % (EXPERTS // 2)
    routes = received.topk_output._replace(
        topk_ids=ids.where(ids >= 0, others), topk_weights=weights.where(ids >= 0, 0)
    )
    return received._replace(topk_output=routes)


def loaded_block():
    block = Qwen3MoeSparseMoeBlock(0, qwen_config())
    layer, (router, gate_up, down) = block.experts, block_weights()
    block.gate.weight.data.copy_(router)
    for expert in range(EXPERTS):
        gate, up = gate_up[expert].chunk(2)
        for shard, values in ("w1", gate), ("w3", up), ("w2", down[expert]):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            layer.weight_loader(getattr(layer, name), values, name, shard, expert)
    layer.dispatcher.register_post_dispatch_hook(without_minus_one)
    return block


@in_own_process
def test_sglangs_block_gives_transformers_output_over_our_exchange(tmp_path, monkeypatch):
    flags = f"{DEEPEP} --tp-size 2 --expert-distribution-recorder-mode stat"
    arguments = parsed(tmp_path, flags, "MOEITY_SGLANG_A2A")

    def work(rank):
        join_group(arguments, tmp_path, rank)
        block = loaded_block()
        assert type(block.experts.dispatcher).__name__ == "MoeityDispatcher"
        steps = [(True, [512, 3]), (False, [5, 128]), (False, [0, 1]), (True, [7, 0])]
        for is_prefill, counts in [*steps, (True, [0, 0])]:
            deepep_adapter.DeepEPCudaGraphRunnerAdapter().capture(is_prefill)
            dp_attention.set_is_extend_in_batch(is_prefill)
            tokens = tokens_of(rank, counts[rank])
            torch.testing.assert_close(block(tokens), qwen_output(tokens), rtol=1e-4, atol=1e-4)
        dp_attention.set_is_extend_in_batch(False)
        with pytest.raises(ValueError, match="raise SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS"):
            block(tokens_of(rank, 129))

        # The balancer's load must come from the router, since DeepEP is not there to count it.
        monkeypatch.setattr(expert_distribution, "get_device", lambda: "cpu")
        trivial = Metadata.init_trivial(context.process_model_config(), rank)
        counter = expert_distribution._SinglePassGatherer.init_new(trivial, rank)
        assert isinstance(counter, expert_distribution._SelectExpertsSinglePassGatherer)
        # DeepSeek's block applies this factor itself, so the runner must not.
        layer = fused.FusedMoE(EXPERTS, HIDDEN, INNER, 1, TOP_K, routed_scaling_factor=2.5)
        assert layer.runner.config.routed_scaling_factor is None
        with pytest.raises(ValueError, match="outputs the model sums itself"):
            fused.FusedMoE(EXPERTS, HIDDEN, INNER, 1, TOP_K, no_combine=True, inplace=False)

    on_ranks(2, torch.inference_mode()(work))


@in_own_process
def test_nothing_changes_unasked():
    theirs = Metadata.init_by_eplb, fused.create_moe_dispatcher
    load_plugins()
    assert (Metadata.init_by_eplb, fused.create_moe_dispatcher) == theirs


@in_own_process
def test_an_unknown_version_has_the_balancer_but_not_the_all_to_all(tmp_path, caplog, monkeypatch):
    pretend_version(tmp_path, "sglang", "1.1.0")
    os.environ["MOEITY_SGLANG_A2A"], theirs = "1", fused.create_moe_dispatcher
    flags = f"{DEEPEP} --tp-size 8 --enable-eplb --ep-num-redundant-experts 8"
    become_rank(parsed(tmp_path, flags, "MOEITY_SGLANG", num_experts=64, num_hidden_layers=8), 0)
    assert fused.create_moe_dispatcher is theirs
    for part in "balancer", "all-to-all is off: it":
        assert f"{part} knows sglang 1.0.1, but found 1.1.0" in caplog.text

    loader = Mock(wraps=Metadata.init_by_mapping)
    monkeypatch.setattr(Metadata, "init_by_mapping", loader)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    made = Metadata.init_by_eplb(context.process_model_config(), loads()[0][None].int())
    assert torch.equal(made.physical_to_logical_map, loader.call_args.args[1])
    assert made.physical_to_logical_map[0].unique().tolist() == list(range(64))


def test_a_new_process_loads_both_parts_before_any_of_sglangs_layers():
    """SGLang only logs a plugin or a hook that fails."""
    script = """
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
assert HookRegistry._patched and HookRegistry._patched == set(HookRegistry._hooks)
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
assert ExpertLocationMetadata.init_by_eplb.__module__ == "moeity.sglang"
"""
    asked = os.environ | {"MOEITY_SGLANG": "1", "MOEITY_SGLANG_A2A": "1"}
    subprocess.run([sys.executable, "-c", script], env=asked, timeout=PATIENCE, check=True)


class OnDevice(torch.Tensor):
    """What a `to` has made, and whatever is computed from it."""


class Waits(TorchFunctionMode):
    """Counts the reads that would wait for the device if it were a GPU."""

    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result, name = function(*arguments, **options or {}), function.__name__
        if name in ("item", "tolist", "cpu") and isinstance(arguments[0], OnDevice):
            self.count += 1
        if name == "cpu":
            return result.as_subclass(torch.Tensor)
        return result.as_subclass(OnDevice) if name == "to" and "cpu" in arguments[1:] else result


@pytest.mark.parametrize("dispatch", ["static", "dynamic"])
@in_own_process
def test_the_balancer_moves_far_less_and_delivers_its_balance(tmp_path, monkeypatch, dispatch):
    flags = f"{DEEPEP} --tp-size 8 --enable-eplb --ep-num-redundant-experts 8"
    flags += f" --ep-dispatch-algorithm {dispatch}"
    theirs = Metadata.init_by_eplb
    become_rank(parsed(tmp_path, flags, "MOEITY_SGLANG", num_experts=64, num_hidden_layers=8), 0)
    model, (before, after) = context.process_model_config(), loads()

    def rebalance(balancer, load):
        """The map, and the imbalance that SGLang's own tables deliver."""
        rows = torch.zeros(8, 72)
        for rank in range(8):
            monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
            made = balancer(model, load[None].int())
            table, chosen = made.physical_to_logical_map, made.logical_to_rank_dispatch_physical_map
            even = (load / made.logical_to_all_physical_map_num_valid).gather(1, table)
            rows = rows + even if chosen is None else rows.scatter_add(1, chosen, load)
        ranks = rows.view(8, 8, 9).sum(2)
        return made, float((ranks.amax(1) / ranks.mean(1)).mean())

    (their_old, _), (their_new, their_imbalance) = (rebalance(theirs, it) for it in (before, after))
    old, _ = rebalance(Metadata.init_by_eplb, before)
    location.set_global_expert_location_metadata(old)
    new, imbalance = rebalance(Metadata.init_by_eplb, after)
    maps = [it.physical_to_logical_map for it in (old, new, their_old, their_new)]
    assert imbalance <= 1.01 * their_imbalance
    assert 0 < moved(*maps[:2], 8) < moved(*maps[2:], 8) / 4

    with Waits() as our_waits:
        made = Metadata.init_by_eplb(model, after[None].int())
    with Waits() as loader_waits:
        loaded = Metadata.init_by_mapping(model, maps[1], 7 if dispatch == "static" else None)
    assert our_waits.count <= 3 and loader_waits.count > 8 * 72
    for name, table in vars(loaded).items():
        if torch.is_tensor(table):
            assert table.tolist() == getattr(made, name).tolist(), name
    old.update(new, list(range(8)))
