import gc
import weakref

import moeity.ops  # noqa: F401
import pytest
import torch
from conftest import eager, weights

OPS = torch.ops.moeity
pytestmark = pytest.mark.usefixtures("one_thread")


def arguments(name, tokens, device):
    router, gate, up, down = weights(device=device)
    hidden = torch.randn(tokens, 16, device=device)
    ids, scores = OPS.route(hidden @ router.T, 2)
    positions = OPS.sort(ids, 8, 4)[0]
    return {
        "route": (hidden @ router.T, 2, router[:, 0].clone(), "sigmoid", True, 2.5, [4, 2]),
        "sort": (ids.long(), 8, 4),
        "permute": (hidden, positions, 8, 4),
        "combine": (OPS.permute(hidden, positions, 8, 4), ids, scores, positions, 8),
        "experts": (hidden, ids, scores, torch.cat([gate, up], 1), down),
    }[name]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("name", ["route", "sort", "permute", "combine", "experts"])
def test_an_op_passes_opcheck(name, tokens, device):
    torch.library.opcheck(getattr(OPS, name).default, arguments(name, tokens, device))


@torch.no_grad()
def test_the_op_of_a_transformers_block_passes_opcheck():
    from moeity._transformers.hook import block_of, tensors_of
    from test_transformers import load

    module = load("mixtral", "moeity").model.layers[1].mlp.experts
    routed = torch.randn(3, module.hidden_dim), torch.randint(4, (3, 2)), torch.rand(3, 2)
    tensors = [it.detach() for it in tensors_of(module)]
    torch.library.opcheck(OPS._block.default, (*routed, tensors, block_of(module).handle, None))


def test_a_block_of_the_ops_compiles_whole_for_any_number_of_tokens(device):
    router, gate, up, down = weights(device=device)
    gate_up = torch.cat([gate, up], 1)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def block(hidden):
        ids, scores = OPS.route(hidden @ router.T, 2)
        positions, _, _, row_experts = OPS.sort(ids, 8, 4)
        rows = OPS.permute(hidden, positions, 8, 4)
        first, second = torch.einsum("rh,rih->ri", rows, gate_up[row_experts]).chunk(2, 1)
        inner = torch.nn.functional.silu(first) * second
        rows = torch.einsum("ri,rhi->rh", inner, down[row_experts])
        staged = OPS.combine(rows, ids, scores, positions, 8)
        return staged, OPS.experts(hidden, ids, scores, gate_up, down)

    for tokens in 3, 40:
        hidden = torch.randn(tokens, 16, device=device)
        for output in block(hidden):
            torch.testing.assert_close(output, eager(hidden, router, gate, up, down, 2))


def test_experts_do_not_outlive_their_weights():
    *routed, gate_up, down = arguments("experts", 3, "cpu")
    OPS.experts(*routed, gate_up, down)
    storage = weakref.ref(down.untyped_storage())
    del down
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "mish"}, "`activation`"),
        ({"activation": "clamped_silu", "constants": [-1.0]}, "positive"),
        ({"gate": "last"}, "`gate`"),
        ({"up_bias": torch.zeros(8, 48)}, "go together"),
        ({"up_bias": torch.zeros(4, 96), "down_bias": torch.zeros(8, 16)}, "`up_bias`"),
        ({"up_scales": torch.ones(8, 1, 1)}, "quantised"),
        ({"transposed": True}, "shape"),
    ],
)
def test_experts_name_a_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        OPS.experts(*arguments("experts", 3, "cpu"), **options)


def fp8_experts(scale_type, block):
    """Routed tokens, FP8 weights, their scales for each block, and the same weights as floats."""
    *routed, gate_up, down = arguments("experts", 3, "cpu")
    codes = [it.to(torch.float8_e4m3fn) for it in (gate_up, down)]
    scales, floats = [], []
    for matrix in codes:
        rows, cols = (
            torch.arange(size) // side for size, side in zip(matrix.shape[1:], block, strict=True)
        )
        powers = 2.0 ** torch.randint(-2, 2, (8, rows[-1] + 1, cols[-1] + 1))
        scales.append(powers.to(scale_type))
        floats.append(matrix.float() * powers[:, rows][:, :, cols])
    return routed, codes, scales, floats


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("block", "is_named"),
    [((128, 128), False), ((1, 128), False), ((32, 32), True)],
)
def test_fp8_experts_give_what_their_floats_do(scale_type, block, is_named):
    routed, codes, scales, floats = fp8_experts(scale_type, block)
    output = OPS.experts(*routed, *codes, *scales, scale_block=block if is_named else None)
    torch.testing.assert_close(output, OPS.experts(*routed, *floats))


def test_a_block_of_scales_is_never_guessed():
    routed, codes, scales, _ = fp8_experts(torch.float32, (32, 32))
    with pytest.raises(ValueError, match="`scale_block`"):
        OPS.experts(*routed, *codes, *scales)


@pytest.mark.parametrize("scale_type", [torch.float8_e4m3fn, torch.int8])
def test_other_scales_of_one_byte_are_not_taken_for_exponents(scale_type):
    routed, codes, scales, _ = fp8_experts(scale_type, (128, 128))
    with pytest.raises((TypeError, ValueError), match="scales"):
        OPS.experts(*routed, *codes, *scales)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_other_types_are_not_taken_for_mxfp4(dtype):
    _, ids, scores, *_ = arguments("experts", 3, "cpu")
    up, down = torch.zeros(8, 64, 16, dtype=torch.uint8), torch.zeros(8, 32, 16, dtype=torch.uint8)
    hidden, scales = torch.randn(3, 32), [it[..., :1].clone() for it in (up, down)]
    assert not OPS.experts(hidden, ids, scores, up, down, *scales).any()
    with pytest.raises(TypeError, match="uint8 or int8"):
        OPS.experts(hidden, ids, scores, up, down.view(dtype), *scales)
