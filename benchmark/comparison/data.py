"""Seeded data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TOP_K = 8
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Model:
    name: str
    experts: int

    @property
    def arguments(self) -> dict[str, int | str]:
        return {"model": self.name, "experts": self.experts, "top_k": TOP_K}


DEEPSEEK, QWEN = Model("DeepSeek-V3", 256), Model("Qwen3", 128)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def normal(seed: int, *shape: int, scale: float = 1) -> Tensor:
    """bf16 values. A large tensor repeats them, with a prime period so that its rows differ."""
    count, generator = math.prod(shape), torch.Generator().manual_seed(seed)
    period = (scale * torch.randn(min(count, 4_000_037), generator=generator)).bfloat16()
    values = torch.empty(count, dtype=torch.bfloat16)
    for part in values.split(len(period)):
        part.copy_(period[: len(part)])
    return values.view(shape)


def blank(dtype: torch.dtype, *shape: int) -> Tensor:
    """An output that fails its check unless it is written."""
    return torch.full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype)


def routes(seed: int, tokens: int, model: Model) -> tuple[Tensor, Tensor]:
    """Ids (i64) of evenly loaded experts, and weights."""
    logits = torch.randn(tokens, model.experts, generator=torch.Generator().manual_seed(seed))
    best, ids = logits.topk(TOP_K)
    return ids, best.softmax(-1)
