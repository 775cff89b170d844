"""Dispatch and combine between two processes, of DeepSeek-V3's shape. Each rank runs this."""

import ctypes
import math
from functools import partial

import torch
import torch.distributed as dist

from .. import agreement
from ..data import DEEPSEEK, FLOATS, TOP_K, blank, normal, routes, type_name
from ..measure import Entry, Outputs, measure, our_entry
from ..megatron import Megatron
from ..native import Native
from ..ranks import RANKS, InStep
from ..results import Result, Target
from ..settings import Failure, Settings


def _gather(own: int, length: int, everyone: int) -> None:
    parts = [torch.empty(length, dtype=torch.uint8) for _ in range(RANKS)]
    dist.all_gather(parts, torch.tensor(list(ctypes.string_at(own, length)), dtype=torch.uint8))
    ctypes.memmove(everyone, bytes(torch.cat(parts).tolist()), RANKS * length)


GATHER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)(_gather)


class Data:
    def __init__(self, settings: Settings, tokens: int) -> None:
        self.settings, rank, hidden = settings, dist.get_rank(), settings.size(7168, 256)
        self.shape = (
            f"{RANKS} processes, each {tokens} x {hidden}, top-{TOP_K} of {DEEPSEEK.experts}"
        )
        self.input = normal(rank, tokens, hidden)
        everyone = [routes(10 + it, tokens, DEEPSEEK) for it in range(RANKS)]
        self.ids, self.weights = everyone[rank]
        owners = torch.cat([ids for ids, _ in everyone]) // (DEEPSEEK.experts // RANKS)
        self.most = int(owners.flatten().bincount().max())
        # Timed passes have no experts. The checked one has these, so that a stray row shows.
        self.factors = normal(20, DEEPSEEK.experts).float().abs() + 0.25
        # The slowest rank sets the pace, so both must take the same number.
        self.passes = max(1, 512 // tokens) if not settings.is_small else 1

    def check(self, outputs: Outputs) -> None:
        gains = (self.factors[self.ids] * self.weights).sum(-1, keepdim=True)
        agreement.close("the outputs", outputs[0], gains * self.input, 0.02)

    def ours(self, name: str, form: str, rounds: int = 1, protocol: str = "default") -> Entry:
        def make(library: str) -> Native:
            native = Native(
                self.settings,
                library,
                {"output": blank(torch.bfloat16, *self.input.shape)},
                {"input": self.input, "ids": self.ids.int(), "weights": self.weights},
                work="exchange",
                form=form,
                protocol=protocol,
                capacity=math.ceil(self.most / rounds) if rounds > 1 else None,
                factors=self.factors,
                rank=dist.get_rank(),
                ranks=RANKS,
                gather=ctypes.cast(GATHER, ctypes.c_void_p).value,
                **DEEPSEEK.arguments,
            )
            native.time(0, 1)
            if (found := native.call("facts")["rounds"]) != rounds:
                raise Failure(f"a step took {found} rounds, not {rounds}")
            return native

        def in_step(library: str) -> InStep:
            return InStep(partial(make, library))

        return our_entry(name, "bfloat16", in_step, self.check, self.passes)

    def megatron(self, dtype: torch.dtype) -> Megatron:
        return Megatron(self.input.to(dtype), self.ids, self.weights, self.factors, self.most)


def _megatron(data: Data) -> list[Entry]:
    variants = {type_name(it): partial(InStep, partial(data.megatron, it)) for it in FLOATS}
    entry = Entry("Megatron", variants, data.check, data.passes)
    return [entry] if "Megatron" in data.settings.peers else []


def _decoding_row(settings: Settings, tokens: int) -> Result:
    data, forms = Data(settings, tokens), ["pre-reduced", "exact"]
    entries = [data.ours(f"moeity, {form}", form) for form in forms]
    entries += [data.ours(f"moeity, {form}, low latency", form, 1, "low latency") for form in forms]
    result = measure(settings, f"decoding's exchange: {data.shape}", entries + _megatron(data))
    for form in forms:
        ours = f"moeity, {form}, low latency"
        result.ratio(f"moeity, {form}", ours, Target(1), f"default / low latency, {form}")
        result.ratio("Megatron", ours, Target(3))
    return result


def _row(settings: Settings, tokens: int) -> Result:
    data, targets = Data(settings, tokens), {"pre-reduced": Target(5), "exact": Target(3)}
    entries = [data.ours(f"moeity, {form}", form) for form in targets]
    entries += [data.ours(f"moeity, {form}, 4 rounds", form, 4) for form in targets]
    entries += _megatron(data)
    result = measure(settings, f"dispatch and combine: {data.shape}", entries)
    for form, target in targets.items():
        result.ratio("Megatron", f"moeity, {form}", target)
    # Pre-reduced, four rounds move more bytes than one, so only the exact form has a target.
    for form, limit in (("pre-reduced", None), ("exact", Target(at_most=1.25))):
        name = f"4 rounds / 1 round, {form}"
        result.ratio(f"moeity, {form}, 4 rounds", f"moeity, {form}", limit, name)
    return result


def rows(sizes: list[int], settings: Settings) -> list[Result]:
    return [_row(settings, tokens) for tokens in sizes]


def decoding_rows(sizes: list[int], settings: Settings) -> list[Result]:
    return [_decoding_row(settings, tokens) for tokens in sizes]
