"""What a forward pass's arguments say of its tokens: which are padding, and if it is decoding."""

from __future__ import annotations

import threading
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["prefill", "decode"] | None


def _padding(mask: Any, cache: Any, batch: int, length: int) -> Tensor | None:
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    if not isinstance(mask, Tensor) or mask.shape[0] != batch:
        return None
    if mask.dim() == 2 and mask.shape[1] >= length:
        # A static cache's mask goes on past these tokens, and its length is a tensor.
        seen = cache.get_seq_length() if hasattr(cache, "get_seq_length") else 0
        seen = seen.to(mask.device) if isinstance(seen, Tensor) else seen
        columns, width = torch.arange(length, device=mask.device) + seen, mask.shape[1]
        return ((mask[:, columns.clamp(max=width - 1)] == 0) & (columns < width)).flatten()
    if mask.dim() == 4 and mask.shape[2] == length > 1:
        # `generate` makes these for a static cache. Its padding attends to nothing.
        attends = mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask != 0
        return ~attends.any(3).any(1).flatten()
    return None


class Pass(threading.local):
    """The pass that this thread is in."""

    def __init__(self) -> None:
        self.kind: Kind = None
        self.padding: Tensor | None = None
        # The blocks set it, since a compiled pass cannot trace a size that depends on values.
        self.padded_rows: Tensor | None = None

    def begin(self, arguments: dict[str, Any]) -> None:
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if tokens is not None and tokens.dim() >= 2:
            batch, length = tokens.shape[:2]
            self.kind = "decode" if length == 1 else "prefill"
            # transformers has renamed this argument.
            cache = arguments.get("cache")
            cache = arguments.get("past_key_values") if cache is None else cache
            self.padding = _padding(arguments.get("attention_mask"), cache, batch, length)

    def end(self) -> None:
        self.kind, self.padding = None, None

    def padding_of(self, ids: Tensor) -> Tensor | None:
        # A block that takes only some of the tokens does not say which.
        if self.padding is None or self.padding.shape[0] != ids.shape[0]:
            return None
        return self.padding


def is_capturing(like: Tensor) -> bool:
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def rows_of(padding: Tensor | None) -> Tensor | None:
    """The padded rows, if there are any. This waits for the device, which a capture cannot."""
    if padding is None or is_capturing(padding):
        return None
    rows = padding.nonzero().flatten()
    return rows if len(rows) else None
