"""Arrays on a GPU, as far as a double of the CUDA driver can show them."""

import ctypes
import os
from contextlib import contextmanager, nullcontext

import moeity
import moeity.distributed
import numpy as np
import pytest
import torch
from conftest import PATIENCE, SPEC, eager, in_child, interrupted, weights
from moeity import Endpoint, ExchangeSpec, GatedMlp, Layer, Moe, _arrays

pytestmark = pytest.mark.skipif(
    "MOEITY_DOUBLE_DEVICES" not in os.environ,
    reason="needs the CUDA double, which .ci/steps/python loads",
)

# Each of these can wait for a peer's card.
FORBIDDEN = "Alloc", "Free", "Module", "Synchronize"


class OnGpu:
    """A NumPy array's copy in device memory. Its capsule is the array's, with two changes."""

    def __init__(self, driver, array):
        self.driver, self.array, self.address = driver, array.copy(), ctypes.c_uint64()
        assert driver.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(array.nbytes)) == 0
        self.write(array)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == -1
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        (ctypes.c_uint64 * 2).from_address(pointer(capsule, b"dltensor"))[:] = self.address.value, 2
        return capsule

    def write(self, array):
        self.array[...] = array
        at, size = ctypes.c_void_p(self.array.ctypes.data), ctypes.c_size_t(self.array.nbytes)
        assert self.driver.cuMemcpyHtoDAsync_v2(self.address, at, size, self.driver.stream) == 0

    def read(self):
        to, size = ctypes.c_void_p(self.array.ctypes.data), ctypes.c_size_t(self.array.nbytes)
        assert self.driver.cuMemcpyDtoHAsync_v2(to, self.address, size, self.driver.stream) == 0
        assert self.driver.cuStreamSynchronize(self.driver.stream) == 0
        return self.array


@pytest.fixture
def driver(monkeypatch):
    return open_driver(monkeypatch)


def open_driver(monkeypatch):
    """The double, with a stream on each of two cards. The first is current."""
    driver, context, streams = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), {}
    assert driver.cuInit(0) == 0
    for ordinal in 1, 0:
        driver.stream = streams[ordinal] = ctypes.c_void_p()
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal) == 0
        assert driver.cuCtxPushCurrent_v2(context) == 0
        assert driver.cuStreamCreate(ctypes.byref(driver.stream), 1) == 0
    monkeypatch.setattr(_arrays, "current_stream", lambda ordinal: streams[ordinal].value)
    return driver


@contextmanager
def calls_of(driver, before=lambda name: None):
    """The names of the driver's calls. Unlike its census, they show memory that comes and goes."""
    names, kind = set(), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)

    @kind
    def hook(address, length):
        names.add(name := ctypes.string_at(address, length).decode())
        before(name)
        return 0

    driver.moeity_double_set_hook(hook)
    try:
        yield names
    finally:
        driver.moeity_double_set_hook(None)


@contextmanager
def captured(driver):
    """Captures the current stream into the executable graph that it yields."""
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuStreamBeginCapture_v2(driver.stream, 0) == 0
    try:
        yield executable
    finally:
        assert driver.cuStreamEndCapture(driver.stream, ctypes.byref(graph)) == 0
    flags = ctypes.c_uint64()
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, flags) == 0


def connect(cards, **options):
    spec = ExchangeSpec(SPEC, len(cards), 5, 16, "float32", transport="threads", **options)
    endpoints = [Endpoint(spec, rank, f"cuda:{card}") for rank, card in enumerate(cards)]
    return [it.connect([other.address for other in endpoints]) for it in endpoints]


def experts_on(driver, mlp):
    return GatedMlp(*([OnGpu(driver, it) for it in stack.numpy()] for stack in mlp))


def test_work_goes_to_the_current_stream_and_devices_do_not_mix(driver):
    moe, logits = moeity.Moe(moeity.Spec(8, 2)), np.random.default_rng(0).random((5, 8), np.float32)
    expected = moe.route(logits)
    ours, out = OnGpu(driver, logits), tuple(OnGpu(driver, np.zeros_like(it)) for it in expected)
    moe.route(ours, out=out)
    # The double runs only the stream that is waited for, so work on any other would not be done.
    assert all(np.array_equal(found.read(), it) for found, it in zip(out, expected, strict=True))
    with pytest.raises(ValueError, match="`bias` is on cpu, but `logits` is on cuda:0"):
        moe.route(ours, bias=logits[0], out=out)
    moe.sort(OnGpu(driver, expected[0] + 8), out={"positions": out[0]})
    with pytest.raises(ValueError, match="id out of range"):
        moe.check()


