"""Each check raises if it fails. The CPU backend stands for the reference, whose bits it has."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import moeity
import torch
from comparison import agreement
from comparison.settings import Failure
from moeity import Layout, Moe, Spec
from torch import Tensor

from .block import EXPERTS, HIDDEN, SPEC, TOP_K, Block
from .card import Card

CHECKS: dict[str, Callable[[Card], None]] = {}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
DEEPSEEK = Spec(256, 8, score="sigmoid", groups=(8, 4), renormalize=True, scale=2.5)


def check(title: str) -> Callable[[Callable[[Card], None]], None]:
    return partial(CHECKS.__setitem__, title)


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Failure(f"{what}: {found}, where {expected} is expected")


def _same_bits(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    for index, pair in enumerate(zip(found, expected, strict=True)):
        ours, theirs = (it.cpu().contiguous().view(torch.uint8) for it in pair)
        agreement.equal(f"the bytes of result {index}", ours, theirs)


def _stages(moe: Moe, logits: Tensor, hidden: Tensor) -> list[Tensor]:
    ids, weights = moe.route(logits)
    index = moe.sort(ids, outputs=["positions", "counts", "offsets", "indices"])
    positions = index["positions"]
    rows = moe.permute(hidden, positions)
    fp8 = moe.permute_fp8(hidden, positions, torch.float8_e4m3fn)
    return [ids, weights, *index.values(), rows, *fp8, moe.combine(rows, ids, weights, positions)]


def _inputs(spec: Spec, tokens: int, dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(tokens, width).to(dtype) for width in (spec.experts, HIDDEN)]


@check("The stages have the CPU's bits, also on strided rows")
def stages(card: Card) -> None:
    for spec in (SPEC, DEEPSEEK):
        moe = Moe(spec)
        for dtype in FLOATS:
            for tokens in (1, 37, 1100):
                inputs = _inputs(spec, tokens, dtype)
                strided = [card.place(it.repeat(1, 2))[:, : it.shape[1]] for it in inputs]
                found = _stages(moe, *strided)
                _expect("the devices", {it.device.type for it in found}, {card.device})
                _same_bits(found, _stages(moe, *inputs))
        moe.check()


@check("The stages around a `GatedMlp` give PyTorch's block, in each layout")
def experts(card: Card) -> None:
    moe = Moe(SPEC)
    layouts = Layout.sorted(), Layout.aligned(16), Layout.masked(300)
    for dtype, layout in zip(FLOATS, layouts, strict=True):
        block = Block(card, dtype)
        hidden = block.tokens(300)
        ids, weights = moe.route(card.place(hidden.cpu().float() @ block.host_gate.T))
        index = moe.sort(ids, layout)
        _expect("the counts", index["counts"].tolist(), block.counts(hidden).tolist())
        rows = moe.permute(hidden, index["positions"], layout)
        rows = block.experts(rows, index["counts"], index["offsets"])
        block.check(hidden, moe.combine(rows, ids, weights, index["positions"]))


@check("A `Layer` gives PyTorch's block, and a token's bits do not depend on its batch")
def layer(card: Card) -> None:
    for dtype in FLOATS:
        block = Block(card, dtype)
        hidden = block.tokens(700)
        (first,), (grown,) = block.forward(hidden[:1]), block.forward(hidden)
        block.check(hidden, grown)
        _same_bits([first], [grown[:1]])
        block.layer.check()


@check("A function of PyTorch tensors can be the experts")
def function(card: Card) -> None:
    block = Block(card, torch.float32)
    hidden = block.tokens(50)
    output = block.layer.forward(hidden, block.gate, lambda batch: 3 * batch.input)
    agreement.close("the outputs", output.cpu(), 3 * hidden.cpu(), 1e-5)


@check("An id out of range raises")
def bad_id(card: Card) -> None:
    moe = Moe(SPEC)
    try:
        moe.sort(card.place(torch.full((3, TOP_K), EXPERTS + 7, dtype=torch.int32)))
        moe.check()
    except ValueError as error:
        _expect("the message names the cause", "out of range" in str(error), True)
    else:
        raise Failure("nothing was raised")


@check("Work follows PyTorch's current stream")
def side_stream(card: Card) -> None:
    moe, block, inputs = Moe(SPEC), Block(card), _inputs(SPEC, 600)
    sources = [*map(card.place, inputs), block.tokens(600)]
    logits, rows, hidden = late = [torch.zeros_like(it) for it in sources]
    # Set-up waits for the device, which would hide a wrong stream.
    _stages(moe, logits, rows)
    block.forward(hidden)
    with card.busy_side_stream():
        for target, source in zip(late, sources, strict=True):
            target.copy_(source)
        found = [it.clone() for it in _stages(moe, logits, rows) + block.forward(hidden)]
    _same_bits(found[:-1], _stages(moe, *inputs))
    block.check(hidden, found[-1])


@check("A graph of the stages replays on new inputs")
def graph_of_stages(card: Card) -> None:
    moe = Moe(DEEPSEEK)
    for tokens in (16, 1100):
        placed = [card.place(it) for it in _inputs(DEEPSEEK, tokens)]
        work = partial(_stages, moe, *placed)
        work()
        replay = card.capture(work)
        for _ in range(3):
            inputs = _inputs(DEEPSEEK, tokens)
            for target, source in zip(placed, inputs, strict=True):
                target.copy_(source)
            _same_bits(replay(), _stages(moe, *inputs))


def _replays(card: Card, block: Block, meanwhile: Callable[[], object]) -> None:
    hidden = block.tokens(16)
    block.forward(hidden)
    replay = card.capture(partial(block.forward, hidden))
    for _ in range(3):
        hidden.copy_(block.tokens(16))
        block.check(hidden, *replay())
        _same_bits(replay(), block.forward(hidden))
        meanwhile()
    block.layer.check()


@check("A graph of a `Layer` replays on new inputs, also after the layer has grown")
def graph_of_layer(card: Card) -> None:
    block = Block(card)
    _replays(card, block, lambda: block.forward(block.tokens(500)))


def _exchange(card: Card) -> moeity.Exchange:
    spec = moeity.ExchangeSpec(SPEC, 1, 64, HIDDEN, torch.bfloat16, transport="threads")
    endpoint = moeity.Endpoint(spec, 0, card.device)
    return endpoint.connect([endpoint.address])


@check("So does a graph of a `Layer` over an exchange of one rank")
def graph_of_exchange(card: Card) -> None:
    block = Block(card)
    block.layer = moeity.Layer.parallel(_exchange(card))
    _replays(card, block, lambda: block.forward(block.tokens(64)))


@check("A `Recorder` counts calls and replays, while it is on")
def recorder(card: Card) -> None:
    block, recorder = Block(card), moeity.Recorder(SPEC, 1, device=card.device)
    hidden, record = block.tokens(40), recorder.layer(0, "decode")
    recorder.start()
    block.forward(hidden, record)
    expected, replay = block.counts(hidden), card.capture(partial(block.forward, hidden, record))
    for _ in range(3):
        hidden.copy_(block.tokens(40))
        replay()
        expected += block.counts(hidden)
    recorder.stop()
    replay()
    recording = recorder.snapshot()
    _expect("the load", recording.logical.tolist(), [expected.tolist()])
    _expect("the passes", len(recording.passes), 4)


@check("A `Profiler` times the stages of calls and of replays")
def profiler(card: Card) -> None:
    block, profiler = Block(card), moeity.Profiler(device=card.device)
    hidden = block.tokens(40)
    work = partial(block.forward, hidden, profiler=profiler)
    work()
    profiler.set_capturing(True)
    replay = card.capture(work)
    profiler.set_capturing(False)
    profiler.start()
    for step in (work, replay, replay):
        with profiler.step("decode"):
            (output,) = step()
        block.check(hidden, output)
    trace = profiler.collect()
    print(*trace.lines, sep="\n")
    _expect("the steps and the lost spans", (len(trace.lines), trace.lost), (3, 0))
    spans = {it["tag"]: it for it in trace.statistics}
    for tag in ("moe_gate", "moe_route", "moe_experts", "moe_combine"):
        _expect(f"the spans of {tag}", spans[tag]["count"], 3)
    _expect("the experts take some time", spans["moe_experts"]["median"] > 0, True)


def _used_objects(card: Card) -> list[object]:
    """One of each kind that holds memory on the card."""
    block, moe = Block(card), Moe(SPEC)
    recorder = moeity.Recorder(SPEC, 1, device=card.device)
    profiler = moeity.Profiler(device=card.device)
    block.forward(block.tokens(8), recorder.layer(0), profiler)
    _stages(moe, *map(card.place, _inputs(SPEC, 8)))
    replicas = moeity.Replicas(moeity.Placement.trivial(1, EXPERTS, 1, EXPERTS), 0, card.device)
    return [block, moe, recorder, profiler, replicas, _exchange(card)]


def _survives(card: Card, disturb: Callable[[], object]) -> None:
    block = Block(card)
    hidden = block.tokens(16)
    block.forward(hidden)

    def work() -> list[Tensor]:
        before = block.forward(hidden)
        disturb()
        return before + block.forward(hidden)

    replay = card.capture(work)
    for _ in range(2):
        hidden.copy_(block.tokens(16))
        for output in replay():
            block.check(hidden, output)
        # This allocates and frees, so anything whose release was put off may go.
        _used_objects(card)


@check("Dropping moeity's objects during a capture is harmless")
def drop_in_capture(card: Card) -> None:
    _survives(card, _used_objects(card).clear)


@check("So is the garbage collector")
def collect_in_capture(card: Card) -> None:
    held = [_used_objects(card)]
    held[0].append(held[0])

    # PyTorch may collect before a capture, so the cycle becomes garbage only inside it.
    def collect() -> None:
        held.clear()
        gc.collect()

    _survives(card, collect)
