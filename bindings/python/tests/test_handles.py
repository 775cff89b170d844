"""Separate calls that are out of order, or have bad arguments, or whose handle is dropped."""

import re

import pytest
import torch
from conftest import (
    PATIENCE,
    in_child,
    interrupted,
    on_each,
    routed,
    scaled,
    scaling,
    threads,
    weights,
)
from moeity import Layer, PeerLostError, Placement, Recorder, Replicas, TooManyRoundsError

TOKENS = routed(10)


def refused(reason, kind=ValueError):
    return pytest.raises(kind, match=re.escape(reason))


def finish(exchange, batch, handle):
    assert torch.equal(exchange.combine(scaling(batch, range(8)), handle), scaled(*TOKENS))


@pytest.fixture
def exchange(low_latency):
    return threads(1, low_latency=low_latency)[1][0]


def test_each_call_out_of_order_names_the_one_that_is_due(exchange):
    rows, handle = torch.zeros(80, 16), exchange.dispatch_send(*TOKENS)
    calls = {
        "dispatch_receive": lambda: exchange.dispatch_receive(handle),
        "combine": lambda: exchange.combine(rows, handle),
        "combine_send": lambda: exchange.combine_send(rows, handle),
        "combine_receive": lambda: exchange.combine_receive(handle),
    }

    def refuse(names, reason):
        for name in names.split():
            with refused(reason):
                calls[name]()

    refuse("combine combine_send combine_receive", "call dispatch_receive first")
    batch = exchange.dispatch_receive(handle)
    refuse("dispatch_receive combine_receive", "call combine or combine_send")
    exchange.combine_send(scaling(batch, range(8)), handle)
    refuse("combine combine_send", "has had its batch sent back")
    refuse("dispatch_receive", "has no rounds left; call combine_receive")
    assert torch.equal(exchange.combine_receive(handle), scaled(*TOKENS))
    refuse(" ".join(calls), "has been combined already")

    following = exchange.dispatch(*TOKENS)
    refuse(" ".join(calls), "has been combined already")
    assert handle.rounds_left == 0
    handle = None
    finish(exchange, *following)


def test_no_second_step_begins_while_one_is_open(exchange):
    layer, step = Layer.parallel(exchange), exchange.dispatch(*TOKENS)
    for call in [
        lambda: exchange.dispatch(*TOKENS),
        lambda: exchange.dispatch_send(*TOKENS),
        lambda: exchange.forward(*TOKENS, print),
        lambda: layer.forward(TOKENS[0], weights()[0], print),
        lambda: Layer.parallel(exchange),
    ]:
        with refused("`exchange` has a step that has not been combined"):
            call()
    exchange.synchronize()
    finish(exchange, *step)


def test_the_handles_and_batches_of_other_steps_are_refused(exchange):
    (other,), (old, handle) = threads(1)[1], exchange.dispatch(*TOKENS)
    finish(exchange, old, handle)
    ours, theirs = exchange.dispatch(*TOKENS), other.dispatch(*TOKENS)
    with refused("`handle` is of another exchange"):
        exchange.combine(*theirs)
    for batch in theirs[0], old:
        with refused("`outputs` is a batch of another exchange, step or round"):
            exchange.combine(batch, ours[1])
    finish(exchange, *ours)
    finish(other, *theirs)


def test_a_combine_with_rounds_left_sends_nothing(low_latency):
    (exchange,) = threads(1, low_latency=low_latency, capacity=12)[1]
    batch, handle = exchange.dispatch(*TOKENS)
    with refused("has rounds_left = 1; call combine_send and dispatch_receive"):
        exchange.combine(torch.zeros(12, 16), handle)
    exchange.combine_send(scaling(batch, range(8)), handle)
    with refused("has rounds_left = 1; call dispatch_receive and combine_send"):
        exchange.combine_receive(handle)
    finish(exchange, exchange.dispatch_receive(handle), handle)


def test_a_bad_argument_leaves_the_step_as_it_was(exchange):
    with refused("`hidden` has shape [10, 8]"):
        exchange.dispatch(TOKENS[0][:, :8], *TOKENS[1:])
    with refused("max_tokens"):
        exchange.dispatch(*routed(41))
    room = torch.zeros(160)
    scores = room[:20].view(10, 2).copy_(TOKENS[2])
    batch, handle = exchange.dispatch(*TOKENS[:2], scores)
    for outputs, options, kind, reason in [
        (None, {}, TypeError, "`outputs` is a NoneType"),
        (batch.output.half(), {}, TypeError, "`outputs` has type f16"),
        (batch.output[:9], {}, ValueError, "`outputs` has shape [9, 16], expected [80, 16]"),
        (torch.zeros(80, 32)[:, :16], {}, ValueError, "`outputs` has gaps"),
        (batch, {"out": torch.zeros(9, 16)}, ValueError, "`out` has shape [9, 16]"),
        (batch, {"shared": torch.zeros(9, 16)}, ValueError, "`shared` has shape [9, 16]"),
        (batch, {"out": batch.output[:10]}, ValueError, "`out` overlaps an earlier `batch."),
        (batch, {"out": room.view(10, 16)}, ValueError, "`out` overlaps `weights`"),
    ]:
        with refused(reason, kind):
            exchange.combine(outputs, handle, **options)
    finish(exchange, batch, handle)
    with refused("`hidden` overlaps an earlier `batch."):
        exchange.dispatch(batch.output[:10], *TOKENS[1:])


