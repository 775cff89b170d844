"""The exchange as SGLang's token dispatcher, where it would use DeepEP's.

SGLang's models ask for DeepEP by name to choose their expert-parallel path, so we keep that name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.eplb import expert_distribution
from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from ._all_to_all import AllToAll, Shape, shared


def _refuse_what_needs_deepep(config: Any) -> None:
    runner, settings = config.runner_backend, context.get_exec().moe
    if runner is None or not (runner.is_triton() or runner.is_deep_gemm()):
        raise ValueError(
            "moeity serves --moe-runner-backend triton and deep_gemm, but this layer has "
            + ("a kernel of its own" if runner is None else runner.value)
        )
    refused = {
        "--enable-two-batch-overlap": utils.is_tbo_enabled(),
        "--enable-single-batch-overlap": utils.is_sbo_enabled(),
        "SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO": (
            envs.SGLANG_BLACKWELL_OVERLAP_SHARED_EXPERTS_OUTSIDE_SBO.get()
        ),
        "--elastic-ep-backend": settings.elastic_ep_backend is not None,
        "experts whose outputs the model sums itself": config.no_combine,
    }
    if reasons := [reason for reason, is_on in refused.items() if is_on]:
        raise ValueError(f"moeity's all-to-all cannot serve {' or '.join(reasons)}")


class MoeityDispatcher(BaseDispatcher):  # type: ignore[misc]
    """Hands SGLang's runners their standard input: float rows, and local ids or -1."""

    # SGLang's layers read these of a dispatcher whose output is standard.
    expert_mask_gpu = local_expert_mapping = None

    def __init__(self, config: Any) -> None:
        super().__init__()
        _refuse_what_needs_deepep(config)
        self.runner_backend = config.runner_backend
        # On DeepEP's path the model applies this factor, and on standard input the runner does.
        config.routed_scaling_factor = None
        parallel, schedule = context.get_parallel(), context.get_schedule()
        group, spans_hosts = parallel.tp_group, parallel.nnodes > parallel.pp_size
        shape = Shape(config.num_experts, config.top_k, config.hidden_size, config.params_dtype)

        def connected(tokens: int, is_for_decoding: bool) -> AllToAll:
            device = torch.device(group.device)
            return shared(group.cpu_group, device, shape, tokens, is_for_decoding, spans_hosts)

        self._mode = utils.get_deepep_mode()
        self._exchanges: dict[Any, AllToAll] = {}
        decoding_tokens = envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get()
        if self._mode.enable_low_latency():
            self._exchanges[utils.DeepEPMode.LOW_LATENCY] = connected(decoding_tokens, True)
        if self._mode.enable_normal():
            # Without chunks, a batch may be one request of the model's whole context.
            prefill_tokens = context.max_prefill_buffer_tokens() or max(
                schedule.max_prefill_tokens, context.process_model_config().context_len
            )
            tokens = max(prefill_tokens, decoding_tokens, schedule.max_running_requests or 0)
            self._exchanges[utils.DeepEPMode.NORMAL] = connected(tokens, False)

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> Any:
        mode = self._mode.resolve(get_is_extend_in_batch())
        self._open = self._exchanges[mode]
        if mode.is_low_latency() and len(hidden_states) > self._open.max_tokens:
            raise ValueError(
                f"moeity got {len(hidden_states)} tokens at low latency; raise "
                f"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK from {self._open.max_tokens}"
            )
        rows, _, ids, weights = self._open.dispatch(
            hidden_states, topk_output.topk_ids, topk_output.topk_weights
        )
        # An unused row may hold anything, and must not decide a scale that all rows share.
        rows = rows.where((ids >= 0).any(1, keepdim=True), 0)
        return StandardDispatchOutput(rows, None, StandardTopKOutput(weights, ids, None))

    def combine(self, combine_input: Any) -> Tensor:
        return self._open.combine(combine_input.hidden_states)


def _is_asked() -> bool:
    return bool(utils.get_moe_a2a_backend().is_deepep())


def _dispatcher(theirs: Callable[..., Any], moe_runner_config: Any, quant_method: Any) -> Any:
    if _is_asked():
        return MoeityDispatcher(moe_runner_config)
    return theirs(moe_runner_config, quant_method)


def _layer_class(theirs: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    chosen = theirs(*arguments, **options)
    return FusedMoE if chosen is DeepEPMoE and _is_asked() else chosen


def _dispatch(
    theirs: Callable[..., Any], layer: Any, hidden_states: Tensor, topk_output: Any, quantized: Any
) -> Any:
    # A model's quantised copy is of the rows that leave, not of those that arrive.
    is_ours = isinstance(layer.dispatcher, MoeityDispatcher)
    return theirs(layer, hidden_states, topk_output, None if is_ours else quantized)


def _load_counter(theirs: Callable[..., Any], expert_location_metadata: Any, rank: int) -> Any:
    # Otherwise SGLang would wait for counts from DeepEP's dispatcher, and record no load.
    if _is_asked() and context.get_exec().moe.expert_distribution_recorder_mode != "per_token":
        return expert_distribution._SelectExpertsSinglePassGatherer(expert_location_metadata, rank)
    return theirs(expert_location_metadata, rank)


def _leave_deepeps_buffer(theirs: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """Graphs switch the mode of DeepEP's buffer, which does not exist."""


def install() -> None:
    """SGLang applies these hooks once it has loaded its plugins."""
    hooks: dict[str, Callable[..., Any]] = {
        "layers.moe.fused_moe_triton.layer.create_moe_dispatcher": _dispatcher,
        "layers.moe.fused_moe_triton.layer.FusedMoE._dispatch_with_pre_quant": _dispatch,
        "layers.moe.ep_moe.layer.get_moe_impl_class": _layer_class,
        "layers.moe.token_dispatcher.deepep.DeepEPBuffer.set_dispatch_mode": _leave_deepeps_buffer,
        "eplb.expert_distribution._SinglePassGatherer.init_new": _load_counter,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
