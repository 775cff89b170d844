"""Calls that meet: what is in use says so, and Ctrl-C ends a wait."""

import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Timer, get_ident

import pytest
import torch
from conftest import PATIENCE, SPEC, interrupted, paused_in, step, threads, weights
from moeity import GatedMlp, Layer, PeerLostError, Placement, Profiler, Recorder, Replicas


def test_what_is_in_use_is_named():
    (router, *mlp), hidden = weights(1), torch.ones(3, 16)
    layer, shared, profiler = Layer(SPEC), GatedMlp(*mlp), Profiler()
    router, placement = weights()[0], Placement.trivial(1, 8, 1, 8)
    exchange, replicas = threads(1, expert_slots=8)[1][0], Replicas(placement, 0)
    with (
        paused_in(lambda it: layer.forward(hidden, router, it, shared=shared, profiler=profiler)),
        paused_in(lambda it: step(exchange, it, replicas=replicas)),
    ):
        for name, use in [
            ("Layer", lambda: layer.forward(hidden, router, print)),
            ("Layer", layer.check),
            ("GatedMlp", lambda: shared(hidden)),
            ("GatedMlp", lambda: GatedMlp(*mlp, sibling=shared)),
            ("Profiler", profiler.step),
            ("Profiler", lambda: Layer(SPEC).forward(hidden, router, print, profiler=profiler)),
            ("Exchange", exchange.synchronize),
            ("Replicas", lambda: replicas.update(placement)),
        ]:
            with pytest.raises(RuntimeError, match=f"the {name} is in use"):
                use()


@pytest.mark.parametrize("is_layer", [False, True])
def test_ctrl_c_ends_the_wait_for_a_rank_and_tells_it(is_layer):
    ours, theirs = threads(deadline=PATIENCE)[1]
    layer = Layer.parallel(ours)
    with interrupted():
        layer.forward(torch.ones(3, 16), weights()[0], print) if is_layer else step(ours)
    for exchange in ours, theirs:
        with pytest.raises(PeerLostError, match="rank 0 is lost"):
            step(exchange)


def test_a_handler_that_does_not_raise_lets_the_wait_go_on():
    (ours, theirs), futures = threads(deadline=PATIENCE)[1], []
    with ThreadPoolExecutor(1) as pool:
        old = signal.signal(signal.SIGUSR1, lambda *_: futures.append(pool.submit(step, theirs)))
        Timer(0.2, signal.pthread_kill, [get_ident(), signal.SIGUSR1]).start()
        try:
            assert torch.equal(step(ours), futures[0].result())
        finally:
            signal.signal(signal.SIGUSR1, old)


def test_ctrl_c_ends_the_wait_for_a_recorder_in_another_threads_step():
    recorder = Recorder(SPEC, 1)
    with paused_in(lambda it: step(threads(1)[1][0], it, record=recorder.layer(0))), interrupted():
        recorder.snapshot()
    assert recorder.snapshot().passes == []
