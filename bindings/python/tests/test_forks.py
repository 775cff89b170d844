"""A forked child works or gets an error, and its parent goes on."""

import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import moeity
import numpy as np
import pytest
import torch
from conftest import PATIENCE, SPEC, in_child, on_each, paused_in, step, threads, weights
from moeity import Endpoint, ExchangeSpec, GatedMlp, Moe, Profiler, Recorder, Spec

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def route_much(moe):
    assert moe.route(np.zeros((20_000, 64), np.float32))[0][-1].tolist() == [0, 1]


def test_a_child_uses_and_drops_its_parents_objects_and_starts_threads_of_its_own():
    moeity.set_num_threads(3)
    kept = [Moe(Spec(64, 2))]
    route_much(kept[0])

    def helpers():
        return [it.read_text() for it in Path("/proc/self/task").glob("*/comm")].count("moeity\n")

    def child():
        route_much(kept[0])
        assert helpers() == 2
        moeity.set_num_threads(2)
        kept[0] = Moe(Spec(64, 2))
        route_much(kept[0])

    in_child(child)
    route_much(kept[0])


def test_a_child_sets_its_threads():
    moeity.set_num_threads(2)
    in_child(lambda: moeity.set_num_threads(3))


@pytest.mark.parametrize("finishes", [False, True])
def test_a_profilers_window_stays_with_the_parent(tmp_path, finishes):
    kept = [Profiler()]
    kept[0].start(f"dir={tmp_path}")

    def mark(tag):
        with kept[0].step(), kept[0].span(tag):
            pass

    def child():
        mark("of_the_child")
        if finishes:
            kept[0].finish()
            with pytest.raises(ValueError, match="forked"):
                kept[0].start()
        kept[0] = Profiler()
        kept[0].start()
        mark("of_the_child")
        assert len(kept[0].collect().lines) == 1

    mark("before")
    in_child(child)
    mark("afterwards")
    kept[0].finish()
    (text,) = (it.read_text() for it in tmp_path.iterdir())
    assert '"before"' in text and '"afterwards"' in text and "of_the_child" not in text


@pytest.mark.parametrize("transport", ["threads", "processes"])
def test_a_child_cannot_disturb_its_parents_exchange(transport):
    exchanges = threads(transport=transport)[1]

    def child():
        for use in moeity.Exchange.abandon, moeity.Exchange.synchronize, step:
            with pytest.raises(ValueError, match="`exchange` belongs to the process"):
                use(exchanges[0])
        exchanges.clear()
        assert step(threads(1, transport=transport)[1][0]).unique().tolist() == [2]

    in_child(child)
    assert [it.unique().tolist() for it in on_each(step, exchanges)] == [[2], [2]]


@pytest.mark.parametrize("raises", [False, True])
def test_a_child_of_the_experts_function_leaves_the_step_to_its_parent(raises):
    exchanges, parent = threads(transport="processes")[1], os.getpid()

    def function(batch):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        elif raises:
            raise ValueError("forked")

    def forking_step(exchange):
        outcome = None
        try:
            outcome = step(exchange) if exchange.rank else step(exchange, function)
        except ValueError as error:
            outcome = error
        finally:
            if os.getpid() != parent:
                os._exit(int("forked" not in str(outcome)))
        return outcome

    for work in forking_step, step:
        assert [it.unique().tolist() for it in on_each(work, exchanges)] == [[2], [2]]


def test_an_endpoint_from_before_the_fork_connects_in_the_child():
    endpoint = Endpoint(ExchangeSpec(SPEC, 1, 40, 16, torch.float32), 0)
    in_child(lambda: step(endpoint.connect([endpoint.address])))


def test_a_rank_that_connected_in_a_child_outlives_the_parents_copy_of_its_endpoint():
    spec = ExchangeSpec(SPEC, 2, 40, 16, torch.float32, transport="processes")
    context = multiprocessing.get_context("fork")
    (ours, theirs), endpoints = context.Pipe(), [Endpoint(spec, 1)]

    def late_rank():
        exchange = endpoints[0].connect([theirs.recv(), endpoints[0].address])
        theirs.send("connected")
        theirs.recv()
        # Long enough for the other rank to look for this one.
        time.sleep(0.3)
        step(exchange)

    child = context.Process(target=late_rank, daemon=True)
    child.start()
    own = Endpoint(spec, 0)
    ours.send(own.address)
    exchange = own.connect([own.address, endpoints[0].address])
    assert ours.poll(PATIENCE)
    endpoints.clear()
    ours.send("dropped")
    assert step(exchange).eq(2).all()
    child.join(PATIENCE)
    assert child.exitcode == 0


def test_a_recorder_in_another_threads_call_is_an_error_in_the_child():
    recorder = Recorder(SPEC, 1)

    def child():
        with pytest.raises(ValueError, match="`recorder` was in use"):
            recorder.snapshot()

    with paused_in(lambda it: step(threads(1)[1][0], it, record=recorder.layer(0))):
        in_child(child)
    in_child(recorder.snapshot)


def test_no_child_waits_for_a_scratch_that_another_thread_had():
    mlp, rows, is_over = weights(1, 256, 256)[1:], np.ones((2000, 256), np.float32), Event()
    busy = GatedMlp(*mlp)
    sibling = GatedMlp(*mlp, sibling=busy)

    def work():
        while not is_over.is_set():
            busy(rows)

    def child():
        try:
            sibling(rows[:1])
        except ValueError as error:
            assert "`experts` was in use" in str(error)
        GatedMlp(*mlp)(rows[:1])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work)
        try:
            for _ in range(5):
                in_child(child)
        finally:
            is_over.set()
