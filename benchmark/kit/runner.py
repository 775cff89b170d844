"""Runs each part in a process group of its own, within its time, and writes the summary."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .part import Part, Task, Verdict, table_head, table_row, verdict_of
from .settings import Settings

SUMMARY = "summary.md"
HEADING = "## A run of the kit\n"
# A process that is stuck in the driver may outlast SIGKILL.
GRACE_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    part: Part
    # None if it ran out of time.
    status: int | None
    seconds: float
    section: str

    @property
    def is_fine(self) -> bool:
        return self.status in (Verdict.PASSED, Verdict.SKIPPED)

    @property
    def verdict(self) -> str:
        return verdict_of(self.status)


def prepare(out: Path, parts: Sequence[Part]) -> None:
    """Clears an earlier run from `out`, and refuses to replace any other file."""
    out.mkdir(parents=True, exist_ok=True)
    summary = out / SUMMARY
    is_ours = summary.is_file() and summary.read_bytes().startswith(HEADING.encode())
    for file in (summary, *(out / part.log for part in parts)):
        if file.exists() and not is_ours:
            raise FileExistsError(f"{file} is in the way, and is not from an earlier run")
        file.unlink(missing_ok=True)
    summary.write_text(HEADING, encoding="utf-8")


def _attempt(part: Part, settings: Settings, log: Path) -> Outcome:
    start, status = time.monotonic(), None
    task = Task(settings, settings.work / f"{part.name}.md", start + part.seconds)
    task.section.touch()
    with log.open("ab") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "kit.part", part.module],
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            cwd=settings.work,
            start_new_session=True,
        )
        try:
            process.communicate(pickle.dumps(task), part.seconds)
            status = process.returncode
        except subprocess.TimeoutExpired:
            file.write(f"\n{part.name} was ended at its limit of {part.seconds:g} s\n".encode())
        finally:
            # Also after a part that has ended, since what it left would slow the next.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
    return Outcome(part, status, time.monotonic() - start, task.section.read_text("utf-8"))


def _summary(outcomes: Sequence[Outcome], parts: Sequence[Part]) -> str:
    text = HEADING + table_head("Part", "Verdict", "Seconds", "Limit")
    for it in outcomes:
        text += table_row(it.part.title, it.verdict, f"{it.seconds:.0f}", f"{it.part.seconds:g}")
    for part in parts[len(outcomes) :]:
        text += table_row(part.title, "not run", "", f"{part.seconds:g}")
    return text + "".join(f"\n### {it.part.title}\n{it.section}" for it in outcomes if it.section)


def run(parts: Sequence[Part], settings: Settings, out: Path) -> int:
    """Returns 0 if no part failed, 2 if the machine cannot run any, and otherwise 1."""
    outcomes: list[Outcome] = []
    for part in parts:
        print(f"==> {part.name}, for at most {part.seconds:g} s")
        outcome = _attempt(part, settings, out / part.log)
        outcomes.append(outcome)
        (out / SUMMARY).write_text(_summary(outcomes, parts), encoding="utf-8")
        print(outcome.section, end="")
        if not outcome.is_fine:
            lines = (out / part.log).read_text("utf-8", "replace").splitlines()
            print(f"\nThe end of {out / part.log}:", *(it[:200] for it in lines[-8:]), sep="\n    ")
        print(f"\n<== {part.name}: {outcome.verdict.strip('*')} ({outcome.seconds:.0f} s)\n")
        if outcome.status == Verdict.UNUSABLE:
            return 2
    failed = ", ".join(it.part.name for it in outcomes if not it.is_fine)
    print(f"These parts failed: {failed}." if failed else "No part failed.", f"See {out / SUMMARY}")
    return 1 if failed else 0
