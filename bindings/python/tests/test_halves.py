"""Dispatch and combine as separate calls give what plain PyTorch does."""

import gc
import multiprocessing
import os
import signal
import weakref

import numpy as np
import pytest
import torch
from conftest import PATIENCE, SPEC, on_each, routed, scaled, scaling, threads
from moeity import (
    Endpoint,
    ExchangeSpec,
    Layout,
    PeerLostError,
    Placement,
    Recorder,
    Replicas,
    Spec,
)

FORMS = {
    "by_expert": {},
    "pre_reduced": {"pre_reduced": True},
    "by_token": {"by_token": True},
    "contiguous": {"layout": Layout.contiguous(4)},
}


def whole(exchange, tokens, experts, is_in_place=False, **options):
    def outputs(batch):
        rows = scaling(batch, experts)
        if not is_in_place:
            return rows if torch.is_tensor(batch.input) else rows.numpy()
        batch.output[...] = rows
        return batch

    batch, handle = exchange.dispatch(*tokens)
    while handle.rounds_left:
        exchange.combine_send(outputs(batch), handle)
        batch = exchange.dispatch_receive(handle)
    return exchange.combine(outputs(batch), handle, **options)


def overlapped(exchanges, batches, experts, **options):
    """Each micro-batch's experts run while the other's rows travel."""
    handles = [it.dispatch_send(*x, **options) for it, x in zip(exchanges, batches, strict=True)]
    pairs = list(zip(exchanges, handles, strict=True))
    while unfinished := [pair for pair in pairs if pair[1].rounds_left]:
        for exchange, handle in unfinished:
            exchange.combine_send(scaling(exchange.dispatch_receive(handle), experts), handle)
    return [exchange.combine_receive(handle) for exchange, handle in pairs]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("capacity", [None, 7])
@pytest.mark.parametrize("is_numpy", [False, True])
def test_every_form_is_lossless_with_a_rank_without_tokens(low_latency, form, capacity, is_numpy):
    spec, exchanges = threads(3, low_latency=low_latency, capacity=capacity, **FORMS[form])

    def steps(exchange):
        for step in range(3):
            tokens = routed([40, 0, 9][(exchange.rank + step) % 3], seed=exchange.rank)
            given = [it.numpy() if is_numpy else it for it in tokens]
            experts = spec.experts_of(exchange.rank)
            found = whole(exchange, given, experts, is_in_place=step == 1, shared=given[0])
            assert type(found) is type(given[0])
            assert torch.equal(torch.as_tensor(found), scaled(*tokens) + tokens[0])
        return exchange.rounds > 1

    assert on_each(steps, exchanges) == [capacity is not None] * 3


@pytest.mark.parametrize("by_token", [False, True])
def test_two_micro_batches_overlap_with_replicas_and_a_recorder(low_latency, by_token):
    options = {"low_latency": low_latency, "by_token": by_token, "capacity": 9, "expert_slots": 12}
    (spec, first), (_, second) = threads(**options), threads(**options)
    placement = Placement.trivial(2, 8, 2, 12)

    def steps(rank):
        recorder, batches = Recorder.for_exchange(first[rank], 2), [routed(40, rank), routed(7, 2)]
        recorder.start()
        found = overlapped(
            [first[rank], second[rank]],
            batches,
            placement.table[1][spec.experts_of(rank)],
            replicas=Replicas(placement, rank),
            layer=1,
            record=recorder.layer(1),
        )
        assert all(torch.equal(it, scaled(*x)) for it, x in zip(found, batches, strict=True))
        ids = torch.cat([ids.flatten() for _, ids, _ in batches])
        assert recorder.snapshot().logical.tolist() == [[0] * 8, ids[ids >= 0].bincount().tolist()]

    assert on_each(steps, [0, 1]) == [None, None]


def test_at_low_latency_no_send_half_waits_for_a_peer():
    spec, exchanges = threads(low_latency=True, deadline=PATIENCE)
    assert spec.is_low_latency and not threads()[0].is_low_latency
    pairs = [(it, it.dispatch_send(*routed(5, it.rank))) for it in exchanges]
    for it, handle in pairs:
        it.combine_send(scaling(it.dispatch_receive(handle), spec.experts_of(it.rank)), handle)
    for it, handle in pairs:
        assert torch.equal(it.combine_receive(handle), scaled(*routed(5, it.rank)))


