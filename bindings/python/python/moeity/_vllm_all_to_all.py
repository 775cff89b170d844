"""The exchange as the steps before and after the experts in vLLM's modular MoE kernel."""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe import all2all_utils, modular_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceContiguous,
    TopKWeightAndReduceDelegate,
)
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.platforms import current_platform

from ._all_to_all import AllToAll, Shape, shared

# Steps of up to this many tokens a rank take the low-latency protocol, as do all in a graph.
DECODING_TOKENS = 256


@cache
def install() -> None:
    theirs = all2all_utils.maybe_make_prepare_finalize

    @wraps(theirs)
    def make(moe: Any, *arguments: Any, **options: Any) -> Any:
        parallel = moe.moe_parallel_config
        if parallel.all2all_backend != "moeity" or not parallel.use_all2all_kernels:
            return theirs(moe, *arguments, **options)
        if options.get("use_monolithic"):
            raise ValueError("moeity cannot serve experts that route; choose another --moe-backend")
        return MoeityPrepareAndFinalize(moe)

    # Its callers import it by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get("maybe_make_prepare_finalize") is theirs:
            vars(module).update(maybe_make_prepare_finalize=make)


def _quantized(rows: Tensor, config: Any) -> tuple[Tensor, Tensor | None]:
    quantized: tuple[Tensor, Tensor | None] = moe_kernel_quantize_input(
        rows,
        config.a1_gscale if config.use_nvfp4_w4a4 else config.a1_scale,
        quant_dtype=config.quant_dtype,
        per_act_token_quant=config.per_act_token_quant,
        block_shape=config.block_shape,
        is_scale_swizzled=config.is_scale_swizzled,
        mx_alignment=config.mx_alignment,
    )
    return quantized


class MoeityPrepareAndFinalize(modular_kernel.FusedMoEPrepareAndFinalizeModular):  # type: ignore[misc]
    """Block-scaled FP8 rows travel quantised. Other rows are quantised where they arrive."""

    def __init__(self, moe: Any) -> None:
        super().__init__()
        config = get_current_vllm_config()
        if config.parallel_config.enable_elastic_ep:
            raise ValueError("moeity's ranks are fixed, so it cannot serve --enable-elastic-ep")
        self._moe, self._parallel = moe, moe.moe_parallel_config
        captured = config.compilation_config.max_cudagraph_capture_size or 0
        self._decoding_tokens = min(max(DECODING_TOKENS, captured), moe.max_num_tokens)

    def post_init_setup(self, fused_experts: Any) -> None:
        moe, config = self._moe, fused_experts.quant_config
        shape = Shape(moe.num_experts, moe.experts_per_token, moe.hidden_dim, moe.in_dtype)
        self._sends_quantized = (
            config.quant_dtype == current_platform.fp8_dtype()
            and config.is_block_quantized
            and not fused_experts.expects_unquantized_inputs
        )
        if self._sends_quantized:
            scales = torch.float32, -(-moe.hidden_dim // config.block_shape[1])
            shape = shape._replace(payload=(config.quant_dtype, moe.hidden_dim), scales=scales)
        manager = all2all_utils.get_ep_all2all_manager()

        def connected(tokens: int, is_for_decoding: bool) -> AllToAll:
            group, device, tokens = manager.cpu_group, torch.device(moe.device), self._share(tokens)
            return shared(group, device, shape, tokens, is_for_decoding, manager.internode)

        self._decoding = self._prefill = self._open = connected(self._decoding_tokens, True)
        if moe.max_num_tokens > self._decoding_tokens:
            self._prefill = connected(moe.max_num_tokens, False)

    def _share(self, tokens: int) -> int:
        """What each tensor-parallel rank sends of a batch."""
        return -(-tokens // int(self._parallel.sp_size))

    def _most_sent(self) -> int | None:
        """The most tokens that any rank sends in this step, if all ranks know it."""
        sizes = get_forward_context().dp_metadata
        if sizes is None or self._parallel.pcp_size > 1:
            return None
        return self._share(int(sizes.num_tokens_across_dp_cpu.max()))

    @property
    def activation_format(self) -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def max_num_tokens_per_rank(self) -> None:
        return None

    def num_dispatchers(self) -> int:
        return int(self._parallel.ep_size)

    def output_is_reduced(self) -> bool:
        return True

    def prepare(
        self,
        a1: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        num_experts: int,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Tensor, Tensor | None, None, Tensor, Tensor]:
        if apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise ValueError("the router's weights can go on the input only with a top-k of 1")
            a1 = a1 * topk_weights.to(a1.dtype)
        rows, scales = _quantized(a1, quant_config) if self._sends_quantized else (a1, None)
        most = self._most_sent()
        is_small = most is not None and most <= self._decoding.max_tokens
        self._open = self._decoding if is_small else self._prefill
        rows, scales, ids, weights = self._open.dispatch(rows, topk_ids, topk_weights, scales, most)
        is_due = quant_config.quant_dtype is not None and not self._sends_quantized
        if is_due and not defer_input_quant:
            # An unused row may hold anything, and must not decide a scale that all rows share.
            rows, scales = _quantized(rows.where((ids >= 0).any(1, keepdim=True), 0), quant_config)
        # Not all of vLLM's experts skip -1, but all skip another rank's expert.
        own = self._open.experts
        ids = torch.where(ids < 0, own.stop % num_experts, ids + own.start)
        return rows, scales, None, ids, weights

    def finalize(
        self,
        output: Tensor,
        fused_expert_output: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> None:
        sums = fused_expert_output
        if len(sums):
            if isinstance(weight_and_reduce_impl, TopKWeightAndReduceDelegate):
                weight_and_reduce_impl = TopKWeightAndReduceContiguous()
            sums = weight_and_reduce_impl.apply(
                None, sums, topk_weights, topk_ids, apply_router_weight_on_input
            )
        self._open.combine(sums, out=output)
