"""Permute and unpermute, of DeepSeek-V3's shape."""

from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import agreement
from ..data import DEEPSEEK, FLOATS, TOP_K, blank, normal, routes, type_name
from ..measure import Entry, Outputs, measure, our_entry
from ..native import Native
from ..pytorch import OnHost
from ..results import Result, Target
from ..settings import Settings

# Rows are compared a part at a time, to keep the memory down.
PART = 256


def bags(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(positions, rows, mode="sum", per_sample_weights=weights.to(rows.dtype))


def weighted_sums(rows: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
    return (rows[positions] * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


def unpermute_into(
    output: Tensor, rows: Tensor, positions: Tensor, weights: Tensor, step: int
) -> None:
    """`embedding_bag` has no `out`, and a small result stays in the cache until it is copied."""
    for start in range(0, len(output), step):
        part = slice(start, start + step)
        output[part] = bags(rows, positions[part], weights[part])


class Data:
    def __init__(self, settings: Settings, tokens: int) -> None:
        self.settings, hidden = settings, settings.size(7168, 256)
        self.shape = f"{tokens} x {hidden}, top-{TOP_K}"
        self.input, (self.ids, self.weights) = (
            normal(1, tokens, hidden),
            routes(2, tokens, DEEPSEEK),
        )
        order = self.ids.flatten().argsort(stable=True)
        self.sources, self.positions = order // TOP_K, order.argsort().view(tokens, TOP_K)

    @cached_property
    def rows(self) -> Tensor:
        """The experts' outputs. Each differs, so a sum of the wrong ones shows."""
        return normal(3, len(self.sources), self.input.shape[1])

    def blank_rows(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return blank(dtype, len(self.sources), self.input.shape[1])

    def check_permute(self, outputs: Outputs) -> None:
        expected = self.input.to(outputs[0].dtype)
        for found, sources in zip(outputs[0].split(PART), self.sources.split(PART), strict=True):
            agreement.equal("the rows", found, expected.index_select(0, sources))

    def check_unpermute(self, outputs: Outputs) -> None:
        parts = (it.split(PART // TOP_K) for it in (outputs[-1], self.positions, self.weights))
        for found, positions, weights in zip(*parts, strict=True):
            agreement.close("the sums", found, weighted_sums(self.rows, positions, weights), 0.01)

    def check_both(self, outputs: Outputs) -> None:
        self.check_permute(outputs)
        # A token's weights add up to 1.
        agreement.close("the sums", outputs[1], self.input, 0.01)

    def ours(self, name: str, stage: str, passes: int = 1) -> Entry:
        """`stage` is `permute`, `unpermute` or `both`."""

        def make(library: str) -> Native:
            reads = {
                "ids": self.ids.int(),
                "weights": self.weights,
                "positions": self.positions.int(),
            }
            writes = {}
            if stage == "unpermute":
                reads["rows"] = self.rows
            else:
                reads["input"], writes["rows"] = self.input, self.blank_rows()
            if stage != "permute":
                writes["output"] = blank(torch.bfloat16, *self.input.shape)
            return Native(self.settings, library, writes, reads, work="move", **DEEPSEEK.arguments)

        checks = {"permute": self.check_permute, "unpermute": self.check_unpermute}
        return our_entry(name, "bfloat16", make, checks.get(stage, self.check_both), passes)

    def copy(self, work: str, passes: int = 1) -> Entry:
        def make() -> Native:
            writes = {"target": self.blank_rows()}
            return Native(self.settings, "ours", writes, work=work, source=self.rows)

        def check(outputs: Outputs) -> None:
            agreement.equal("the copies", outputs[0], self.rows)

        return Entry(work, {"the expanded rows": make}, check, passes)


def _permute(data: Data, dtype: torch.dtype) -> OnHost:
    def permute(x: Tensor, rows: Tensor) -> Outputs:
        return [torch.index_select(x, 0, data.sources, out=rows)]

    return OnHost(permute, [[data.input.to(dtype), data.blank_rows(dtype)]], data.settings.threads)


def _unpermute(data: Data, dtype: torch.dtype, step: int) -> OnHost:
    def unpermute(rows: Tensor, output: Tensor) -> Outputs:
        unpermute_into(output, rows, data.positions, data.weights, step)
        return [output]

    batch = [data.rows.to(dtype), blank(dtype, *data.input.shape)]
    return OnHost(unpermute, [batch], data.settings.threads)


def row(stage: str, settings: Settings) -> Result:
    data = Data(settings, settings.size(4096, 64))
    entries = [data.ours("moeity", stage), data.copy("memcpy")]
    if stage == "permute":
        variants = {type_name(dtype): partial(_permute, data, dtype) for dtype in FLOATS}
    else:
        variants = {
            f"{type_name(dtype)}, {step} at a time": partial(_unpermute, data, dtype, step)
            for dtype in FLOATS
            for step in (32, 256)
        }
    if "PyTorch" in settings.peers:
        entries.append(Entry("PyTorch", variants, entries[0].check, 1))
    result = measure(settings, f"{stage}: {data.shape}", entries)
    result.ratio("moeity", "memcpy", Target(at_most=0.95 if stage == "permute" else 0.75))
    result.ratio("PyTorch", "moeity")
    return result
