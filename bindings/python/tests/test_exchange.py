import pickle

import moeity
import pytest
import torch
from conftest import SPEC, on_each, step, threads, weights
from moeity import GatedMlp, Layer, Moe, Placement, Planner, Recorder, Replicas


def test_a_rebalance_between_threads_keeps_the_bits_and_evens_the_load(tmp_path):
    (router, *mlp), hidden = weights(), torch.randn(80, 16) + 0.5
    expected = Layer(SPEC).forward(hidden, router, GatedMlp(*mlp))
    spec, exchanges = threads(expert_slots=10, capacity=30)
    first = Placement.trivial(1, 8, 2, 10)
    layers, replicas = (
        [Layer.parallel(it) for it in exchanges],
        [Replicas(first, 0), Replicas(first, 1)],
    )
    recorders = [Recorder.for_exchange(it, 1, tokens=50) for it in exchanges]

    def step(rank):
        own = replicas[rank].placement.table[0][spec.experts_of(rank)]
        experts = GatedMlp(*(matrices[own] for matrices in mlp))
        recorders[rank].start()
        record = recorders[rank].layer(0, "decode")
        return layers[rank].forward(
            hidden.chunk(2)[rank], router, experts, replicas=replicas[rank], record=record
        )

    def merged():
        return recorders[0].snapshot().merge(recorders[1].snapshot())

    assert torch.equal(torch.cat(on_each(step, [0, 1])), expected) and exchanges[0].rounds > 1
    plan = Planner(2, 10).plan(merged().logical, first)
    assert (
        sum(a[0] != b[0] for _, _, a, b in moeity.copies(first, plan.placement)) == plan.moves > 0
    )
    for it in replicas:
        it.update(plan.placement)
    assert torch.equal(torch.cat(on_each(step, [0, 1])), expected)

    recording = merged()
    before, after = (it["by_rank"].max() for it in recording.passes)
    assert after < before and recording.balancedness(1) == 80 / after
    assert (
        recording.traffic.sum() == recording.physical.sum() == 320
        and recording.dropped_tokens == 60
    )
    assert recording.passes[0]["kind"] == "decode"
    assert (
        recording.tokens[0]["logical"].tolist() == (hidden[:40] @ router.T).topk(2).indices.tolist()
    )
    recording.save(tmp_path / "load")
    assert (
        moeity.Recording.load(tmp_path / "load")
        == pickle.loads(pickle.dumps(recording))
        == recording
    )


@pytest.mark.parametrize("by_token", [False, True])
def test_another_routers_ids_reach_a_function(by_token):
    hidden, (ids, scores) = torch.randn(5, 16), Moe(SPEC).route(torch.randn(5, 8))

    def step(exchange):
        def times_id(batch):
            if by_token:
                return batch.input * ((batch.ids + 4 * exchange.rank) * batch.weights).sum(
                    1, keepdim=True
                )
            batch.output.mul_((batch.row_experts + 4 * exchange.rank)[:, None])

        return exchange.forward(hidden, ids.long(), scores, times_id, shared=hidden)

    for found in on_each(step, threads(by_token=by_token)[1]):
        torch.testing.assert_close(found, hidden * ((ids * scores).sum(1, keepdim=True) + 1))


def test_snapshots_from_another_thread_take_turns_with_the_calls():
    moe, recorder, ids = Moe(SPEC), Recorder(SPEC, 1), torch.zeros(500, 2, dtype=torch.int32)
    recorder.start()
    works = [lambda: moe.sort(ids, record=recorder.layer(0)), recorder.snapshot]
    sorts, snapshots = on_each(lambda work: [work() for _ in range(500)], works)
    assert len(sorts) == 500 and all(it.logical[0, 0] % 1000 == 0 for it in snapshots)
    assert recorder.snapshot().logical[0, 0] == 500_000
    with pytest.raises(ValueError, match="inside a call"):
        Layer(SPEC).forward(
            torch.ones(1, 16),
            weights()[0],
            lambda batch: recorder.snapshot(),
            record=recorder.layer(0),
        )


def test_failures_are_exceptions_on_every_rank():
    refused = on_each(step, threads(capacity=8, max_rounds=1)[1])
    assert all(
        isinstance(it, moeity.TooManyRoundsError) and "160 rows" in str(it) for it in refused
    )
    own, other = on_each(step, threads()[1], [lambda batch: {}["weights"], lambda batch: None])
    assert isinstance(own, KeyError) and isinstance(other, moeity.PeerLostError)
    _, exchanges = threads(deadline=0.05)
    with pytest.raises(moeity.PeerLostError, match="rank 1"):
        step(exchanges[0])


def test_the_profiler_times_the_stages_inside_an_engines_spans(tmp_path):
    (router, *mlp), profiler, layer = weights(), moeity.Profiler(), Layer(SPEC)

    def steps():
        for _ in range(4):
            with profiler.step("decode"), profiler.span("my <block>"):
                layer.forward(torch.ones(3, 16), router, GatedMlp(*mlp), layer=5, profiler=profiler)

    profiler.start("first=1,steps=2")
    steps()
    trace = profiler.collect()
    counts = {(it["tag"], it["layer"]): it["count"] for it in trace.statistics}
    assert counts["my <block>", None] == 2 and sum(layer == 5 for _, layer in counts) >= 5
    assert len(trace.lines) == 2 and "[my <block>]" in trace.lines[0] and trace.lost == 0
    profiler.start(f"dir={tmp_path}")
    steps()
    profiler.finish()
    assert "my <block>" in (tmp_path / "rank0_trace.json").read_text().replace(
        "\\u003c", "<"
    ).replace("\\u003e", ">")
