"""A part of the kit, and its own side of the process that it runs in."""

import enum
import faulthandler
import importlib
import math
import pickle
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .settings import Settings


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    seconds: float
    # A module with a function `run(task: Task) -> Verdict`.
    module: str
    # Parts may share one.
    log: str


class Verdict(enum.IntEnum):
    """Also the exit status of a part's process."""

    PASSED = 0
    FAILED = 1
    SKIPPED = 77
    # The machine lacks what every part needs.
    UNUSABLE = 78

    @classmethod
    def of(cls, has_passed: bool) -> "Verdict":
        return cls.PASSED if has_passed else cls.FAILED


def verdict_of(status: int | None) -> str:
    """The summary's word for an exit status, which is None if the time ran out."""
    words = {None: "**timed out**", 0: "passed", Verdict.SKIPPED.value: "skipped"}
    return words.get(status, "**failed**")


def table_row(*cells: object) -> str:
    texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(texts)} |\n"


def table_head(*columns: str) -> str:
    return f"\n{table_row(*columns)}{'|---' * len(columns)}|\n"


@dataclass(frozen=True)
class Task:
    """What a part prints goes to its log. Its section is written at once, to survive a hang."""

    settings: Settings
    section: Path
    # On `time.monotonic`, which all processes share.
    deadline: float

    def seconds_left(self, at_most: float = math.inf) -> float:
        """Leaves the time to report what has not finished."""
        return max(0, min(at_most, self.deadline - time.monotonic() - 2))

    def say(self, paragraph: str) -> None:
        self._write(f"\n{paragraph}\n")

    def table(self, *columns: str) -> None:
        self._write(table_head(*columns))

    def row(self, *cells: object) -> None:
        self._write(table_row(*cells))

    def _write(self, text: str) -> None:
        with self.section.open("a", encoding="utf-8") as file:
            file.write(text)


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(importlib.import_module(sys.argv[1]).run(pickle.load(sys.stdin.buffer)))
