"""Registering with the installed transformers, whose older releases lack some parts."""

from __future__ import annotations

import re
from contextlib import suppress

import transformers

from .hook import NAME, experts_forward

_COMPLETE = "5.27.1"
"""The release that all parts were written for."""


def _numbers(version: str) -> list[int]:
    return [int(it) for it in re.findall(r"\d+", version)[:3]]


def shortfall(version: str = _COMPLETE) -> str | None:
    """What to tell a user whose transformers is older than `version`."""
    if _numbers(transformers.__version__) >= _numbers(version):
        return None
    return f"needs transformers {version} or later, but found {transformers.__version__}"


def register() -> None:
    if reason := shortfall("5.0.0"):
        raise ImportError(f"moeity.transformers {reason}")
    from transformers import modeling_utils
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
    # Without these parts, transformers loads a quantised checkpoint in its own way.
    with suppress(ImportError):
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

        ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
        from .quantized import keeping_experts

        # It is the only step of loading that sees both the checkpoint's format and the experts'.
        loader = vars(modeling_utils)
        loader["get_hf_quantizer"] = keeping_experts(loader["get_hf_quantizer"])
