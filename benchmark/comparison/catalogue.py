"""The rows by name, and the choice among them."""

from collections.abc import Callable, Iterator
from functools import partial

from .data import DEEPSEEK, QWEN
from .ranks import on_ranks
from .results import Result
from .rows import card, exchange, layer, moving, routing, scaling
from .settings import Failure, Settings

Rows = dict[str, Callable[[Settings], Result]]

# The rows for which a peer's library must be built.
ROWS_OF_PEER = {
    "ggml": [name for name in layer.NAMES if not name.startswith("fp8")],
    "candle": [name for name in layer.NAMES if name.startswith("layer")],
}
ON_CPU: Rows = {
    "route-deepseek": partial(routing.many, DEEPSEEK),
    "route-qwen": partial(routing.many, QWEN),
    "route-one": routing.one,
    "permute": partial(moving.row, "permute"),
    "unpermute": partial(moving.row, "unpermute"),
    "scaling-route": scaling.of_routing,
    "scaling-sort": scaling.of_sort,
    "scaling-permute": scaling.of_moving,
    "scaling-layer": scaling.of_layer,
}
# The tokens of each rank, and those of a small run.
EXCHANGES = {"exchange-128": (128, 8), "exchange-2048": (2048, 32)}
DECODING = {"exchange-1": (1, 1), "exchange-16": (16, 2)}
ON_RANKS = [*DECODING, *EXCHANGES, "scaling-exchange"]
ON_CARD: Rows = {
    "route-deepseek-16": partial(card.route, DEEPSEEK, 16, False, None),
    "route-deepseek-4096": partial(card.route, DEEPSEEK, 4096, False, None),
    "route-qwen-16": partial(card.route, QWEN, 16, False, None),
    "route-qwen-4096": partial(card.route, QWEN, 4096, False, 6),
    "sort-16": partial(card.route, QWEN, 16, True, 4),
    "sort-4096": partial(card.route, QWEN, 4096, True, None),
    "permute": partial(card.move, "permute"),
    "unpermute": partial(card.move, "unpermute"),
}


def choose(device: str, words: list[str]) -> list[str]:
    """A word is a row's name, or its start up to a hyphen. No words choose all rows."""
    names = [*layer.NAMES, *ON_CPU, *ON_RANKS] if device == "cpu" else [*ON_CARD]
    chosen: set[str] = set()
    for word in words:
        found = {name for name in names if f"{name}-".startswith(f"{word}-")}
        if not found:
            raise Failure(f"{device} has no row called `{word}`. Its rows are {', '.join(names)}")
        chosen |= found
    return [name for name in names if name in chosen or not words]


def _of_ranks(names: list[str], settings: Settings) -> list[Result]:
    def sizes(rows: dict[str, tuple[int, int]]) -> list[int]:
        return [settings.size(*rows[name]) for name in names if name in rows]

    results = exchange.decoding_rows(sizes(DECODING), settings)
    results += exchange.rows(sizes(EXCHANGES), settings)
    return results + (scaling.of_exchange(settings) if "scaling-exchange" in names else [])


def run(settings: Settings, names: list[str]) -> Iterator[Result]:
    if set(names) & set(layer.NAMES):
        yield from layer.rows(settings, names.__contains__)
    rows = ON_CPU if settings.device == "cpu" else ON_CARD
    yield from (rows[name](settings) for name in names if name in rows)
    if set(names) & set(ON_RANKS):
        yield from on_ranks(partial(_of_ranks, names), settings)
