"""`moeity bench --experts`, and then a layer of `torch._grouped_mm` and a dense product."""

import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from comparison import grouped

from ..children import Command, call, call_all, forked, moeity
from ..part import Task, Verdict, verdict_of

FORMATS = ("bf16", "fp8", "mxfp4", "q4_k")
# The aim on an H100: at so many tokens, a layer in bf16 is so many times as fast as PyTorch's.
AIM_TOKENS, AIM = 8192, 1.2
# And up to so many tokens, the weights are read at this share of a copy's rate.
READ_AIM_TOKENS, READ_AIMS = 64, {"bf16": 0.8, "fp8": 0.8, "mxfp4": 0.6, "q4_k": 0.6}
# Of the part's time, so that a kernel that hangs leaves some for the rest.
COMPILING_SHARE, FORMAT_SHARE = 0.35, 0.15
# By format and tokens.
LayerTimes = dict[tuple[str, int], float]


def _command(task: Task, format: str, *flags: object) -> Command:
    small = ["--small"] if task.settings.is_small else []
    return moeity(task, "bench", "--json", *small, "--experts", format, *flags)


def _within(task: Task, seconds: float) -> Task:
    return replace(task, deadline=min(task.deadline, time.monotonic() + seconds + 2))


def _cell(value: float | None, style: str = ",.1f") -> str:
    return "" if value is None else format(value, style)


def _write(task: Task, row: dict[str, Any]) -> None:
    figure = (row["figures"] or {}).get
    rates = [_cell(figure(key)) for key in ("experts_us", "tflops", "gb_per_s", "copy_gb_per_s")]
    aim = READ_AIMS[row["format"]] if row["tokens"] <= READ_AIM_TOKENS else None
    shares = [_cell(share, ".0%") for share in (figure("share_of_copy"), aim)]
    error = f"**failed**: {row['failure']}" if row["failure"] else _cell(figure("error"), ".1e")
    task.row(row["format"], row["tokens"], *rates, *shares, _cell(figure("layer_us")), error)


def _ours(task: Task) -> tuple[list[Any], bool]:
    """The reports, and whether all rows passed. A fault spoils only its format's process."""
    seconds, reports, has_passed = task.seconds_left(), [], True
    # This fills the kernel cache on several cores at once. Its times are not used.
    warm_ups = [_command(task, format, "--tokens", 1) for format in FORMATS]
    list(call_all(_within(task, COMPILING_SHARE * seconds), warm_ups))
    rates = "Experts (µs)", "TFLOPS", "Weights (GB/s)", "Copy (GB/s)"
    task.table("Format", "Tokens", *rates, "Of the copy", "Aim", "Layer (µs)", "Error")
    for format in FORMATS:
        ended = call(_within(task, FORMAT_SHARE * seconds), _command(task, format))
        has_passed &= ended.status == 0
        if report := ended.report():
            reports.append(report)
            for row in report["rows"]:
                _write(task, row)
        else:
            task.row(format, *[""] * 8, f"{ended.verdict}. The log has any rows before that")
    return reports, has_passed


def _attempt(title: str, measure: Callable[[], float]) -> float | None:
    try:
        microseconds = measure()
    except Exception:
        traceback.print_exc()
        return None
    print(f"{title}: {microseconds:,.1f} us", flush=True)
    return microseconds


def _pytorch(task: Task, model: dict[str, int], batches: list[int], ours: LayerTimes) -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    layer, has_passed = grouped.Layer(task.settings.torch_device, **model), True
    # The batch with an aim comes first. All are drawn now, since a failed capture spoils the RNG.
    for tokens, it in [(n, grouped.Batches(layer, n)) for n in sorted(batches, reverse=True)]:
        title = f"PyTorch, {tokens} tokens"
        dense = _attempt(f"{title}, dense product", it.dense_us)
        experts = _attempt(f"{title}, experts", it.experts_us)
        forms = [
            _attempt(f"{title}, layer with {name}", partial(it.layer_us, combine))
            for name, combine in grouped.COMBINES.items()
        ]
        best = min(filter(None, forms), default=None)
        times = [ours.get((format, tokens)) for format in FORMATS]
        ratios = [_cell(best / us if best and us else None, ".2f") for us in times]
        cells = [_cell(us) or "**failed**" for us in (dense, experts, best)]
        task.row(tokens, *cells, *ratios, AIM if tokens == AIM_TOKENS else "")
        has_passed &= None not in (dense, experts, best)
    sys.exit(Verdict.of(has_passed))


def run(task: Task) -> Verdict:
    task.say("The rates are of the weights of the experts that are hit. The aims are an H100's.")
    reports, has_passed = _ours(task)
    if not reports:
        return Verdict.FAILED
    if reports[0]["simulated"]:
        task.say("**These are a simulator's times, which say nothing of a GPU's.**")
    rows = [row for report in reports for row in report["rows"]]
    passed = (row for row in rows if not row["failure"])
    ours = {(row["format"], row["tokens"]): row["figures"]["layer_us"] for row in passed}

    task.say(
        "PyTorch in bf16: one dense product with the experts' FLOPs, and the experts and the layer "
        "made of `torch._grouped_mm`. Under each format is that layer's time over moeity's."
    )
    times = "Dense (µs)", "Experts (µs)", "Layer (µs)"
    task.table("Tokens", *times, *FORMATS, "Aim for bf16")
    batches = list({row["tokens"] for row in rows})
    work = partial(_pytorch, task, reports[0]["model"], batches, ours)
    if (status := forked(work, task.seconds_left())) != 0:
        task.say(f"PyTorch's rows {verdict_of(status)}.")
    return Verdict.of(has_passed and status == 0)
