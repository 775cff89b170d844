"""What a forward pass's arguments say of its tokens: which are padding, and if it is decoding."""

from __future__ import annotations

import threading
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["prefill", "decode"] | None


def _padding(mask: Any, batch: int, length: int) -> Tensor | None:
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    if not isinstance(mask, Tensor) or mask.shape[0] != batch:
        return None
    if mask.dim() == 2 and mask.shape[1] >= length:
        return (mask[:, -length:] == 0).reshape(-1, 1)
    if mask.dim() == 4 and mask.shape[2] == length > 1:
        # `generate` makes these for a static cache. Its padding attends to nothing.
        attends = mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask != 0
        return ~attends.any(3).any(1).reshape(-1, 1)
    return None


class Pass(threading.local):
    """The pass that this thread is in."""

    def __init__(self) -> None:
        self.kind: Kind = None
        self.padding: Tensor | None = None

    def begin(self, arguments: dict[str, Any]) -> None:
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if tokens is not None and tokens.dim() >= 2:
            batch, length = tokens.shape[:2]
            self.kind = "decode" if length == 1 else "prefill"
            self.padding = _padding(arguments.get("attention_mask"), batch, length)

    def end(self) -> None:
        self.kind, self.padding = None, None

    def without_padding(self, ids: Tensor) -> Tensor:
        """An id of -1 is neither counted, sent nor computed."""
        # A block that takes only some of the tokens does not say which.
        if self.padding is None or self.padding.shape[0] != ids.shape[0]:
            return ids
        return ids.masked_fill(self.padding, -1)
