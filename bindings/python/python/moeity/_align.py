"""vLLM's moe_align_block_size."""

from __future__ import annotations

import sys
from functools import cache

import numpy as np

from ._arrays import Array, dtype_name, empty, is_tensor
from ._native import Layout, Moe, Spec

_MAX_EXPERTS = 2048


@cache
def _plan(experts: int, has_map: bool) -> tuple[Spec, Moe]:
    # Each id stands for a token of its own, which gives the same flat indices.
    # Engines mark a skipped slot with the id `experts`. As an identity expert, that gets no row.
    skipped = int(experts < _MAX_EXPERTS)
    spec = Spec(experts, 1, identity_experts=skipped, local_experts=experts if has_map else None)
    return spec, Moe(spec)


def moe_align_block_size(
    topk_ids: Array,
    block_size: int,
    num_experts: int,
    expert_map: Array | None = None,
    pad_sorted_ids: bool = False,
    ignore_invalid_experts: bool = False,
    return_scatter_idx: bool = False,
) -> tuple[Array, ...]:
    """Returns sorted_token_ids, expert_ids and num_tokens_post_padded, and scatter_idx if asked.

    The arguments, sizes and padding are vLLM's. Within an expert, ids ascend. An id of -1 or
    `num_experts` is skipped.
    """
    keeps_remote = expert_map is not None and not ignore_invalid_experts
    if return_scatter_idx and keeps_remote:
        raise ValueError("`return_scatter_idx` with an expert_map needs ignore_invalid_experts")
    spec, moe = _plan(num_experts, expert_map is not None)
    ids, layout = topk_ids.reshape(-1, 1), Layout.aligned(block_size)
    if dtype_name(ids.dtype) not in ("int32", "uint32", "int64"):
        raise TypeError(f"`topk_ids` has type {ids.dtype}, expected int32 or int64")
    ids = ids.contiguous() if is_tensor(ids) else np.ascontiguousarray(ids)
    rows = layout.rows(spec, len(ids))
    length = -(-rows // block_size) * block_size if pad_sorted_ids else rows
    indices = empty(ids, [length], "int32")
    if length > rows:
        indices[rows:] = len(ids)
    found = moe.sort(
        ids,
        layout.keep_remote() if keeps_remote else layout,
        outputs=["block_experts", "total", *["positions"] * return_scatter_idx],
        expert_map=expert_map,
        out={"indices": indices},
    )
    results = indices, found["block_experts"], found["total"]
    if not return_scatter_idx:
        return results
    library = sys.modules["torch"] if is_tensor(ids) else np
    own = library.arange(len(ids), dtype=library.int32, device=ids.device)[:, None]
    return *results, library.where(found["positions"] < 0, found["positions"], own)