@pytest.mark.parametrize("is_exchange_first", [False, True])
@pytest.mark.parametrize("by_function", [False, True])
def test_no_step_allocates_frees_or_loads(driver, monkeypatch, is_exchange_first, by_function):
    # NumPy cannot adopt device memory, but our own calls take a batch's arrays as they come.
    monkeypatch.setattr(np, "from_dlpack", lambda exported: exported)
    (router, *mlp), hidden = weights(), torch.randn(5, 16)
    expected = Layer(SPEC).forward(hidden, router, GatedMlp(*mlp), shared=GatedMlp(*weights(1)[1:]))

    exchanges = connect([0]) if is_exchange_first else None
    experts, shared, moe = experts_on(driver, mlp), experts_on(driver, weights(1)[1:]), Moe(SPEC)
    layer = Layer.parallel((exchanges or connect([0]))[0])
    hidden, router, out, logits, ids, scores, rows = (
        OnGpu(driver, it.numpy())
        for it in [hidden, router, hidden * 0, torch.ones(1, 8), torch.ones(1, 2).int()]
        + [torch.ones(1, 2), torch.ones(10, 16)]
    )

    def function(batch):
        moe.route(logits, out=(ids, scores))
        experts(batch.input, batch.counts, batch.offsets, out=rows)
        experts(rows, batch.counts, batch.offsets, out=batch.output)

    with calls_of(driver) as names:
        layer.forward(hidden, router, function if by_function else experts, shared=shared, out=out)
    assert "cuLaunchKernel" in names
    assert not [it for it in names if any(word in it for word in FORBIDDEN)]
    if not by_function:
        np.testing.assert_allclose(out.read(), expected, atol=1e-5)
    layer.check()


@pytest.mark.parametrize("capacity", [10, 4])
def test_two_overlapped_micro_batches_replay_as_one_graph(
    driver, monkeypatch, low_latency, capacity
):
    monkeypatch.setattr(np, "from_dlpack", lambda exported: exported)
    router, *mlp = weights()
    options = {"low_latency": low_latency, "capacity": capacity, "max_rounds": 3}
    exchanges, experts = connect([0], **options) + connect([0], **options), experts_on(driver, mlp)
    like = torch.ones(5, 16), torch.ones(5, 2).long(), torch.ones(5, 2), torch.ones(5, 16)
    arrays = [[OnGpu(driver, it.numpy()) for it in like] for _ in exchanges]
    rows = OnGpu(driver, np.zeros((capacity, 16), np.float32))

    with captured(driver) as graph, calls_of(driver) as names:
        steps = [
            (it, it.dispatch_send(*x[:3]), x[3]) for it, x in zip(exchanges, arrays, strict=True)
        ]
        for _ in range(steps[0][1].rounds_left):
            for exchange, handle, _ in steps:
                batch = exchange.dispatch_receive(handle)
                outputs = experts(batch.input, batch.counts, batch.offsets, out=rows)
                exchange.combine_send(outputs, handle)
        for exchange, handle, out in steps:
            exchange.combine_receive(handle, out=out)
    assert "cuLaunchKernel" in names
    assert not [it for it in names if any(word in it for word in FORBIDDEN)]

    for inputs in torch.randn(2, 2, 5, 16):
        for hidden, ours in zip(inputs, arrays, strict=True):
            scores, ids = (hidden @ router.T).softmax(-1).topk(2)
            for array, values in zip(ours[:3], [hidden, ids, scores], strict=True):
                array.write(values.numpy())
        assert driver.cuGraphLaunch(graph, driver.stream) == 0
        for hidden, (*_, out) in zip(inputs, arrays, strict=True):
            np.testing.assert_allclose(out.read(), eager(hidden, router, *mlp, 2), atol=1e-5)


