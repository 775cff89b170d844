"""The rows on a GPU, beside eager and compiled PyTorch and the driver's own copy."""

from torch import Tensor

from ..data import TOP_K, Model
from ..measure import Outputs, measure
from ..pytorch import Function, beside_a_card
from ..results import Figure, Result, Target
from ..settings import Settings
from . import moving, routing


def _against_pytorch(result: Result) -> Result:
    for peer in ("PyTorch", "compiled"):
        result.ratio(peer, "moeity")
    return result


def route(
    model: Model, tokens: int, sorts: bool, most_us: float | None, settings: Settings
) -> Result:
    """`most_us` is the target on an H100."""
    tokens, passes = settings.size(tokens, min(tokens, 40)), settings.size(100, 2)
    data = routing.Data(model, tokens, sorts=sorts)
    forms, arguments = data.forms(can_wait=False), [data.logits, *data.bias.values()]
    entries = [data.ours(settings, "moeity", passes)]
    entries += beside_a_card(settings, forms, arguments, data.check, passes)
    stages = "route, count and sort" if sorts else "route"
    result = measure(settings, f"{stages}: {tokens} x {model.experts} as {model.name}", entries)
    if most_us:
        times = [1e6 * seconds for seconds in result.timings["moeity"].seconds]
        result.figures.append(
            Figure("us (the target is an H100's)", times, Target(at_most=most_us))
        )
    return _against_pytorch(result)


def _select(x: Tensor, sources: Tensor) -> Outputs:
    return [x.index_select(0, sources)]


def _bags(rows: Tensor, positions: Tensor, weights: Tensor) -> Outputs:
    return [moving.bags(rows, positions, weights)]


def _sums(rows: Tensor, positions: Tensor, weights: Tensor) -> Outputs:
    return [moving.weighted_sums(rows, positions, weights)]


def move(stage: str, settings: Settings) -> Result:
    data, passes = moving.Data(settings, settings.size(4096, 16)), settings.size(10, 2)
    entries = [data.ours("moeity", stage, passes), data.copy("device copy", passes)]
    if stage == "permute":
        forms: dict[str, Function] = {"index_select": _select}
        arguments, check = [data.input, data.sources], data.check_permute
    else:
        forms = {"embedding_bag": _bags, "gather and sum": _sums}
        arguments, check = [data.rows, data.positions, data.weights], data.check_unpermute
    entries += beside_a_card(settings, forms, arguments, check, passes)
    result = measure(settings, f"{stage}: {data.shape}", entries)
    # For each token a stage moves one row and its K copies. The copy reads and writes all K.
    moved = (1 + TOP_K) / (2 * TOP_K)
    result.ratio("device copy", "moeity", Target(0.9), "share of the copy's rate", moved)
    return _against_pytorch(result)
