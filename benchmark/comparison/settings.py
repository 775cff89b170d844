"""What a run was asked for."""

from dataclasses import dataclass
from pathlib import Path

PEERS = ("PyTorch", "ggml", "candle", "Megatron", "compiled")


class Failure(Exception):
    """Ends the run with its message."""


@dataclass(frozen=True)
class Settings:
    libraries: dict[str, Path]
    peers: tuple[str, ...]
    device: str
    threads: int
    turns: int
    is_small: bool
    # Where PyTorch works: on the CPU, unless the device is a real card.
    torch_device: str = "cpu"
    # Whether `torch.compile` searches for its kernels' block sizes, which takes minutes.
    is_tuned: bool = True

    def size(self, real: int, small: int) -> int:
        return small if self.is_small else real
