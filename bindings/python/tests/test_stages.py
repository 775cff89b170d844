import gc
import re
import subprocess
import sys

import moeity
import numpy as np
import pytest
import torch
from conftest import ROOT, eager, weights
from moeity import GatedMlp, Layer, Layout, Moe, Spec


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_routing_matches_pytorch_on_strided_rows_and_any_leading_shape(device, dtype):
    logits = (torch.rand(2, 3, 40).argsort() / 8).to(device, dtype)[..., 4:36]
    ids, scores = Moe(Spec(32, 4)).route(logits)
    expected = logits.float().softmax(-1).topk(4)
    assert (ids.dtype, ids.device) == (torch.int32, logits.device)
    assert torch.equal(ids.long(), expected.indices)
    torch.testing.assert_close(scores, expected.values)


def test_given_outputs_are_written_in_place_and_padding_gets_no_expert():
    out = np.zeros((3, 1), np.int64), np.ones((3, 1), np.float32)
    logits = np.eye(3, 4, dtype=np.float32)
    logits.flags.writeable = False
    found = Moe(Spec(4, 1)).route(logits, mask=np.array([True, False, True]), out=out)
    assert found[0] is out[0] and found[1] is out[1]
    assert out[0].ravel().tolist() == [0, -1, 2] and out[1][1] == 0


@pytest.mark.parametrize("layout", [Layout.sorted(), Layout.aligned(4), Layout.masked(600)])
def test_the_stages_and_the_layer_give_the_block(device, layout):
    (router, *mlp), hidden = weights(device=device), torch.randn(1100, 16, device=device)
    moe, experts = Moe(Spec(8, 2)), GatedMlp(*mlp)
    ids, scores = moe.route(hidden @ router.T)
    index = moe.sort(ids, layout)
    assert index["counts"].tolist() == ids.flatten().bincount().tolist()
    rows = experts(
        moe.permute(hidden, index["positions"], layout), index["counts"], index["offsets"]
    )
    expected = eager(hidden, router, *mlp, 2)
    torch.testing.assert_close(moe.combine(rows, ids, scores, index["positions"]), expected)
    layer = Layer(Spec(8, 2), layout)
    first = layer.forward(hidden[:1], router, experts)
    grown = layer.forward(hidden, router, experts)
    torch.testing.assert_close(grown, expected)
    assert torch.equal(first, grown[:1])
    moe.check()
    layer.check()


def test_fp8_rows_and_their_scales_give_the_tokens_back(device):
    moe, hidden = Moe(Spec(2, 1)), torch.randn(3, 256, device=device)
    positions = torch.tensor([[2], [0], [1]], dtype=torch.int32, device=device)
    rows, scales = moe.permute_fp8(hidden, positions, torch.float8_e4m3fn)
    restored = rows.float() * scales.repeat_interleave(128, 1)
    torch.testing.assert_close(restored[[2, 0, 1]], hidden, rtol=1 / 16, atol=1e-3)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone])
def test_a_function_can_be_the_experts_and_may_keep_its_batch(convert):
    kept, hidden, router = [], torch.ones(2, 2), torch.tensor([[9.0, 0], [0, 0]])

    def experts(batch):
        kept.append(batch)
        return batch.input * 3

    layer = Layer(Spec(2, 1, renormalize=True))
    assert layer.forward(convert(hidden), convert(router), experts).tolist() == [[3, 3]] * 2
    layer.forward(convert(torch.zeros(500, 2)), convert(router), lambda batch: None)
    del layer
    gc.collect()
    assert type(kept[0].input) is type(convert(hidden))
    assert kept[0].counts.tolist() == [2, 0] and kept[0].output.tolist() == [[3, 3]] * 2
    with pytest.raises(ZeroDivisionError):
        Layer(Spec(2, 1)).forward(hidden, router, lambda batch: 1 / 0)