def test_only_the_protocol_that_counts_first_can_do_without_an_inbox():
    usual, quick = (threads(low_latency=it)[0] for it in [False, True])
    # The inbox has 160 rows of 16 floats.
    assert (usual.uncached_only_bytes, quick.uncached_only_bytes) == (160 * 16 * 4, 0)
    with pytest.raises(ValueError, match="`low_latency` needs peer memory"):
        threads(transport="nccl", low_latency=True)


def test_masked_outputs_have_three_dimensions_and_the_sums_replace_the_tokens(low_latency):
    (exchange,) = threads(1, low_latency=low_latency, layout=Layout.masked(12))[1]
    hidden, ids, scores = routed(6)
    expected, hidden = scaled(hidden, ids, scores), hidden.view(2, 3, 16)
    batch, handle = exchange.dispatch(hidden, ids, scores)
    outputs = batch.input.view(8, 12, 16) * torch.arange(1, 9)[:, None, None]
    assert exchange.combine(outputs, handle, out=hidden) is hidden
    assert torch.equal(hidden, expected.view(2, 3, 16))


def test_identity_experts_read_the_tokens_or_what_is_given_for_them():
    endpoint = Endpoint(ExchangeSpec(Spec(4, 1, identity_experts=1), 1, 3, 16, "float32"), 0)
    exchange, hidden = endpoint.connect([endpoint.address]), torch.randn(3, 16)
    tokens = hidden, torch.full((3, 1), 4), torch.full((3, 1), 2.0)
    batch, handle = exchange.dispatch(*tokens)
    with pytest.raises(ValueError, match="`out` overlaps `hidden`"):
        exchange.combine(batch, handle, out=hidden)
    assert torch.equal(exchange.combine(batch, handle), 2 * hidden)
    found = exchange.combine(*exchange.dispatch(*tokens), identity_input=hidden + 1)
    assert torch.equal(found, 2 * (hidden + 1))


def test_a_handle_keeps_what_was_dispatched_and_a_batch_keeps_its_exchange(low_latency):
    (exchange,) = threads(1, low_latency=low_latency, capacity=4)[1]
    tokens = [np.array(it.numpy()) for it in routed(40)]
    handle, watched = exchange.dispatch_send(*tokens), [weakref.ref(it) for it in tokens]
    del tokens
    while handle.rounds_left:
        assert all(it() is not None for it in watched)
        batch = exchange.dispatch_receive(handle)
        exchange.combine_send(scaling(batch, range(8)).numpy(), handle)
    assert np.array_equal(exchange.combine_receive(handle), scaled(*routed(40)).numpy())
    assert all(it() is None for it in watched)

    rows, expected = batch.input, batch.input.copy()
    del exchange, handle, batch
    gc.collect()
    assert np.array_equal(rows, expected) and expected.any()


def _process(rank, pipe, low_latency, last_half):
    spec = ExchangeSpec(SPEC, 2, 40, 16, "float32", low_latency=low_latency, deadline=3600)
    endpoints = [Endpoint(spec, rank) for _ in range(2)]
    pipe.send([it.address for it in endpoints])
    exchanges = [
        it.connect([theirs, it.address] if rank else [it.address, theirs])
        for it, theirs in zip(endpoints, pipe.recv(), strict=True)
    ]
    batches = [routed(40, rank), routed(3 * rank, 2)]
    found = overlapped(exchanges, batches, spec.experts_of(rank))
    assert all(torch.equal(it, scaled(*x)) for it, x in zip(found, batches, strict=True))
    if rank == 0:
        with pytest.raises(PeerLostError, match="rank 1"):
            whole(exchanges[0], batches[0], spec.experts_of(0))
    else:
        _open = last_half and getattr(exchanges[0], last_half)(*batches[0])
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("last_half", [None, "dispatch_send", "dispatch"])
def test_processes_overlap_and_notice_a_killed_peer(low_latency, last_half):
    context = multiprocessing.get_context("fork")
    children = [
        context.Process(target=_process, args=(rank, pipe, low_latency, last_half))
        for rank, pipe in enumerate(context.Pipe())
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE)
        child.kill()
        child.join()
    assert [it.exitcode for it in children] == [0, -signal.SIGKILL]
