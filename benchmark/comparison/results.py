"""What a row measured."""

import statistics
from dataclasses import dataclass, field


@dataclass
class Timing:
    name: str
    # The fastest of its variants, and the best time of each that was tried.
    variant: str
    tried: dict[str, float]
    # A pass's time in each turn.
    seconds: list[float] = field(default_factory=list)
    bytes: int | None = None


@dataclass(frozen=True)
class Target:
    at_least: float | None = None
    at_most: float | None = None

    def is_met(self, value: float) -> bool:
        return (self.at_least is None or value >= self.at_least) and (
            self.at_most is None or value <= self.at_most
        )


@dataclass
class Figure:
    """Usually a ratio, with a value for each turn."""

    name: str
    values: list[float]
    target: Target | None


def quartiles(values: list[float]) -> list[float]:
    return statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3


@dataclass
class Result:
    title: str
    timings: dict[str, Timing]
    figures: list[Figure] = field(default_factory=list)

    def ratio(
        self, over: str, under: str, target: Target | None = None, name: str = "", scale: float = 1
    ) -> None:
        """Adds one time over the other, turn by turn, if both were measured."""
        if over in self.timings and under in self.timings:
            pairs = zip(self.timings[over].seconds, self.timings[under].seconds, strict=True)
            values = [scale * a / b for a, b in pairs]
            self.figures.append(Figure(name or f"{over} / {under}", values, target))
