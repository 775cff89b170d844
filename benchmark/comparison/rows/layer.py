"""A whole layer of Qwen3-30B-A3B's shape, from the gate to the combined output."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import agreement
from ..data import FLOATS, QWEN, TOP_K, Model, blank, normal, type_name
from ..measure import CHECKED, Entry, Outputs, Variants, measure
from ..native import Native
from ..pytorch import OnHost
from ..results import Result, Target
from ..settings import Settings

Product = Callable[[Tensor, Tensor], Tensor]
PRODUCTS: dict[str, Product] = {
    "oneDNN": lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""),
    "linear": F.linear,
    "weights first": lambda x, w: torch.mm(w, x.T).T,
}
READ, FMA = "reading the weights", "peak FMA"


class Data:
    def __init__(self, settings: Settings, tokens: int) -> None:
        self.settings, self.model = settings, Model(QWEN.name, settings.size(QWEN.experts, 16))
        experts, hidden, inner = (
            self.model.experts,
            settings.size(2048, 128),
            settings.size(768, 64),
        )
        self.shape = f"top-{TOP_K} of {experts} experts, {hidden} x {inner}"
        self.weights = {
            "gate": normal(1, experts, hidden, scale=hidden**-0.5),
            "gate_up": normal(2, experts, 2 * inner, hidden, scale=hidden**-0.5),
            "down": normal(3, experts, hidden, inner, scale=inner**-0.5),
        }
        self.converted = {torch.bfloat16: self.weights}
        # Rounding must not decide a token's last expert, or no two types would agree.
        candidates = normal(4, 3 * tokens, hidden)
        best, ids = F.linear(candidates.float(), self.weights["gate"].float()).topk(TOP_K + 1)
        clear = (best[:, -2] - best[:, -1] > 0.02).nonzero().flatten()[:tokens]
        self.pool, self.ids = candidates[clear], ids[clear, :TOP_K]
        self.shares = best[clear, :TOP_K].softmax(-1)

    def of_type(self, dtype: torch.dtype) -> dict[str, Tensor]:
        if dtype not in self.converted:
            self.converted[dtype] = {name: it.to(dtype) for name, it in self.weights.items()}
        return self.converted[dtype]

    def batch(self, index: int, tokens: int) -> slice:
        start = index % (len(self.pool) // tokens) * tokens
        return slice(start, start + tokens)

    def check(self, tokens: int) -> Callable[[Outputs], None]:
        batch = self.batch(CHECKED, tokens)
        x, ids, shares = self.pool[batch].float(), self.ids[batch], self.shares[batch]
        expected = torch.zeros_like(x)
        for expert in range(self.model.experts):
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            if len(rows):
                gate, up = (x[rows] @ self.weights["gate_up"][expert].float().T).chunk(2, -1)
                output = (F.silu(gate) * up) @ self.weights["down"][expert].float().T
                expected[rows] += shares[rows, slots, None] * output
        return lambda found: agreement.close("the outputs", found[0], expected, 0.03)

    def ours(self, name: str, tokens: int, passes: int = 1) -> Entry:
        def make() -> Native:
            output = blank(torch.bfloat16, tokens, self.pool.shape[1])
            arguments = {"input": self.pool, **self.weights, **self.model.arguments}
            native = Native(
                self.settings, "ours", {"output": output}, {}, work="layer", **arguments
            )
            native.bytes += self.pool[:tokens].nbytes
            return native

        return Entry(name, {"bfloat16": make}, self.check(tokens), passes)


class Reading(Native):
    """Reads more than any cache holds, and scales that to the weights that the passes use."""

    def __init__(self, data: Data, tokens: int, streams: int) -> None:
        memory = data.weights["gate_up"]
        super().__init__(data.settings, "ours", work="read", memory=memory, streams=streams)
        self.data, self.tokens = data, tokens

    def time(self, first: int, passes: int) -> float:
        gate, gate_up, down = self.data.weights.values()
        batches = (self.data.batch(first + index, self.tokens) for index in range(passes))
        used = sum(len(set(self.data.ids[it].flatten().tolist())) for it in batches) / passes
        needed = gate.nbytes + used * (gate_up[0].nbytes + down[0].nbytes)
        return super().time(0, 1) * needed / gate_up.nbytes


def _pytorch(data: Data, tokens: int, dtype: torch.dtype, form: str) -> OnHost:
    gate, gate_up, down = data.of_type(dtype).values()
    product, experts = PRODUCTS[form], list(zip(gate_up, down, strict=True))
    if form == "oneDNN":
        pack, rows = torch.ops.mkldnn._reorder_linear_weight, max(1, tokens * TOP_K // len(gate))
        experts = [(pack(first, rows), pack(second, rows)) for first, second in experts]

    def forward(x: Tensor) -> Outputs:
        best, ids = F.linear(x, gate).topk(TOP_K, sorted=False)
        ordered, order = ids.flatten().sort()
        used, counts = (it.tolist() for it in ordered.unique_consecutive(return_counts=True))
        sources, shares = order // TOP_K, best.softmax(-1).view(-1, 1)[order]
        output = torch.zeros_like(x)
        for expert, own, share in zip(
            used, sources.split(counts), shares.split(counts), strict=True
        ):
            first, second = experts[expert]
            gated, up = product(x.index_select(0, own), first).chunk(2, -1)
            output.index_add_(0, own, product(F.silu(gated).mul_(up).mul_(share), second))
        return [output]

    batches = [[batch] for batch in data.pool.to(dtype).split(tokens)]
    return OnHost(forward, batches, data.settings.threads)


def _has_onednn(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    short = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    return short is None or getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported")()


def _library(data: Data, tokens: int, peer: str, dtype: torch.dtype) -> Native:
    output = blank(torch.float32, tokens, data.pool.shape[1])
    pool = data.pool.to(dtype if peer == "candle" else torch.float32)
    arguments = {"input": pool, "top_k": TOP_K, **data.of_type(dtype)}
    return Native(data.settings, peer, {"output": output}, {}, **arguments)


def _row(data: Data, tokens: int) -> Result:
    settings, passes = data.settings, max(1, 16 // tokens)
    entries = [data.ours("moeity", tokens, passes)]
    if tokens <= 16:
        loops = {f"{n} streams": partial(Reading, data, tokens, n) for n in (1, 2, 4, 8)}
        entries.append(Entry(READ, loops, None, passes))
    else:
        gate, gate_up, down = data.weights.values()
        count = tokens * (gate.numel() + TOP_K * (gate_up[0].numel() + down[0].numel()))
        peak = partial(Native, settings, "ours", work="fma", count=count)
        entries.append(Entry(FMA, {"float32": peak}, None, 1))
    peers: dict[str, Variants] = {
        "ggml": {type_name(t): partial(_library, data, tokens, "ggml", t) for t in FLOATS},
        "candle": {type_name(t): partial(_library, data, tokens, "candle", t) for t in FLOATS[::2]},
        "PyTorch": {
            f"{type_name(dtype)}, {form}": partial(_pytorch, data, tokens, dtype, form)
            for dtype in FLOATS
            for form in PRODUCTS
            if form != "oneDNN" or _has_onednn(dtype)
        },
    }
    present = [peer for peer in peers if peer in settings.peers]
    entries += [Entry(peer, peers[peer], entries[0].check, passes) for peer in present]

    result = measure(settings, f"layer: {tokens} x {data.shape}", entries)
    result.ratio(READ, "moeity", Target(0.85) if tokens == 1 else None, "share of read bandwidth")
    result.ratio(FMA, "moeity", Target(0.7), "share of peak FMA")
    targets = {1: {"ggml": Target(1.25)}, 16: {"ggml": Target(1.6)}}.get(tokens, {})
    if tokens > 16 and len(present) == len(peers):
        targets[min(peers, key=lambda peer: median(result.timings[peer].seconds))] = Target(1.7)
    for peer in present:
        result.ratio(peer, "moeity", targets.get(peer))
    return result


def rows(settings: Settings, wants: Callable[[str], bool]) -> Iterator[Result]:
    sizes = {"layer-1": 1, "layer-16": 16, "layer-512": settings.size(512, 32)}
    data = Data(settings, 2 * sizes["layer-512"])
    return (_row(data, tokens) for name, tokens in sizes.items() if wants(name))
