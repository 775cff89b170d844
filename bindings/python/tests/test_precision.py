import pytest
import torch
from conftest import weights
from moeity import GatedMlp


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bf16_rounds_the_input_and_the_inner_row_to_the_models_type(dtype):
    mlp, rows = [it.to(dtype) for it in weights(1)[1:]], torch.randn(9, 16)
    gate, up, down = (it[0].double() for it in mlp)
    x = rows.to(dtype).double()
    inner = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)).to(dtype).double()
    expected = (inner @ down.T).float()
    assert torch.allclose(GatedMlp(*mlp, precision="bf16")(rows), expected, atol=1e-5)
    assert not torch.allclose(GatedMlp(*mlp)(rows), expected, atol=1e-5)


def test_a_sibling_has_the_same_precision_unless_it_is_given_another():
    mlp, rows = [it.bfloat16() for it in weights(1)[1:]], torch.randn(9, 16)
    rounded = GatedMlp(*mlp, precision="bf16")
    assert torch.equal(GatedMlp(*mlp, sibling=rounded)(rows), rounded(rows))
    assert torch.equal(GatedMlp(*mlp, sibling=rounded, precision="f32")(rows), GatedMlp(*mlp)(rows))


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match='`precision` is "fp4"'):
        GatedMlp(*weights(1)[1:], precision="fp4")