def test_arrays_that_do_not_fit_are_refused_by_name():
    moe, logits = Moe(Spec(4, 2)), torch.zeros(4, 4)
    ids, scores = moe.route(logits)
    layer = Layer(Spec(4, 2))
    frozen = np.broadcast_to(np.zeros((4, 2), np.float32), (4, 2))
    for error, cause, call in [
        (ValueError, "`logits`.*contiguous", lambda: moe.route(logits.T)),
        (ValueError, "`logits`.*contiguous", lambda: moe.route(logits[:1].expand(4, 4))),
        (ValueError, "`logits`.*contiguous", lambda: moe.route(logits.numpy()[::-1])),
        (TypeError, "`logits`.*float64", lambda: moe.route(logits.double())),
        (TypeError, "`logits` has type i64", lambda: moe.route(logits.long())),
        (TypeError, "`logits` is a list", lambda: moe.route([[0.0] * 4])),
        (ValueError, "`logits` has shape", lambda: moe.route(torch.zeros(4, 5))),
        (ValueError, "`bias`", lambda: moe.route(logits, bias=torch.zeros(4, device="meta"))),
        (ValueError, "`logits`", lambda: moe.route(logits.to_sparse())),
        (
            RuntimeError,
            "`logits` needs gradients",
            lambda: moe.route(logits.clone().requires_grad_()),
        ),
        (ValueError, "`weights` is read-only", lambda: moe.route(logits, out=(ids, frozen))),
        (
            ValueError,
            "`weights` overlaps `logits`",
            lambda: moe.route(logits, out=(ids, logits.view(8, 2)[:4])),
        ),
        (
            ValueError,
            "`out` has shape",
            lambda: moe.combine(torch.zeros(8, 3), ids, scores, out=torch.zeros(4, 5)),
        ),
        (ValueError, "id out of range", lambda: moe.sort(ids + 9)),
        (ValueError, '`outputs` has "rows"', lambda: moe.sort(ids, outputs=["rows"])),
        (TypeError, "`hidden` has type i32", lambda: layer.forward(logits.int(), logits, print)),
        (TypeError, "`gate` has type i32", lambda: layer.forward(logits, logits.int(), print)),
        (ValueError, "`gate` has shape", lambda: layer.forward(logits, logits[:3], print)),
        (
            ValueError,
            "1 elements.*`experts`",
            lambda: layer.forward(logits, logits, GatedMlp(*[[logits]] * 3)),
        ),
        (TypeError, "`topk_ids`", lambda: moeity.moe_align_block_size(logits, 2, 4)),
        (ValueError, "top_k is 65", lambda: Spec(128, 65)),
        (ValueError, "`up` must have one matrix", lambda: GatedMlp([logits], [], [logits])),
        (TypeError, "`experts` must be", lambda: Layer(Spec(4, 2)).forward(logits, logits, 3)),
    ]:
        with pytest.raises(error, match=cause):
            call()
    with torch.no_grad():
        assert torch.equal(moe.route(logits.clone().requires_grad_())[0], ids)
    assert moe.route(logits[:0])[0].shape == (0, 2)


@pytest.mark.parametrize("ignore", [False, True])
@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("tokens", [1, 37])
def test_moe_align_block_size_has_vllms_sizes_and_contents(device, tokens, pad, ignore):
    ids, block, local = torch.randint(7, (tokens, 3)), 4, [-1, 0, 1, -1, 2, -1, 3]
    expert_map = torch.tensor(local, dtype=torch.int32, device=device)
    found = moeity.moe_align_block_size(ids.to(device), block, 7, expert_map, pad, ignore, ignore)
    flat, order, blocks = ids.flatten().tolist(), [], []
    for expert in (it for it in range(7) if local[it] >= 0 or not ignore):
        own = [index for index, it in enumerate(flat) if it == expert]
        order += own + [len(flat)] * (-len(own) % block)
        blocks += [local[expert]] * -(-len(own) // block)
    length = len(flat) + 7 * (block - 1)
    length += -length % block if pad else 0
    length = min(len(flat) * block, length) if len(flat) < 7 else length
    assert found[0].tolist() == order + [len(flat)] * (length - len(order))
    assert found[1].tolist() == blocks + [-1] * (-(-length // block) - len(blocks))
    assert found[2].tolist() == [len(order)]
    if ignore:
        assert found[3].tolist() == [[i if local[it] >= 0 else -1] for i, it in enumerate(flat)]


@pytest.mark.parametrize("options", [{}, {"ignore_invalid_experts": True}, None])
def test_moe_align_block_size_skips_the_id_after_the_last(device, options):
    ids = torch.tensor([[0, 4], [3, 1]], device=device)
    mapped = {} if options is None else {"expert_map": torch.arange(4).to(ids).int(), **options}
    found = moeity.moe_align_block_size(ids, 2, 4, **mapped)
    assert [it.tolist() for it in found] == [[0, 4, 3, 4, 2, 4, 4, 4], [0, 1, 3, -1], [6]]


@pytest.mark.parametrize(
    ("counts", "offsets", "cause"),
    [
        ([-1, 2], [0, 2], "`counts` has -1 for expert 0"),
        ([2, 3], [0, 2], "`counts` has 3 for expert 1"),
        ([2, 2], [0, 10**9], "`offsets` has 1000000000 for expert 1"),
        ([4, 0], [0, 10**9], "`offsets` has 1000000000 for expert 1"),
        ([2, 2], [-2, 2], "`offsets` has -2 for expert 0"),
        ([2, 2], [0, 1], "`offsets` has 1 for expert 1, which is before row 2"),
    ],
)
def test_segments_outside_the_rows_are_refused(counts, offsets, cause):
    with pytest.raises(ValueError, match=cause):
        GatedMlp(*weights(2)[1:])(torch.ones(4, 16), np.int32(counts), np.int32(offsets))


def test_numpy_needs_no_pytorch():
    script = (
        "import sys, moeity, numpy as np; moeity.moe_align_block_size(np.zeros((1, 1), 'i4'), 2, 2)"
    )
    subprocess.run(
        [sys.executable, "-c", script + "; assert 'torch' not in sys.modules"], check=True
    )


def test_the_manuals_examples_run():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.S)
    assert len(examples) >= 3
    for example in examples:
        exec(example, {})
