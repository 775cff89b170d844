from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests" / "data"
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(experts=8, hidden=16, inner=24, device="cpu"):
    """A gate, and the experts' gate, up and down matrices."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(experts, hidden), *[(experts, inner, hidden)] * 2, (experts, hidden, inner)]
    return [(torch.randn(shape, generator=generator) / 4).to(device) for shape in shapes]


def eager(hidden, router, gate, up, down, top_k):
    """The block in plain PyTorch."""
    scores, ids = (hidden @ router.T).softmax(-1).topk(top_k)
    inner = torch.nn.functional.silu(torch.einsum("th,tkih->tki", hidden, gate[ids]))
    inner = inner * torch.einsum("th,tkih->tki", hidden, up[ids])
    return torch.einsum("tk,tki,tkhi->th", scores, inner, down[ids])
