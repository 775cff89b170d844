"""The processes that a part starts. They stay in its group, and end when its time does."""

import importlib.util
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .part import Task, verdict_of

Command = Sequence[object]


@dataclass(frozen=True)
class Ended:
    # None if the time ran out.
    status: int | None
    output: str
    errors: str
    seconds: float

    def report(self) -> Any:
        """What `--json` printed, if the command came that far."""
        return json.loads(self.output) if self.output and self.status in (0, 1) else None

    @property
    def verdict(self) -> str:
        last = self.errors.strip().rpartition("\n")[2][:300] or f"status {self.status}"
        return verdict_of(self.status) + (f": {last}" if self.status else "")


def _environment() -> dict[str, str]:
    """Leads `moeity` to the run-time compiler that came with PyTorch, which may be the only one."""
    torch = importlib.util.find_spec("torch")
    sites = [Path(torch.origin).parents[1]] if torch and torch.origin else []
    added = {"PYTHONPATH": sites, "PATH": [Path(sys.executable).parent]}
    joined = {name: [os.environ.get(name, ""), *map(str, it)] for name, it in added.items()}
    return os.environ | {name: ":".join(filter(None, it)) for name, it in joined.items()}


def moeity(task: Task, subcommand: str, *flags: object) -> Command:
    return [task.settings.command, subcommand, "--backend", task.settings.device, *flags]


def call(task: Task, command: Command) -> Ended:
    """Runs a command, and logs it with what it printed."""
    words, start, status = [str(word) for word in command], time.monotonic(), None
    # Files, since a pipe stays open for as long as any grandchild lives.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        if seconds := task.seconds_left():
            process = subprocess.Popen(words, stdout=output, stderr=errors, env=_environment())
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
        output.seek(0)
        errors.seek(0)
        ended = Ended(status, output.read(), errors.read(), time.monotonic() - start)
    sys.stdout.write(f"$ {shlex.join(words)}\n{ended.output}{ended.errors}{ended.verdict}\n\n")
    return ended


def call_all(task: Task, commands: Sequence[Command]) -> Iterator[Ended]:
    """Runs several at a time, and gives their results in order."""
    with ThreadPoolExecutor(task.settings.jobs) as pool:
        yield from pool.map(lambda command: call(task, command), commands)


def forked(work: Callable[[], None], seconds: float) -> int | None:
    """Runs `work` in a child, and returns its exit status, or None if the time ran out.

    A fault on a card spoils its process for good. A fork spares each child PyTorch's import, but
    needs a parent that has not touched the card.
    """
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(seconds)
    status = process.exitcode
    process.kill()
    return status
