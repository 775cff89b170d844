"""The plugin inside the installed vLLM, on its CPU platform. `.ci/steps/engines` runs this."""

import pickle
import sys
from dataclasses import asdict

import pytest
import torch
from engine_support import (
    EXPERTS,
    block_weights,
    in_own_process,
    on_ranks,
    pretend_version,
    qwen_config,
    qwen_output,
    tokens_of,
)
from moeity import Placement, Planner
from test_balance import loads, moved

pytestmark = pytest.mark.real
pytest.importorskip("vllm", reason="needs vLLM, which .ci/steps/engines installs")

from vllm import distributed  # noqa: E402
from vllm.config import ParallelConfig, set_current_vllm_config  # noqa: E402
from vllm.distributed.eplb.policy import EPLB_POLICIES, EplbStats  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.fused_moe import all2all_utils  # noqa: E402
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import (  # noqa: E402
    CPUUnquantizedExperts,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel  # noqa: E402
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

OURS = "--all2all-backend", "moeity"


def parsed(folder, *flags):
    """The arguments of `vllm serve`. Making the parser loads the plugins."""
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    common = "--skip-tokenizer-init --enforce-eager --dtype float32 --enable-expert-parallel"
    sizes = "--max-num-batched-tokens 512 --max-num-seqs 8"
    arguments = parser.parse_args(["--model", str(folder), *common.split(), *sizes.split(), *flags])
    return AsyncEngineArgs.from_cli_args(arguments)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    qwen_config().save_pretrained(folder)
    return folder


class TorchExperts(CPUUnquantizedExperts):
    """In place of vLLM's kernel, which its wheel has only for GPUs."""

    @property
    def expects_unquantized_inputs(self):
        return False

    def process_weights_after_loading(self, layer):
        pass

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **rest):
        assert topk_ids.min() >= 0
        self.rows, rows, scales = hidden_states, hidden_states.float(), rest["a1q_scale"]
        if scales is not None:
            rows = rows * scales.repeat_interleave(128, 1)
        sums = torch.zeros_like(output)
        for expert in range(len(w1)):
            tokens, slots = (expert_map[topk_ids] == expert).nonzero(as_tuple=True)
            gate, up = (rows[tokens] @ w1[expert].T).chunk(2, 1)
            outputs = (torch.nn.functional.silu(gate) * up) @ w2[expert].T
            sums.index_add_(0, tokens, outputs * topk_weights[tokens, slots, None])
        output.copy_(sums)


def block_on_rank(config, folder, rank):
    """Sets a rank up as vLLM's worker does, and loads a block through vLLM's own loader."""
    parallel = config.parallel_config
    parallel.data_parallel_rank, local_rank = divmod(rank, parallel.tensor_parallel_size)
    ranks, store = parallel.world_size_across_dp, f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, world_size=ranks, rank=rank)
    distributed.init_distributed_environment(parallel.world_size, local_rank, store, 0, "gloo")
    distributed.initialize_model_parallel(parallel.tensor_parallel_size)
    block = Qwen3MoeSparseMoeBlock(config, "model.layers.0.mlp")
    layer, (router, gate_up, down) = block.experts.routed_experts, block_weights()
    block.gate.weight.data.copy_(router)
    for expert in range(EXPERTS):
        gate, up = gate_up[expert].chunk(2)
        for shard, values in ("w1", gate), ("w3", up), ("w2", down[expert]):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            layer.weight_loader(getattr(layer, name), values, name, shard, expert)
    layer.quant_method.experts_cls = TorchExperts
    for it in block.gate, layer:
        it.quant_method.process_weights_after_loading(it)
    return block


def forward(block, config, counts):
    """A step in which each data-parallel rank has its own number of tokens."""
    rank = config.parallel_config.data_parallel_rank
    tokens, counts = tokens_of(rank, counts[rank]), torch.tensor(counts, dtype=torch.int32)
    with set_forward_context(None, config, len(tokens), counts):
        return tokens, block(tokens.clone())


@in_own_process
def test_the_documented_flags_pass_vllms_validation_and_others_still_fail(model, monkeypatch):
    # vLLM balances only on GPUs, and the checks that follow are the same on each platform.
    monkeypatch.setattr(type(current_platform), "supports_eplb", classmethod(lambda _: True))
    flags = "-dp", "2", "-tp", "2", "--enable-eplb", "--eplb-config", '{"policy": "moeity"}'
    parallel = parsed(model, *OURS, *flags).create_engine_config().parallel_config
    assert (parallel.all2all_backend, parallel.eplb_config.policy) == ("moeity", "moeity")
    assert parallel.use_sequence_parallel_moe
    with pytest.raises(ValueError, match="Unknown EPLB policy: other"):
        parsed(model, *flags[:-1], '{"policy": "other"}').create_engine_config()
    with pytest.raises(ValueError, match="all2all_backend"):
        ParallelConfig(all2all_backend="other")


