"""The comparison's rows for a card: beside eager PyTorch, and then `torch.compile` for a while."""

import sys
import traceback
from dataclasses import replace
from functools import partial

import torch
from comparison import report
from comparison.catalogue import ON_CARD
from comparison.results import Result, quartiles
from comparison.settings import Failure, Settings

from ..children import forked
from ..part import Task, Verdict, verdict_of
from ..settings import ROOT

ROW_SECONDS = 30
COLUMNS = ("Work", "Contender", "Median (µs)", "Times moeity's")


def _measure(name: str, settings: Settings) -> Result:
    with torch.no_grad():
        result = ON_CARD[name](settings)
    print(report.as_text(result, settings.is_small), end="\n\n")
    return result


def _write(task: Task, result: Result, contender: str) -> None:
    ours, timing = result.timings["moeity"], result.timings[contender]
    ratios = [theirs / it for theirs, it in zip(timing.seconds, ours.seconds, strict=True)]
    median, ratio = f"{1e6 * quartiles(timing.seconds)[1]:,.1f}", f"{quartiles(ratios)[1]:.2f}"
    name = "moeity" if timing is ours else f"{contender} ({timing.variant})"
    task.row(result.title, name, median, "" if timing is ours else ratio)


def _eager(task: Task, name: str, settings: Settings) -> None:
    result = _measure(name, settings)
    for contender in result.timings:
        _write(task, result, contender)


def _compiled(task: Task, names: list[str], settings: Settings) -> None:
    """One process for all rows, since the compiler is slow to start."""
    for name in names:
        try:
            _write(task, _measure(name, settings), "compiled")
        except torch._dynamo.exc.TorchDynamoException:
            traceback.print_exc()
            sys.exit(Verdict.SKIPPED)
        except Failure as failure:
            sys.exit(f"error: {failure}")


def run(task: Task) -> Verdict:
    asked, has_passed = task.settings, True
    settings = Settings(
        {"ours": ROOT / "bin" / "libbenchmark_ours.so"},
        peers=("PyTorch",),
        device=asked.device,
        threads=2,
        turns=2 if asked.is_small else 11,
        is_small=asked.is_small,
        torch_device=asked.torch_device,
        is_tuned=False,
    )
    task.say("Each contender's outputs are checked before it is timed.")
    task.table(*COLUMNS)
    for name in ON_CARD:
        status = forked(partial(_eager, task, name, settings), task.seconds_left(ROW_SECONDS))
        if status != 0:
            task.row(name, verdict_of(status), "", "")
            has_passed = False

    # Rows of the larger batches first. A rehearsal compiles one, which takes long enough on a CPU.
    names = ["permute"] if asked.is_small else sorted(ON_CARD, key=lambda it: it.endswith("-16"))
    task.say("`torch.compile`, in its default mode:")
    task.table(*COLUMNS)
    work = partial(_compiled, task, names, replace(settings, peers=("compiled",)))
    status = forked(work, task.seconds_left())
    if status is None:
        task.say("The time ran out before it had compiled the other rows.")
    elif status == Verdict.SKIPPED:
        task.say("It could not compile a row here. It needs Triton and a C compiler.")
    elif status:
        task.say("**The next row failed.**")
        has_passed = False
    return Verdict.of(has_passed)
