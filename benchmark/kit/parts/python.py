"""The Python package on PyTorch's own tensors, streams and graphs."""

from collections.abc import Callable
from functools import partial

import torch

from ..children import forked
from ..package.card import Card
from ..package.checks import CHECKS
from ..part import Task, Verdict, verdict_of

CHECK_SECONDS = 25


def _attempt(check: Callable[[Card], None], device: str) -> None:
    torch.manual_seed(0)
    with torch.no_grad():
        check(Card(device))


def run(task: Task) -> Verdict:
    if task.settings.device == "cpu":
        task.say("The CPU has no streams or graphs, so a replay here is another call.")
    task.table("Check", "Verdict")
    has_passed = True
    for title, check in CHECKS.items():
        print(f"--- {title}")
        work = partial(_attempt, check, task.settings.torch_device)
        status = forked(work, task.seconds_left(CHECK_SECONDS))
        print(verdict_of(status))
        task.row(title, verdict_of(status))
        has_passed &= status == 0
    return Verdict.of(has_passed)