@pytest.mark.parametrize("flags", [[], ["--all2all-backend", "moeity"]])
@in_own_process
def test_an_unknown_version_has_the_policy_and_is_named_only_to_who_asks(tmp_path, caplog, flags):
    pretend_version(tmp_path, "vllm", "0.35.01")
    sys.argv[1:], message = flags, "knows vllm 0.35.0, but found 0.35.01"
    load_general_plugins()
    assert (message in caplog.text) == bool(flags)
    assert EPLB_POLICIES["moeity"].__module__ == "moeity.vllm"
    assert ParallelConfig(eplb_config={"policy": "moeity"}).eplb_config.policy == "moeity"
    with pytest.raises(ValueError, match=message):
        ParallelConfig(all2all_backend="moeity")


@in_own_process
def test_the_policy_is_found_by_name_and_moves_far_less_than_vllms(monkeypatch):
    load_general_plugins()
    theirs, ours = EPLB_POLICIES["default"](), pickle.loads(pickle.dumps(EPLB_POLICIES["moeity"]()))
    before, after = (EplbStats(load.int(), 72, 1, 1, 8) for load in loads())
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
    for partial_map in (old[:, :64], old.where(old > 0, -1)):
        assert ours.rebalance_experts(after, partial_map).unique().tolist() == list(range(64))


@in_own_process
def test_a_vllm_that_does_not_ask_keeps_its_own_all_to_all(model, tmp_path):
    theirs, plain = all2all_utils.maybe_make_prepare_finalize, asdict(ParallelConfig())
    config = parsed(model, "-dp", "2").create_engine_config()
    assert asdict(ParallelConfig()) == plain

    def work(rank):
        with set_current_vllm_config(config):
            layer = block_on_rank(config, tmp_path, rank).experts.routed_experts
        assert type(layer.quant_method.moe_kernel.prepare_finalize).__module__.startswith("vllm.")
        assert all2all_utils.maybe_make_prepare_finalize is theirs

    on_ranks(2, work)


@pytest.mark.parametrize("tensor_ranks", [1, 2])
@in_own_process
def test_vllms_block_gives_transformers_output_over_our_exchange(model, tmp_path, tensor_ranks):
    config = parsed(model, *OURS, "-dp", "2", "-tp", str(tensor_ranks)).create_engine_config()

    def work(rank):
        with set_current_vllm_config(config):
            block = block_on_rank(config, tmp_path, rank)
            kernel = block.experts.routed_experts.quant_method.moe_kernel
            assert type(kernel.prepare_finalize).__name__ == "MoeityPrepareAndFinalize"
            for counts in [5, 3], [512, 1], [1, 1], [40, 300], [256, 256]:
                tokens, output = forward(block, config, counts)
                torch.testing.assert_close(output, qwen_output(tokens), rtol=1e-4, atol=1e-4)
                if max(counts) <= 256:
                    # A graph needs a shape that does not depend on the routes.
                    each = -(-max(counts) // tensor_ranks)
                    assert len(kernel.fused_experts.rows) == 2 * tensor_ranks * each
            with pytest.raises(ValueError, match=f"limit is {512 // tensor_ranks}"):
                forward(block, config, [600, 600])

    on_ranks(2 * tensor_ranks, torch.inference_mode()(work))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8], ids=["sent", "on_arrival"])
@in_own_process
def test_the_experts_get_rows_as_vllm_quantises_them(model, tmp_path, dtype):
    config = parsed(model, *OURS, "-dp", "2").create_engine_config()

    def work(rank):
        with set_current_vllm_config(config):
            block = block_on_rank(config, tmp_path, rank)
            method = block.experts.routed_experts.quant_method
            scheme = FusedMoEQuantConfig.make(dtype, block_shape=[128, 128])
            method.moe_kernel = make_moe_kernel(scheme, method.moe, TorchExperts)
            for counts in [5, 3], [2, 9]:
                tokens, output = forward(block, config, counts)
                expected = qwen_output(tokens)
                assert method.moe_kernel.fused_experts.rows.dtype == dtype
                # Both keep at least four bits of each value.
                assert (output - expected).norm() < expected.norm() / 8

    on_ranks(2, torch.inference_mode()(work))
