"""Loading FP8 and MXFP4 checkpoints with their experts as they are stored.

transformers expands them unless its own kernels can run, and never gives gpt-oss's to the hook.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Linear, _dequantize_fp8_weight
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from .._stacked import is_quantized
from .hook import NAME

_MXFP4_BLOCK = 32


def _has_fp8_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


class _Fp8(FineGrainedFP8HfQuantizer):
    """Expands only the dense layers, and only where transformers cannot run them."""

    _has_expanded = False

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        super()._process_model_after_weight_loading(model, **options)  # type: ignore[no-untyped-call]
        dtype = model.config.dtype
        for linear in (it for it in model.modules() if isinstance(it, FP8Linear)):
            weight, scales, block = linear.weight, linear.weight_scale_inv, linear.block_size
            if is_quantized(weight) and not _has_fp8_kernels(weight.device):
                rows = list(block) if block else None
                values = _dequantize_fp8_weight(weight.data, scales.data, rows, torch.float32)
                linear.weight = nn.Parameter(values.to(dtype), requires_grad=False)
                self._has_expanded = True
        return model

    def is_serializable(self) -> bool:
        return not self._has_expanded


class _Mxfp4(HfQuantizer):
    """Gives gpt-oss's own experts the checkpoint's tensors, under their names there."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        for module in model.modules():
            if type(module).__name__ != "GptOssExperts":
                continue
            for name in ("gate_up_proj", "down_proj"):
                experts, inputs, outputs = getattr(module, name).shape
                shape = experts, outputs, inputs // _MXFP4_BLOCK
                delattr(module, name)
                for part, sizes in ("blocks", (*shape, _MXFP4_BLOCK // 2)), ("scales", shape):
                    empty = torch.empty(sizes, dtype=torch.uint8, device="meta")
                    setattr(module, f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
            module.is_transposed, module._is_hf_initialized = False, True

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def _quantizer(config: Any, asked: Any) -> HfQuantizer | None:
    text = config.get_text_config(decoder=True)
    stored = getattr(config, "quantization_config", None) or getattr(
        text, "quantization_config", None
    )
    if stored is None or text._experts_implementation != NAME:
        return None
    method = stored.get("quant_method") if isinstance(stored, dict) else stored.quant_method
    if method != "fp8" and (method, text.model_type) != ("mxfp4", "gpt_oss"):
        return None
    merged: Any = AutoHfQuantizer.merge_quantization_configs(stored, asked)
    if merged.dequantize:
        return None
    config.quantization_config = merged
    return (_Fp8 if method == "fp8" else _Mxfp4)(merged, pre_quantized=True)


def keeping_experts(choose: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps transformers' choice of a quantizer, which stands for any model that is not ours."""

    @wraps(choose)
    def chosen(config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _quantizer(config, asked)
        if ours is None:
            return choose(config, asked, device_map, *args, **kwargs)
        return ours, config, device_map

    return chosen
