import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Timer

import pytest
import torch
from moeity import Endpoint, ExchangeSpec, Spec

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests" / "data"
SPEC = Spec(8, 2)
# Seconds that only a test which fails will wait.
PATIENCE = 60
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def one_thread():
    """For tiny models, whose threads would only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=[False, True], ids=["throughput", "low_latency"])
def low_latency(request):
    return request.param


def weights(experts=8, hidden=16, inner=24, device="cpu"):
    """A gate, and the experts' gate, up and down matrices."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(experts, hidden), *[(experts, inner, hidden)] * 2, (experts, hidden, inner)]
    return [(torch.randn(shape, generator=generator) / 4).to(device) for shape in shapes]


def eager(hidden, router, gate, up, down, top_k):
    """The block in plain PyTorch."""
    scores, ids = (hidden @ router.T).softmax(-1).topk(top_k)
    inner = torch.nn.functional.silu(torch.einsum("th,tkih->tki", hidden, gate[ids]))
    inner = inner * torch.einsum("th,tkih->tki", hidden, up[ids])
    return torch.einsum("tk,tki,tkhi->th", scores, inner, down[ids])


def threads(ranks=2, max_tokens=40, transport="threads", **options):
    """An exchange of 16 floats a token among 8 experts: its spec, and each rank's end."""
    spec = ExchangeSpec(SPEC, ranks, max_tokens, 16, torch.float32, transport=transport, **options)
    endpoints = [Endpoint(spec, rank) for rank in range(ranks)]
    return spec, [it.connect([other.address for other in endpoints]) for it in endpoints]


def on_each(work, *lists):
    """Ranks wait for one another, so this ends only if waiting releases the GIL."""
    with ThreadPoolExecutor(len(lists[0])) as pool:
        futures = [pool.submit(work, *items) for items in zip(*lists, strict=True)]
    return [future.exception() or future.result() for future in futures]


def routed(tokens, seed=0):
    """Tokens, ids and weights. They are small integers, so sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    hidden, ids, scores = (
        torch.randint(*bounds, (tokens, columns), generator=generator)
        for *bounds, columns in [(-9, 9, 16), (-1, 8, 2), (1, 5, 2)]
    )
    return hidden.float(), ids, scores.float()


def scaled(hidden, ids, scores):
    """In plain PyTorch, a block whose expert e multiplies by e + 1. An id of -1 adds nothing."""
    return hidden * ((ids + 1) * scores).sum(1, keepdim=True)


def scaling(batch, experts):
    """That block's outputs for a batch. `experts` lists those of the rank."""
    rows, factors = torch.as_tensor(batch.input), torch.as_tensor(experts) + 1
    if batch.ids is None:
        return rows * factors[torch.as_tensor(batch.row_experts).clamp(0, len(factors) - 1), None]
    weighed = factors[torch.as_tensor(batch.ids)] * torch.as_tensor(batch.weights)
    return rows * weighed.sum(1, keepdim=True)


def step(exchange, experts=lambda batch: None, **options):
    """Sends 40 tokens of ones to expert 0, twice each."""
    tokens = torch.ones(40, 16), torch.zeros(40, 2, dtype=torch.int32), torch.ones(40, 2)
    return exchange.forward(*tokens, experts, **options)


@contextmanager
def paused_in(call):
    """Holds another thread inside the experts' function of `call(function)`."""
    is_inside, may_leave = Event(), Event()

    def function(batch):
        is_inside.set()
        may_leave.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, function)
        future.add_done_callback(lambda _: is_inside.set())
        is_inside.wait()
        try:
            yield
        finally:
            may_leave.set()
    future.result()


def in_child(work):
    """Does `work` in a forked child. One that hangs is killed."""

    def strictly():
        # A panic in a destructor is only printed.
        sys.unraisablehook = lambda _: os._exit(1)
        work()

    child = multiprocessing.get_context("fork").Process(target=strictly)
    child.start()
    child.join(PATIENCE)
    child.kill()
    child.join()
    assert child.exitcode == 0


@contextmanager
def interrupted():
    """Expects Ctrl-C to end a wait that would otherwise last for `PATIENCE`."""
    timer = Timer(0.2, os.kill, [os.getpid(), signal.SIGINT])
    start, handler = time.monotonic(), signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < PATIENCE
