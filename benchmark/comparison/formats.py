"""Stacked experts in the formats that are timed. No kernel's time depends on their values."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

FP8_BLOCK = 128
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass(frozen=True)
class Stored:
    codes: Tensor
    # One expert's matrix, in f32.
    decode: Callable[[int], Tensor]
    scales: Tensor | None = None

    @property
    def expert_bytes(self) -> int:
        return self.codes[0].nbytes + (0 if self.scales is None else self.scales[0].nbytes)


@dataclass(frozen=True)
class Format:
    name: str
    # Makes weights of the same shape and about the same size as some in bf16.
    store: Callable[[Tensor], Stored]
    precision: str
    arguments: dict[str, int] = field(default_factory=dict)


def _blocks(like: Tensor, values: int, header: list[int]) -> Tensor:
    """[E, N, blocks, bytes], each with that header and then random nibbles."""
    shape = (*like.shape[:2], like.shape[2] // values, len(header) + values // 2)
    generator = torch.Generator().manual_seed(like.shape[1])
    blocks = torch.empty(shape, dtype=torch.uint8)
    blocks.view(-1).view(torch.int64).random_(-(2**63), None, generator=generator)
    blocks[..., : len(header)] = torch.tensor(header, dtype=torch.uint8)
    return blocks


def _nibbles(blocks: Tensor, width: int) -> Tensor:
    """Each `width` bytes hold that many values in their low nibbles, and then the high ones."""
    runs = blocks.unflatten(-1, (-1, width))
    return torch.cat([runs & 15, runs >> 4], -1).flatten(1)


def _q4_k(like: Tensor) -> Stored:
    units = (torch.tensor([1, 7.5]) * like.shape[2] ** -0.5 / 4.6).half()
    # Every group's scale and minimum is 1.
    blocks = _blocks(like, 256, [*units.view(torch.uint8).tolist(), *[1] * 8, *[0x11] * 4])
    scale, minimum = units.tolist()
    return Stored(blocks.flatten(2), lambda e: scale * _nibbles(blocks[e, ..., 16:], 32) - minimum)


def _mxfp4(like: Tensor) -> Stored:
    exponent = -1 - like.shape[2].bit_length() // 2
    blocks, values = _blocks(like, 32, [127 + exponent]), E2M1 * 2.0**exponent
    return Stored(blocks.flatten(2), lambda e: values[_nibbles(blocks[e, ..., 1:], 16).int()])


def _fp8(like: Tensor) -> Stored:
    scale = like.shape[2] ** -0.5 / 64
    codes = torch.stack([(expert / scale).to(torch.float8_e4m3fn) for expert in like])
    scales = torch.full((len(like), *(-(-size // FP8_BLOCK) for size in like.shape[1:])), scale)
    return Stored(codes, lambda e: codes[e].float() * scale, scales)


BF16 = Format("bf16", lambda like: Stored(like, lambda e: like[e].float()), "bf16")
Q4_K = Format("Q4_K", _q4_k, "int8", {"gguf_type": 12})
MXFP4 = Format("MXFP4", _mxfp4, "int8", {"gguf_type": 39})
FP8 = Format("block FP8", _fp8, "bf16")
