"""The PyTorch layer that the kit times beside the bundled experts."""

import pytest
import torch
from comparison import grouped
from comparison.settings import Failure


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("combine", grouped.COMBINES)
def test_the_layer_is_right_and_its_check_can_fail(tokens: int, combine: str) -> None:
    torch.manual_seed(0)
    layer = grouped.Layer("cpu", experts=16, top_k=8, hidden=64, intermediate=32)
    x = torch.randn(tokens, 64).bfloat16()
    output = layer.forward(x, grouped.COMBINES[combine])
    layer.check(x, output)
    layer.down = layer.down.roll(1, 0)
    with pytest.raises(Failure, match="is off by"):
        layer.check(x, output)


def test_the_layer_never_reads_a_value_and_suits_a_cards_grouped_mm() -> None:
    """Tensors without data can be waited for no more than in a graph, and have the card's rules."""
    layer = grouped.Layer("meta", experts=128, top_k=8, hidden=2048, intermediate=768)
    x = torch.empty(8192, 2048, dtype=torch.bfloat16, device="meta")
    for combine in grouped.COMBINES.values():
        assert layer.forward(x, combine).shape == x.shape
