"""A whole layer of Qwen3-30B-A3B's shape, from the gate to the combined output."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import agreement
from ..data import FLOATS, QWEN, TOP_K, Model, blank, normal, type_name
from ..formats import BF16, FP8, MXFP4, Q4_K, Format, Stored
from ..measure import CHECKED, Entry, Outputs, Variants, measure, our_entry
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
FORMATS = {"layer": BF16, "q4_k": Q4_K, "mxfp4": MXFP4, "fp8": FP8}
TOKENS = (1, 16, 512)
NAMES = [f"{name}-{tokens}" for name in FORMATS for tokens in TOKENS]


class Data:
    def __init__(self, settings: Settings, tokens: int) -> None:
        self.settings, self.model = settings, Model(QWEN.name, settings.size(QWEN.experts, 16))
        experts, hidden, inner = (
            self.model.experts,
            settings.size(2048, 256),
            settings.size(768, 256),
        )
        self.shape = f"top-{TOP_K} of {experts} experts, {hidden} x {inner}"
        self.weights = {
            "gate": normal(1, experts, hidden, scale=hidden**-0.5),
            "gate_up": normal(2, experts, 2 * inner, hidden, scale=hidden**-0.5),
            "down": normal(3, experts, hidden, inner, scale=inner**-0.5),
        }
        self.converted = {torch.bfloat16: self.weights}
        self.kept: dict[str, dict[str, Stored]] = {}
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

    def stored(self, form: Format) -> dict[str, Stored]:
        if form.name not in self.kept:
            self.kept[form.name] = {it: form.store(self.weights[it]) for it in ("gate_up", "down")}
        return self.kept[form.name]

    def arguments(self, form: Format) -> dict[str, object]:
        """The weights, for a library."""
        stored = self.stored(form).items()
        scales = {f"{name}_scales": it.scales for name, it in stored}
        return {
            **self.weights,
            **form.arguments,
            **scales,
            **{name: it.codes for name, it in stored},
        }

    def batch(self, index: int, tokens: int) -> slice:
        start = index % (len(self.pool) // tokens) * tokens
        return slice(start, start + tokens)

    def check(self, tokens: int, form: Format = BF16) -> Callable[[Outputs], None]:
        batch = self.batch(CHECKED, tokens)
        x, ids, shares = self.pool[batch].float(), self.ids[batch], self.shares[batch]
        expected, (gate_up, down) = torch.zeros_like(x), self.stored(form).values()
        for expert in range(self.model.experts):
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            if len(rows):
                gate, up = (x[rows] @ gate_up.decode(expert).T).chunk(2, -1)
                output = (F.silu(gate) * up) @ down.decode(expert).T
                expected[rows] += shares[rows, slots, None] * output
        return lambda found: agreement.close("the outputs", found[0], expected, 0.03)

    def ours(
        self, name: str, tokens: int, passes: int = 1, form: Format = BF16, precision: str = ""
    ) -> Entry:
        precision = precision or form.precision

        def make(library: str) -> Native:
            output = blank(torch.bfloat16, tokens, self.pool.shape[1])
            arguments = {"input": self.pool, **self.arguments(form), **self.model.arguments}
            native = Native(
                self.settings,
                library,
                {"output": output},
                {},
                work="layer",
                precision=precision,
                **arguments,
            )
            native.bytes += self.pool[:tokens].nbytes
            return native

        return our_entry(name, f"{precision} precision", make, self.check(tokens, form), passes)


class Reading(Native):
    """Reads more than any cache holds, and scales that to the weights that the passes use."""

    def __init__(self, data: Data, tokens: int, form: Format, streams: int) -> None:
        memory = data.weights["gate_up"]
        super().__init__(data.settings, "ours", work="read", memory=memory, streams=streams)
        self.data, self.tokens = data, tokens
        self.expert_bytes = sum(it.expert_bytes for it in data.stored(form).values())

    def time(self, first: int, passes: int) -> float:
        gate, gate_up, _ = self.data.weights.values()
        batches = (self.data.batch(first + index, self.tokens) for index in range(passes))
        used = sum(len(set(self.data.ids[it].flatten().tolist())) for it in batches) / passes
        needed = gate.nbytes + used * self.expert_bytes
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


def _limit(data: Data, tokens: int, form: Format, passes: int) -> Entry:
    if tokens <= 16:
        loops = {f"{n} streams": partial(Reading, data, tokens, form, n) for n in (1, 2, 4, 8)}
        return Entry(READ, loops, None, passes)
    gate, gate_up, down = data.weights.values()
    count = tokens * (gate.numel() + TOP_K * (gate_up[0].numel() + down[0].numel()))
    return Entry(
        FMA, {"float32": partial(Native, data.settings, "ours", work="fma", count=count)}, None, 1
    )


def _quantised_row(data: Data, tokens: int, form: Format) -> Result:
    def ggml(**options: bool) -> Native:
        output = {"output": blank(torch.float32, tokens, data.pool.shape[1])}
        arguments = {"input": data.pool.float(), "top_k": TOP_K, **data.arguments(form), **options}
        return Native(data.settings, "ggml", output, {}, **arguments)

    passes = max(1, 16 // tokens) * (4 if tokens <= 16 else 1)
    entries = [data.ours("moeity", tokens, passes, form)]
    if tokens <= 16:
        entries.append(_limit(data, tokens, form, passes))
    if form is FP8:
        entries.append(data.ours("moeity on bf16", tokens, passes))
    elif "ggml" in data.settings.peers:
        forms: Variants = {"plain": ggml, "repacked": partial(ggml, repacks=True)}
        entries.append(Entry("ggml", forms, entries[0].check, passes))

    result = measure(data.settings, f"{form.name} layer: {tokens} x {data.shape}", entries)
    share = Target(0.8 if form is FP8 else 0.85) if tokens == 1 else None
    result.ratio(READ, "moeity", share, "share of read bandwidth")
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text()
    few, many = (1.7, 2 if has_vnni else 1.5) if form is Q4_K else (1.8, 3)
    result.ratio("ggml", "moeity", None if tokens == 1 else Target(few if tokens == 16 else many))
    result.ratio("moeity", "moeity on bf16", Target(at_most=1.15) if tokens > 16 else None)
    return result


def _row(data: Data, tokens: int) -> Result:
    settings, passes = data.settings, max(1, 16 // tokens)
    entries = [
        data.ours("moeity", tokens, passes),
        data.ours("moeity in f32", tokens, passes, precision="f32"),
        _limit(data, tokens, BF16, passes),
    ]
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
    result.ratio(READ, "moeity", Target(0.9 if tokens == 1 else 0.85), "share of read bandwidth")
    result.ratio(FMA, "moeity in f32", Target(0.7), "share of peak FMA, in f32")
    targets = {"PyTorch": Target(1.3)} if tokens > 16 else {}
    if tokens > 16 and len(present) == len(peers):
        fastest = min(peers, key=lambda peer: median(result.timings[peer].seconds))
        result.ratio(fastest, "moeity", Target(1.7), "the fastest peer / moeity")
    for peer in present:
        result.ratio(peer, "moeity", targets.get(peer))
    return result


def rows(settings: Settings, wants: Callable[[str], bool]) -> Iterator[Result]:
    most = settings.size(TOKENS[-1], 32)
    data = Data(settings, 2 * most)
    for name, form in FORMATS.items():
        for tokens in (min(it, most) for it in TOKENS if wants(f"{name}-{it}")):
            yield _row(data, tokens) if form is BF16 else _quantised_row(data, tokens, form)
        data.converted = {torch.bfloat16: data.weights}
