"""Ten times the tokens may cost eleven times the time and the memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..data import DEEPSEEK, routes
from ..measure import Entry, Outputs, measure, our_entry
from ..native import Native
from ..results import Figure, Result, Target
from ..settings import Settings
from . import exchange, layer, moving, routing


def _row(settings: Settings, what: str, tokens: int, entry: Callable[[str, int], Entry]) -> Result:
    few, many = f"{tokens} tokens", f"{10 * tokens} tokens"
    entries = [entry(few, tokens), entry(many, 10 * tokens)]
    result, target = measure(settings, f"scaling: {what}", entries), Target(at_most=11)
    result.ratio(many, few, target, "time")
    less, more = (result.timings[name].bytes for name in (few, many))
    assert less and more, "moeity reports its memory"
    result.figures.append(Figure("memory", [more / less], target))
    return result


def of_routing(settings: Settings) -> Result:
    def entry(name: str, tokens: int) -> Entry:
        return routing.Data(DEEPSEEK, tokens).ours(replace(settings, threads=1), name)

    return _row(settings, "routing as DeepSeek-V3, one thread", settings.size(4096, 16), entry)


def of_sort(settings: Settings) -> Result:
    def entry(name: str, tokens: int) -> Entry:
        ids, _ = routes(1, tokens, DEEPSEEK)
        writes, reads = routing.sort_outputs(tokens, DEEPSEEK), {"ids": ids.int()}

        def make(library: str) -> Native:
            return Native(settings, library, writes, reads, work="sort", **DEEPSEEK.arguments)

        def check(found: Outputs) -> None:
            routing.check_sort(ids, found[0], found[1], DEEPSEEK)

        return our_entry(name, "int32", make, check, None)

    return _row(settings, "counting and sorting", settings.size(4096, 16), entry)


def of_moving(settings: Settings) -> Result:
    def entry(name: str, tokens: int) -> Entry:
        return moving.Data(settings, tokens).ours(name, "both")

    return _row(settings, "permute and unpermute", settings.size(1024, 8), entry)


def of_layer(settings: Settings) -> Result:
    tokens = settings.size(200, 4)
    return _row(settings, "the layer", tokens, layer.Data(settings, 10 * tokens).ours)


def of_exchange(settings: Settings) -> list[Result]:
    def entry(form: str, name: str, tokens: int) -> Entry:
        return exchange.Data(settings, tokens).ours(name, form)

    return [
        _row(settings, f"dispatch and combine, {form}", settings.size(256, 4), partial(entry, form))
        for form in ("pre-reduced", "exact")
    ]
