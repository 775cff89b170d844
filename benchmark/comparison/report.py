"""Results as text and as JSON."""

from dataclasses import asdict
from typing import Any

from .results import Figure, Result, quartiles


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:,.2f} us"


def _is_met(figure: Figure, is_small: bool) -> bool | None:
    """The targets are for the real sizes."""
    if figure.target is None or is_small:
        return None
    return figure.target.is_met(quartiles(figure.values)[1])


def as_text(result: Result, is_small: bool) -> str:
    lines = [result.title]
    for timing in result.timings.values():
        low, median, high = quartiles(timing.seconds)
        spread = f"±{(high - low) / 2 / median:.0%}"
        lines.append(f"  {timing.name:<44}{_time(median):>13} {spread:>5}  {timing.variant}")
    for figure in result.figures:
        low, median, high = quartiles(figure.values)
        spread = f"({low:.2f} to {high:.2f})" if len(figure.values) > 1 else ""
        line = f"  = {figure.name:<42}{median:>10.2f}    {spread:<18}"
        if target := figure.target:
            line += (
                f" target >= {target.at_least}"
                if target.at_least
                else f" target <= {target.at_most}"
            )
            line += {True: ": met", False: ": MISSED", None: ""}[_is_met(figure, is_small)]
        lines.append(line.rstrip())
    return "\n".join(lines)


def summary(results: list[Result], is_small: bool) -> str:
    verdicts = [_is_met(figure, is_small) for result in results for figure in result.figures]
    met, missed = verdicts.count(True), verdicts.count(False)
    return "All outputs agree." + (
        f" {met} of {met + missed} targets are met." if met + missed else ""
    )


def as_json(result: Result, is_small: bool) -> dict[str, Any]:
    def statistics(values: list[float]) -> dict[str, float]:
        return dict(
            zip(("first_quartile", "median", "third_quartile"), quartiles(values), strict=True)
        )

    return {
        "title": result.title,
        "timings": [asdict(it) | statistics(it.seconds) for it in result.timings.values()],
        "figures": [
            asdict(it) | statistics(it.values) | {"is_met": _is_met(it, is_small)}
            for it in result.figures
        ],
    }


def without_times(result: Result) -> Result:
    """What a driver double can show: who ran, and that they agreed."""
    return Result(f"{result.title}: checked {', '.join(result.timings)}", {})
