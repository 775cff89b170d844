"""Routing on one thread, alone and with the sort."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import agreement
from ..data import DEEPSEEK, FLOATS, QWEN, TOP_K, Model, blank, normal, type_name
from ..measure import CHECKED, Entry, Outputs, measure, our_entry
from ..native import Native
from ..pytorch import Function, OnHost
from ..results import Result, Target
from ..settings import Failure, Settings

GROUPS, BEST_GROUPS, SCALE = 8, 4, 2.5


def _softmax_first(logits: Tensor) -> Outputs:
    best, ids = logits.softmax(-1, dtype=torch.float32).topk(TOP_K, sorted=False)
    return ids, best / best.sum(-1, keepdim=True)


def _top_k_first(logits: Tensor) -> Outputs:
    best, ids = logits.topk(TOP_K, sorted=False)
    return ids, best.softmax(-1, dtype=torch.float32)


def _group_scores(groups: Tensor) -> Tensor:
    return groups.topk(2, sorted=False).values.sum(-1)


def _two_maxima(groups: Tensor) -> Tensor:
    best, place = groups.max(-1, keepdim=True)
    return best.squeeze(-1) + groups.scatter(-1, place, -math.inf).amax(-1)


def _grouped(group_scores: Callable[[Tensor], Tensor]) -> Function:
    def route(logits: Tensor, bias: Tensor) -> Outputs:
        scores = logits.float().sigmoid()
        groups = (scores + bias).unflatten(-1, (GROUPS, -1))
        best = group_scores(groups).topk(BEST_GROUPS, sorted=False).indices
        size = groups.shape[-1]
        keys = groups.gather(1, best.unsqueeze(-1).expand(-1, -1, size)).flatten(1)
        places = keys.topk(TOP_K, sorted=False).indices
        ids = best.gather(1, places // size) * size + places % size
        chosen = scores.gather(1, ids)
        return ids, chosen * (SCALE / (chosen.sum(-1, keepdim=True) + 1e-20))

    return route


def _and_sort(route: Function, can_wait: bool) -> Function:
    def route_and_sort(*arguments: Tensor) -> Outputs:
        ids, weights = route(*arguments)
        flat, experts = ids.flatten(), arguments[0].shape[-1]
        if can_wait:
            counts = flat.bincount(minlength=experts)
        else:
            # `bincount` waits for the card, which a graph cannot do.
            counts = flat.new_zeros(experts).scatter_add(0, flat, torch.ones_like(flat))
        # A card sorts by radix, so narrow keys are quicker there.
        return ids, weights, counts, (flat if can_wait else flat.short()).argsort(stable=True)

    return route_and_sort


def _cleaned(logits: Tensor) -> Tensor:
    """A NaN loses to every number, and scores 0."""
    return logits.float().nan_to_num(-200)


def check_sort(ids: Tensor, counts: Tensor, indices: Tensor, model: Model) -> None:
    agreement.equal("the counts", counts, ids.flatten().bincount(minlength=model.experts))
    agreement.equal("the indices", indices, ids.flatten().argsort(stable=True))


def sort_outputs(tokens: int, model: Model) -> dict[str, Tensor]:
    return {
        "counts": blank(torch.int32, model.experts),
        "indices": blank(torch.int32, tokens * TOP_K),
    }


class Data:
    """Batches of bf16 logits: `normal`, `tied`, `nearly tied`, `all NaN` or `some NaN`."""

    def __init__(
        self, model: Model, tokens: int, batches: int = 1, kind: str = "normal", sorts: bool = False
    ) -> None:
        self.model, self.tokens, self.sorts = model, tokens, sorts
        logits = normal(1, tokens * batches * 9 // 8 + 8, model.experts)
        bias = normal(2, model.experts, scale=0.05).float()
        if kind == "tied":
            logits, bias = logits.fill_(0.5), bias.zero_()
        elif kind == "nearly tied":
            logits, bias = logits.fill_(0.5), torch.arange(model.experts) * 2.0**-24
        elif kind == "all NaN":
            logits.fill_(math.nan)
        elif kind == "some NaN":
            logits[normal(3, *logits.shape) > 1] = math.nan
        self.bias = {"bias": bias} if model == DEEPSEEK else {}
        if self.bias and kind in ("normal", "some NaN"):
            # Rounding must not decide a token's last group.
            scores = _group_scores(self._groups(logits)).topk(BEST_GROUPS + 1).values
            logits = logits[scores[:, -2] - scores[:, -1] > 1e-5]
        self.logits = logits[: tokens * batches]

    def _groups(self, logits: Tensor) -> Tensor:
        return (_cleaned(logits).sigmoid() + self.bias["bias"]).view(len(logits), GROUPS, -1)

    def check(self, outputs: Outputs) -> None:
        """Ids are compared by their keys, since PyTorch breaks ties as it likes."""
        logits = self.logits.view(-1, self.tokens, self.model.experts)
        logits, ids = logits[CHECKED % len(logits)], outputs[0].long()
        if (
            ids.min() < 0
            or ids.max() >= self.model.experts
            or (ids.sort().values.diff() == 0).any()
        ):
            raise Failure("a token's ids are not distinct experts")
        chosen = _cleaned(logits).gather(1, ids)
        if self.bias:
            groups = self._groups(logits)
            scores = _group_scores(groups)
            is_out = scores < scores.topk(BEST_GROUPS).values[:, -1:]
            keys = groups.masked_fill(is_out.unsqueeze(-1), -math.inf).flatten(1)
            weights = SCALE * chosen.sigmoid() / (chosen.sigmoid().sum(-1, keepdim=True) + 1e-20)
        else:
            keys, weights = _cleaned(logits), chosen.softmax(-1)
        found = keys.gather(1, ids).sort(descending=True).values
        agreement.close("the chosen experts' keys", found, keys.topk(TOP_K).values, 1e-6)
        agreement.close("the weights", outputs[1], weights, 1e-5)
        if self.sorts:
            check_sort(ids, outputs[2], outputs[3], self.model)

    def ours(self, settings: Settings, name: str, passes: int | None = None) -> Entry:
        def make(library: str) -> Native:
            shape = self.tokens, TOP_K
            writes = {"ids": blank(torch.int32, *shape), "weights": blank(torch.float32, *shape)}
            writes |= sort_outputs(self.tokens, self.model) if self.sorts else {}
            arguments = {"work": "route", **self.bias, **self.model.arguments}
            return Native(settings, library, writes, {"logits": self.logits}, **arguments)

        return our_entry(name, "bfloat16", make, self.check, passes)

    def forms(self, can_wait: bool) -> dict[str, Function]:
        forms: dict[str, Function] = {"top-k first": _top_k_first, "softmax first": _softmax_first}
        if self.bias:
            forms = {
                "groups by max": _grouped(_two_maxima),
                "groups by top-k": _grouped(_group_scores),
            }
        return {name: _and_sort(f, can_wait) if self.sorts else f for name, f in forms.items()}

    def pytorch(self, settings: Settings) -> list[Entry]:
        def make(function: Function, dtype: torch.dtype) -> OnHost:
            batches = self.logits.to(dtype).split(self.tokens)
            return OnHost(function, [[it, *self.bias.values()] for it in batches], settings.threads)

        variants = {
            f"{type_name(dtype)}, {name}": partial(make, function, dtype)
            for dtype in FLOATS
            for name, function in self.forms(can_wait=True).items()
        }
        return [Entry("PyTorch", variants, self.check)] if "PyTorch" in settings.peers else []


def many(model: Model, settings: Settings) -> Result:
    settings, tokens = replace(settings, threads=1), settings.size(4096, 64)
    data, kinds = Data(model, tokens), ("tied", "all NaN", "some NaN")
    # Keys that differ in their last bits alone, which takes a bias if the logits are bf16.
    hardest = ("nearly tied",) if model == DEEPSEEK else ()
    entries = [data.ours(settings, "moeity")]
    for kind in kinds + hardest:
        entries.append(Data(model, tokens, kind=kind).ours(settings, f"moeity, {kind}"))
    title = f"route: {tokens} x {model.experts} as {model.name}, one thread"
    result = measure(settings, title, entries + data.pytorch(settings))
    result.ratio("PyTorch", "moeity", Target(20 if model == DEEPSEEK else 14))
    for kind in kinds + hardest:
        target = Target(at_most=2) if kind in kinds else None
        result.ratio(f"moeity, {kind}", "moeity", target, f"{kind} / normal")
    return result


def one(settings: Settings) -> Result:
    settings = replace(settings, threads=1)
    data = Data(QWEN, 1, settings.size(4096, 64), sorts=True)
    entries = [data.ours(settings, "moeity"), *data.pytorch(settings)]
    result = measure(settings, f"route, count and sort: 1 x {QWEN.experts} as Qwen3", entries)
    result.ratio("PyTorch", "moeity")
    return result
