"""NVIDIA's compute-sanitizer on the short conformance cases."""

import os
import re
import shutil

from ..children import call_all, moeity
from ..part import Task, Verdict

TOOLS = ("memcheck", "racecheck", "synccheck")
# Between them they launch every family of kernels.
SHORT_CASES = (
    "route::with_sort",
    "sort::random",
    "sort::launches",  # Enough ids for the counting kernel.
    "permute::random",
    "permute::quantized",
    "combine::random",
    "multiply::exact_projection",  # The tiled GEMM on floats, whatever the seed.
    "multiply::experts",
    "tiles::many_experts",  # The tiled GEMM that decodes its weights.
    "exchange::skipped_and_repeated_ids",
    "low_latency::skipped_and_repeated_ids",
    "timeline::random",
)
# moeity asks the driver questions whose answer may be an error, and handles those itself.
FLAGS = ("--error-exitcode", 9, "--print-limit", 10, "--report-api-errors", "no")


def program() -> str | None:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    return shutil.which("compute-sanitizer", path=":".join(folders))


def run(task: Task) -> Verdict:
    device, sanitizer = task.settings.device, program()
    inputs = 1 if task.settings.is_small else 3
    cases = {it: moeity(task, "check", "--cases", inputs, "--only", it) for it in SHORT_CASES}
    if device == "cpu":
        has_passed = all([it.status == 0 for it in call_all(task, [*cases.values()])])
        task.say("It needs an NVIDIA card, so its cases ran without it.")
        return Verdict.SKIPPED if has_passed else Verdict.FAILED
    if device != "cuda" or not sanitizer:
        task.say("It is not installed." if device == "cuda" else "It needs an NVIDIA card.")
        return Verdict.SKIPPED

    runs = [(tool, case) for tool in TOOLS for case in cases]
    # Each running tool takes a port, of which it tries only 10 by default.
    flags = [*FLAGS, "--max-connections", 10 + 2 * task.settings.jobs]
    commands = [[sanitizer, "--tool", tool, *flags, *cases[case]] for tool, case in runs]
    task.table("Tool", "Case", "It found", "Verdict")
    has_passed = True
    for (tool, case), ended in zip(runs, call_all(task, commands), strict=True):
        found = re.findall(r"SUMMARY: (.*)", ended.output)
        task.row(tool, f"`{case}`", found[0] if found else "", ended.verdict)
        has_passed &= ended.status == 0
    return Verdict.of(has_passed)
