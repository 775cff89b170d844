"""Finds each contender's best variant, checks its outputs, and times the contenders in turns."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from torch import Tensor

from . import process
from .results import Result, Timing
from .settings import Failure, Settings

# The pass whose outputs are checked. It is not the first, so the choice of a batch is checked too.
CHECKED = 1
Outputs = Sequence[Tensor]


class Contender(Protocol):
    def time(self, first: int, passes: int) -> float:
        """The seconds of one pass, averaged over some. A pass's number chooses its batch."""

    def outputs(self) -> Outputs:
        """Runs pass `CHECKED`, and returns its results on the host."""

    def memory(self) -> int | None:
        """The bytes that it uses beside the model's weights, if that is known."""


Variants = Mapping[str, Callable[[], Contender]]


@dataclass
class Entry:
    name: str
    variants: Variants
    # Raises `Failure`. A limit that computes nothing has no check.
    check: Callable[[Outputs], None] | None
    # The passes of a sample. By default, as many as fill 30 ms.
    passes: int | None = None
    # The same work by the build that `--earlier` names.
    earlier: Variants | None = None


def our_entry(
    name: str,
    variant: str,
    make: Callable[[str], Contender],
    check: Callable[[Outputs], None],
    passes: int | None,
) -> Entry:
    """`make` takes the name of a library."""
    ours, earlier = ({variant: partial(make, library)} for library in ("ours", "earlier"))
    return Entry(name, ours, check, passes, earlier)


def _sample(contender: Contender, first: int, passes: int) -> float:
    if not process.settle():
        print("warning: an idle thread keeps spinning, which slows the others", file=sys.stderr)
    return contender.time(first, passes)


def _passes(settings: Settings, entry: Entry, seconds: float) -> int:
    return entry.passes or math.ceil((0.002 if settings.is_small else 0.03) / seconds)


def _audition(settings: Settings, title: str, entry: Entry) -> tuple[Contender, Timing]:
    """Keeps only the best so far, since a variant may hold a copy of all the weights."""
    best: dict[str, Contender] = {}
    tried: dict[str, float] = {}
    for variant, make in entry.variants.items():
        try:
            contender = make()
            outputs = contender.outputs()
            if entry.check:
                entry.check(outputs)
        except Failure as failure:
            raise Failure(f"{title}: {entry.name} ({variant}): {failure}") from None
        record, spent = min(tried.values(), default=math.inf), 0.0
        seconds = _sample(contender, 0, 1)
        for turn in range(settings.size(5, 1)):
            if spent + seconds > 1.5 or (seconds > 2 * record and (turn or seconds > 0.1)):
                break
            passes = _passes(settings, entry, seconds)
            sample = _sample(contender, turn * passes, passes)
            seconds, spent = min(seconds, sample) if turn else sample, spent + sample * passes
        tried[variant] = seconds
        if seconds < record:
            best = {variant: contender}
        del contender, outputs
        process.release_freed_memory()
    variant, winner = best.popitem()
    return winner, Timing(entry.name, variant, tried)


def _earlier(
    settings: Settings, title: str, entries: Sequence[Entry]
) -> Iterator[tuple[Entry, Contender, Timing]]:
    for entry in entries:
        if entry.earlier and "earlier" in settings.libraries:
            twin = replace(entry, name=f"{entry.name}, earlier", variants=entry.earlier)
            try:
                yield twin, *_audition(settings, title, twin)
            except Failure as failure:
                # It may not know a weight format.
                print(f"left out: {failure}", file=sys.stderr)


def measure(settings: Settings, title: str, entries: Sequence[Entry]) -> Result:
    # The peers are last in the list, and first here, as they need the most memory to choose.
    field = [(entry, *_audition(settings, title, entry)) for entry in reversed(entries)][::-1]
    field += _earlier(settings, title, entries)
    # Turn 0 warms up. Each turn starts with another contender.
    for turn in range(settings.turns + 1):
        start = turn % len(field)
        for entry, contender, timing in field[start:] + field[:start]:
            passes = _passes(settings, entry, timing.tried[timing.variant])
            seconds = _sample(contender, turn * passes, passes)
            if turn:
                timing.seconds.append(seconds)
    for _, contender, timing in field:
        timing.bytes = contender.memory()
    result = Result(title, {timing.name: timing for _, _, timing in field})
    for entry in entries:
        result.ratio(f"{entry.name}, earlier", entry.name, name=f"earlier / {entry.name}")
    return result