def test_a_step_is_captured_whole_or_not_at_all(driver, monkeypatch, low_latency):
    monkeypatch.setattr(np, "from_dlpack", lambda exported: exported)
    (exchange,) = connect([0], low_latency=low_latency)
    like = torch.ones(5, 16), torch.ones(5, 2).int(), torch.ones(5, 2), torch.ones(5, 16)
    *tokens, out = (OnGpu(driver, it.numpy()) for it in like)
    with captured(driver):
        step = exchange.dispatch(*tokens)
    with pytest.raises(ValueError, match="captured only in part"):
        exchange.combine(*step, out=out)
    # None of that step has run, so the exchange outlasts its handle.
    del step
    step = exchange.dispatch(*tokens)
    with captured(driver), pytest.raises(ValueError, match="captured only in part"):
        exchange.combine(*step, out=out)
    assert (exchange.combine(*step, out=out).read() == 2).all()


def test_a_handle_that_is_dropped_during_another_call_still_ends_its_step(driver):
    (ours,) = connect([0])
    like = torch.ones(5, 16), torch.ones(5, 2).int(), torch.ones(5, 2)
    kept = [ours.dispatch_send(*(OnGpu(driver, it.numpy()) for it in like))]
    with calls_of(driver, lambda name: "Synchronize" in name and kept.clear()):
        ours.synchronize()
    assert not kept
    with pytest.raises(moeity.PeerLostError, match="rank 0"):
        ours.synchronize()


@pytest.mark.parametrize(
    ("cards", "capacity"),
    [([0, 0], None), ([0, 1], 2), ([0, 1], 20)],
    ids=["for_a_neighbour", "for_the_rounds", "for_the_stream"],
)
def test_ctrl_c_ends_a_wait(driver, cards, capacity):
    ours, theirs = connect(cards, capacity=capacity, deadline=PATIENCE)
    experts = experts_on(driver, weights(4)[1:])
    arrays = torch.ones(5, 16), torch.ones(5, 2).int(), torch.ones(5, 2), torch.ones(5, 16)
    *tokens, out = (OnGpu(driver, it.numpy()) for it in arrays)
    with interrupted():
        ours.forward(*tokens, experts, out=out)
        ours.synchronize()
    theirs.abandon()
    for exchange in theirs, ours:
        with pytest.raises(moeity.PeerLostError):
            exchange.synchronize()


def test_ctrl_c_ends_the_wait_for_an_nccl_group(driver):
    spec, id = ExchangeSpec(SPEC, 2, 5, 16, "float32", transport="nccl"), moeity.nccl_id("cuda:0")
    with interrupted():
        moeity.Exchange.over_nccl(spec, 0, id, "cuda:0")
    # The thread that was left behind joins now, and leaves.
    moeity.Exchange.over_nccl(spec, 1, id, "cuda:1")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_never_calls_the_driver(driver):
    kept, rows = [*connect([0]), experts_on(driver, weights(1)[1:])], np.ones((1, 16), np.float32)
    rows, out = OnGpu(driver, rows), OnGpu(driver, rows)

    def child():
        with calls_of(driver) as names:
            for use in kept[0].synchronize, lambda: kept[1](rows, out=out), lambda: connect([1]):
                with pytest.raises(RuntimeError, match="forked from one that had used a GPU"):
                    use()
            kept.clear()
        assert not names

    in_child(child)
    kept[0].synchronize()


def _connect_processes(rank, store, is_lossy):
    open_driver(pytest.MonkeyPatch())
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    spec = ExchangeSpec(SPEC, 2, 5, 16, "float32", transport="processes")
    refusal = pytest.raises(ValueError, match="were lost; use the collective transport")
    with refusal if is_lossy else nullcontext():
        moeity.distributed.connect(spec, device=f"cuda:{rank}").synchronize()
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("is_lossy", [False, True])
def test_connect_refuses_a_link_that_loses_rows(tmp_path, monkeypatch, is_lossy):
    monkeypatch.setenv("MOEITY_DOUBLE_LOSES", "rows" if is_lossy else "")
    torch.multiprocessing.spawn(_connect_processes, [tmp_path / "store", is_lossy], nprocs=2)
