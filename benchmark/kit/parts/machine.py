"""Names the card and the software, and says what is missing."""

import importlib.util
import os
import platform
import re
from pathlib import Path

from ..children import call, moeity
from ..part import Task, Verdict
from ..settings import ROOT
from . import sanitizer


def _first(pattern: str, file: str) -> str:
    found = re.search(pattern, Path(file).read_text()) if Path(file).exists() else None
    return found[1] if found else "unknown"


def _pytorch(task: Task) -> list[str]:
    """Returns what is missing."""
    import torch

    task.row("Python", platform.python_version())
    task.row("PyTorch", torch.__version__)
    device, missing = task.settings.device, []
    is_built = torch.version.cuda if device == "cuda" else torch.version.hip
    if device != "cpu" and not (is_built and torch.cuda.is_available()):
        missing.append(f"PyTorch finds no {device} card, which `python` and `comparison` need.")
    if not importlib.util.find_spec("numpy"):
        missing.append("NumPy is not installed, and the part `python` needs it.")
    return missing


def run(task: Task) -> Verdict:
    settings = task.settings
    try:
        ended = call(task, moeity(task, "check", "--json", "--only", "broke::no_tokens"))
    except OSError as error:
        task.say(f"The kit's `moeity` does not start on this {platform.machine()}: {error}")
        return Verdict.UNUSABLE
    report = ended.report()
    if not report and ended.status in (1, 2, 127):
        task.say(f"moeity cannot use {settings.device} here: {ended.errors.strip()}")
        task.say("`--device` names another kind of card, and `--device cpu --small` needs none.")
        return Verdict.UNUSABLE

    task.table("Item", "Value")
    task.row("moeity", (ROOT / "VERSION").read_text().splitlines()[1])
    if report and settings.device != "cpu":
        task.row("Card", "{name}, {target}, {processors} processors".format(**report["device"]))
        task.row("Cards", report["devices"])
        # The log keeps the compiler's path.
        task.row("Runtime and compiler", report["device"]["software"].partition(" at /")[0])
    if settings.device == "cuda":
        task.row("Driver", _first(r" (\d+\.\d+[.\d]*) ", "/proc/driver/nvidia/version"))
    elif settings.device == "rocm":
        task.row("Driver", _first(r"(\S+)", "/sys/module/amdgpu/version"))
    task.row("CPU", _first(r"model name\s*: (.*)", "/proc/cpuinfo"))
    task.row("Cores", len(os.sched_getaffinity(0)))
    for sentence in _pytorch(task):
        task.say(f"**Missing:** {sentence}")
    if settings.device == "cuda" and not sanitizer.program():
        task.say("compute-sanitizer is not installed, so its part is skipped.")
    if settings.device == "cpu" or settings.is_small:
        task.say("**This is a rehearsal, and its times say nothing of a GPU's.**")
    if ended.status != 0:
        task.say(f"A first conformance case {ended.verdict}")
    return Verdict.of(ended.status == 0)
