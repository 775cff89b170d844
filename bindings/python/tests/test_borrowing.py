"""Memory that its owner moves or frees while we have its address."""

import gc
import mmap
import resource
from contextlib import closing

import numpy as np
import pytest
import torch
from conftest import SPEC, in_child, step, threads, weights
from moeity import GatedMlp, Layer


def _through_a_queue(tensor):
    with closing(torch.multiprocessing.Queue()) as queue:
        queue.put(tensor)
        queue.get()


def _resize_and_back(tensor):
    shape = tensor.shape
    tensor.resize_(4 * tensor.numel()).resize_(shape)


def _offload_and_back(tensor):
    values, storage = tensor.clone(), tensor.untyped_storage()
    storage.resize_(0)
    in_its_place = _scribble(values)
    storage.resize_(values.nbytes)
    tensor.copy_(values)
    return in_its_place


def _scribble(like):
    """Takes whatever memory of that size has been freed."""
    return [torch.full_like(like, torch.nan) for _ in range(50)]


MOVES = {
    "share_memory_": torch.Tensor.share_memory_,
    "queue": _through_a_queue,
    "resize_": _resize_and_back,
    "offload": _offload_and_back,
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
}
HIDDEN = torch.arange(80.0).view(5, 16).sin()


def uses(experts):
    """The three calls that take experts."""
    counts, offsets = torch.tensor([[5] + [0] * 7, [0] + [5] * 7], dtype=torch.int32)
    return [
        lambda **out: experts(HIDDEN, counts, offsets, **out),
        lambda **out: Layer(SPEC).forward(HIDDEN, weights()[0], experts, **out),
        lambda **out: step(threads(1)[1][0], experts, **out),
    ]


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("is_stacked", [True, False])
def test_experts_give_the_same_output_after_a_weight_has_moved(move, is_stacked):
    for which in range(3):
        mlp = [it if is_stacked else [row.clone() for row in it] for it in weights()[1:]]
        use, moved = uses(GatedMlp(*mlp))[which], mlp[which] if is_stacked else mlp[which][0]
        expected = use()
        _kept = MOVES[move](moved), _scribble(moved)
        assert torch.equal(use(), expected)


@pytest.mark.parametrize("which", range(3))
def test_a_queue_moves_a_weight_between_two_calls(which):
    # A call spends nearly all its time reading the weights, while the queue's thread moves one.
    mlp = weights(inner=1 << 14)[1:]
    use = uses(GatedMlp(*mlp))[which]
    expected = use()
    with closing(torch.multiprocessing.Queue()) as queue:
        for weight in mlp:
            queue.put(weight)
            while queue.empty():
                assert torch.equal(use(), expected)
            assert queue.get().is_shared()
    assert torch.equal(use(), expected)


def test_a_shared_expert_and_numpys_view_of_a_tensor_follow_it_too():
    (router, *mlp), own = weights(), weights(1)[1:]
    shared = GatedMlp(*(it.numpy() for it in own))
    expected = Layer(SPEC).forward(HIDDEN, router, GatedMlp(*mlp), shared=shared)
    _kept = own[2].share_memory_(), _scribble(own[2])
    assert torch.equal(Layer(SPEC).forward(HIDDEN, router, GatedMlp(*mlp), shared=shared), expected)


@pytest.mark.parametrize("bytes_left", [0, 64])
def test_a_freed_weight_is_an_error_until_it_is_back(bytes_left):
    gate, up, down = weights()[1:]
    calls, values = uses(GatedMlp(gate, up, down)), up.clone()
    expected = [use() for use in calls]
    gate.share_memory_()
    up.untyped_storage().resize_(bytes_left)
    for use in calls:
        with pytest.raises(ValueError, match="`up` has lost its memory"):
            use()
    up.untyped_storage().resize_(values.nbytes)
    up.copy_(values)
    assert all(torch.equal(use(), it) for use, it in zip(calls, expected, strict=True))


def test_an_argument_whose_storage_has_shrunk_is_refused():
    router = torch.ones(9, 16)[1:]
    router.untyped_storage().resize_(64)
    with pytest.raises(ValueError, match="`gate` has lost its memory"):
        Layer(SPEC).forward(HIDDEN, router, lambda batch: None)


def test_numpys_memory_stays_in_place_while_it_is_borrowed():
    gate, up, down = (it.numpy().copy() for it in weights(1)[1:])
    mapping = mmap.mmap(-1, up.nbytes)
    experts = GatedMlp(gate, np.ndarray(up.shape, up.dtype, mapping), down)
    with pytest.raises(ValueError, match="cannot resize"):
        gate.resize(10**6, refcheck=False)
    with pytest.raises(BufferError):
        mapping.close()
    del experts
    gate.resize(10**6, refcheck=False)
    mapping.close()


def test_an_output_may_lie_between_the_weights_but_not_on_them():
    gate, up, _ = weights()[1:]
    memory = torch.ones(8, 2, 40 * 16)
    down = memory[:, 0, : 16 * 24].view(8, 16, 24)
    for use in uses(GatedMlp(gate, up, down)):
        expected = use()
        on, between = (memory[3, half, : expected.numel()].view_as(expected) for half in (0, 1))
        assert torch.equal(use(out=between), expected)
        with pytest.raises(ValueError, match="`out` overlaps the experts' `down`"):
            use(out=on)


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_function_may_not_move_what_the_call_still_needs(is_parallel):
    layer = Layer.parallel(threads(1)[1][0]) if is_parallel else Layer(SPEC)
    out = torch.empty(5, 16)
    with pytest.raises(ValueError, match="`out` was moved or freed by the experts' function"):
        layer.forward(HIDDEN, weights()[0], lambda _: _through_a_queue(out), out=out)


def test_nor_may_it_resize_numpys():
    out = np.empty((5, 16), np.float32)
    with pytest.raises(ValueError, match="cannot resize"):
        Layer(SPEC).forward(HIDDEN, weights()[0], lambda _: out.resize(9, refcheck=False), out=out)


@pytest.mark.parametrize("move", ["share_memory_", "set_", "data"])
def test_a_functions_output_counts_wherever_it_has_moved(move):
    def doubled(batch):
        MOVES[move](batch.output)
        batch.output.mul_(2)

    assert step(threads(1)[1][0], doubled).unique().tolist() == [4]


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_kept_batch_is_no_argument_for_the_layer_that_reuses_it(is_parallel):
    layer, kept = Layer.parallel(threads(1)[1][0]) if is_parallel else Layer(SPEC), []
    layer.forward(HIDDEN, weights()[0], kept.append)
    with pytest.raises(ValueError, match="`out` overlaps an earlier `batch.output`"):
        layer.forward(HIDDEN, weights()[0], GatedMlp(*weights()[1:]), out=kept[0].output[:5])
    with pytest.raises(ValueError, match="`hidden` overlaps an earlier `batch"):
        layer.forward(kept[0].output[:5], weights()[0], kept.append)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kept_batch_and_its_exchange_outlast_a_layer_that_cannot_be_made():
    def child():
        (exchange,), kept = threads(1, max_tokens=1 << 20)[1], []
        step(exchange, kept.append)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (0, limits[1]))
        with pytest.raises(MemoryError):
            try:
                Layer.parallel(exchange)
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
        gc.collect()
        assert kept[0].input[:80].unique().tolist() == [1]
        assert step(exchange).unique().tolist() == [2]

    in_child(child)
