"""A checkpoint's MoE block through `moeity run`, on one rank and on two."""

import json
from pathlib import Path

import torch
from comparison import agreement
from comparison.settings import Failure

from ..children import call, moeity
from ..part import Task, Verdict

TOLERANCE = 1e-2
TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I32": torch.int32,
    "I64": torch.int64,
}


def _answer(path: Path) -> dict[str, torch.Tensor]:
    """The `ids` and `output` in a safetensors file, whose own package the machine may lack."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name in ("ids", "output"):
            first, end = (start + offset for offset in entry["data_offsets"])
            values = torch.frombuffer(data[first:end], dtype=TYPES[entry["dtype"]])
            tensors[name] = values.view(entry["shape"])
    return tensors


def _hold_to_input(task: Task, output: Path) -> list[str]:
    """Returns the names of the tensors that the input had an answer for."""
    ours, theirs = _answer(output), _answer(task.settings.input)
    if "ids" in theirs:
        agreement.equal("the ids", ours["ids"].sort().values, theirs["ids"].sort().values)
    if "output" in theirs:
        agreement.close("the outputs", ours["output"], theirs["output"], TOLERANCE)
    return sorted(theirs)


def run(task: Task) -> Verdict:
    settings, outputs, has_passed = task.settings, [], True
    flags = ["--model", settings.model, "--layer", settings.layer, "--input", settings.input]
    task.table("Layer", "Ranks", "Error beside the reference", "Output hash", "Verdict")
    for ranks in (1, 2):
        outputs.append(settings.work / f"{ranks}.safetensors")
        more = ["--json", "--ranks", ranks, "--output", outputs[-1]]
        ended = call(task, moeity(task, "run", *flags, *more))
        if ended.status != 0:
            task.row("", ranks, "", "", ended.verdict)
            has_passed = False
            continue
        report = ended.report()
        found = report["agreement"]
        is_close = found["max_error"] <= TOLERANCE and 2 * found["same_experts"] >= found["tokens"]
        verdict = "passed" if is_close else "**failed**: far from the reference"
        error = f"{found['max_error']:.1e}"
        task.row(report["layer"], ranks, error, f"`{report['output_hash']}`", verdict)
        has_passed &= is_close
    if not has_passed:
        return Verdict.FAILED
    try:
        if outputs[0].read_bytes() != outputs[1].read_bytes():
            raise Failure("two ranks give other bytes than one")
        held = _hold_to_input(task, outputs[0])
    except Failure as failure:
        task.say(f"**Failed:** {failure}.")
        return Verdict.FAILED
    claims = {"ids": "The ids are", "output": f"The outputs are within {TOLERANCE:g} of"}
    sentences = [f"{claims[name]} those in the input file." for name in held]
    task.say(" ".join(["One rank and two give the same bytes.", *sentences]))
    return Verdict.PASSED
