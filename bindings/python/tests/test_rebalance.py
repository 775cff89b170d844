"""`moeity.distributed.rebalance` between two processes."""

import pytest
import torch
import torch.distributed as dist
from conftest import SPEC, weights
from moeity import ExchangeSpec, GatedMlp, Layer, Placement, Recorder, Replicas
from moeity.distributed import connect, rebalance

SLOTS = 10


def _all_experts():
    """The router, the float matrices, and tensors in the types and layouts of quantised experts."""
    router, *mlp = weights()
    codes = torch.arange(8 * 6 * 4, dtype=torch.uint8).view(8, 6, 4)
    types = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8, torch.int32
    return router, [*mlp, *(codes.view(it) for it in types), codes.mT, torch.arange(8.0)]


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def _rank(rank, store):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    router, experts = _all_experts()
    # Most tokens choose experts 2 and 3, which only rank 0 has at first.
    hidden = torch.randn(40, 16) + 4 * (router[2] + router[3])
    expected = Layer(SPEC).forward(hidden, router, GatedMlp(*experts[:3]))
    exchange = connect(ExchangeSpec(SPEC, 2, 40, 16, torch.float32, expert_slots=SLOTS))
    layer, recorder = Layer.parallel(exchange), Recorder.for_exchange(exchange, 2)
    replicas = Replicas(Placement.trivial(2, 8, 2, SLOTS), rank)

    def placed():
        ids = replicas.placement.table[1].reshape(2, -1)[rank]
        return [torch.stack([tensor[it] for it in ids]) for tensor in experts]

    ours = placed()
    ours[-2] = ours[-2].mT.contiguous().mT
    mlp = GatedMlp(*ours[:3])

    def step():
        options = {"replicas": replicas, "layer": 1, "record": recorder.layer(1)}
        assert torch.equal(layer.forward(hidden, router, mlp, **options), expected)
        for found, wanted in zip(ours, placed(), strict=True):
            assert torch.equal(_bytes(found), _bytes(wanted))

    recorder.start()
    step()
    for wrong, cause in [
        ([[], [ours[0][:4]]], "but a rank has 5 slots"),
        ([[], [ours[0][:, ::2]]], "gaps in a slot"),
        ([[], [ours[0], ours[0]]], "overlaps"),
        ([[], ours[0]], "a list of tensors"),
        ([[], [1.0]], "not a tensor"),
        ([[], ours[:3]], "weights' shapes"),
        ([[], ours, [torch.ones(5)]], "beyond the replicas' 2 layers"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            rebalance(recorder, replicas, wrong if rank else [[], ours])
    with pytest.raises(ValueError, match="plan hash"):
        rebalance(recorder, replicas, [[], ours], max_moves=2 * rank)
    assert replicas.placement == Placement.trivial(2, 8, 2, SLOTS)

    done = rebalance(recorder, replicas, [[], ours], max_moves=2)
    assert 0 < done.plan.moves <= 2 and done.plan.placement == replicas.placement
    step()
    again = rebalance(recorder, replicas, [[], ours])
    assert again.recorded_imbalance == pytest.approx(done.plan.imbalance, abs=0.02)
    assert again.recorded_imbalance < done.recorded_imbalance - 0.05
    step()
    dist.destroy_process_group()


def test_weights_of_any_type_move_and_a_mistake_on_one_rank_raises_on_both(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, [tmp_path / "store"], nprocs=2)
