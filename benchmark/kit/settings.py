"""What a run was asked for, and where the kit's files are."""

from dataclasses import dataclass
from pathlib import Path

# The folder that `benchmark/bundle` wrote.
ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Settings:
    device: str
    is_small: bool
    # The checks that may share the card at a time.
    jobs: int
    # The program `moeity`.
    command: Path
    model: Path
    layer: int
    input: Path
    # A folder that lasts for the run.
    work: Path

    @property
    def torch_device(self) -> str:
        """PyTorch calls both vendors' cards `cuda`."""
        return "cpu" if self.device == "cpu" else "cuda"