def test_an_id_out_of_range_is_raised_by_its_own_combine(exchange):
    step = exchange.dispatch(TOKENS[0], TOKENS[1] + 8, TOKENS[2])
    with refused("id out of range"):
        exchange.combine(*step)
    finish(exchange, *exchange.dispatch(*TOKENS))


@pytest.mark.parametrize("ask", ["dispatch_receive", "rounds_left"])
def test_too_many_rounds_end_the_step_and_not_the_exchange(low_latency, ask):
    def steps(exchange):
        handle = exchange.dispatch_send(*routed(40))
        with pytest.raises(TooManyRoundsError):
            handle.rounds_left if ask == "rounds_left" else exchange.dispatch_receive(handle)
        with refused("`handle` is of a step that failed"):
            exchange.dispatch_receive(handle)
        hidden, ids, scores = routed(2)
        found = exchange.combine(*exchange.dispatch(hidden, ids, scores))
        return torch.equal(found, hidden * ((ids >= 0) * scores).sum(1, keepdim=True))

    exchanges = threads(low_latency=low_latency, capacity=8, max_rounds=1)[1]
    assert on_each(steps, exchanges) == [True, True]


def test_a_step_keeps_its_replicas_and_lets_its_recorder_be_read(low_latency):
    (exchange,) = threads(1, low_latency=low_latency, expert_slots=8)[1]
    placement, recorder = Placement.trivial(1, 8, 1, 8), Recorder.for_exchange(exchange, 1)
    replicas = Replicas(placement, 0)
    recorder.start()
    step = exchange.dispatch(*TOKENS, replicas=replicas, record=recorder.layer(0))
    with refused("`replicas` are in use by a step"):
        replicas.update(placement)
    assert recorder.snapshot().logical.sum() == (TOKENS[1] >= 0).sum()
    finish(exchange, *step)
    replicas.update(placement)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["unreceived", "received", "rounds_left", "abandoned", "freed"])
def test_a_step_that_is_given_up_fails_the_peers_at_once(low_latency, how):
    kept = []

    def take_part(exchange):
        if exchange.rank == 1:
            with refused("rank 0 is lost", PeerLostError):
                exchange.forward(*TOKENS, lambda batch: None)
            return
        tokens = routed(10)
        handle = exchange.dispatch_send(*tokens)
        if how == "received":
            exchange.dispatch_receive(handle)
        elif how == "rounds_left":
            exchange.combine_send(exchange.dispatch_receive(handle), handle)
        elif how == "abandoned":
            kept.append(handle)
            exchange.abandon()
            with refused("`handle` is of a step that was abandoned"):
                exchange.dispatch_receive(handle)
        elif how == "freed":
            kept.append(handle)
            tokens[1].untyped_storage().resize_(0)
            with refused("`ids` was moved or freed during its step"):
                exchange.dispatch_receive(handle)

    def child():
        exchanges = threads(low_latency=low_latency, capacity=8, deadline=3600)[1]
        assert on_each(take_part, exchanges) == [None, None]

    in_child(child)


def test_a_handle_may_be_dropped_once_all_is_sent_back(low_latency):
    def steps(exchange):
        experts = range(4 * exchange.rank, 4 * exchange.rank + 4)
        for step in range(4):
            batch, handle = exchange.dispatch(*TOKENS)
            exchange.combine_send(scaling(batch, experts), handle)
            if step % 2 == exchange.rank:
                assert torch.equal(exchange.combine_receive(handle), scaled(*TOKENS))
            del handle

    assert on_each(steps, threads(low_latency=low_latency)[1]) == [None, None]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_the_step_to_its_parent(low_latency):
    (exchange,) = threads(1, transport="processes", low_latency=low_latency)[1]
    step = list(exchange.dispatch(*TOKENS))

    def child():
        with refused("fork"):
            exchange.combine(*step)
        step.clear()

    in_child(child)
    finish(exchange, *step)


def test_ctrl_c_ends_a_half_that_waits_and_tells_the_peer(low_latency):
    ours, theirs = threads(low_latency=low_latency, deadline=PATIENCE)[1]
    with interrupted():
        ours.dispatch(*TOKENS)
    with refused("rank 0 is lost", PeerLostError):
        theirs.combine(*theirs.dispatch(*TOKENS))
