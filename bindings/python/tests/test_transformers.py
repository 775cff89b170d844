import gc
import weakref

import pytest
import torch
import torch.distributed as dist

# Loading a model imports this. After `init_process_group`, its default arguments would keep the
# group for ever, and a gloo thread that outlives the interpreter now and then aborts the process.
import torch.distributed.nn
from conftest import DATA
from moeity import ExchangeSpec, Spec
from moeity.distributed import connect, merged
from moeity.transformers import swap_moe_blocks
from transformers import AutoModelForCausalLM

PROMPTS = torch.arange(24).view(2, 12) * 5 % 16


def load(name):
    return AutoModelForCausalLM.from_pretrained(DATA / "checkpoints" / name, dtype=torch.float32)


@pytest.mark.parametrize("name", sorted(it.name for it in (DATA / "checkpoints").iterdir()))
def test_a_swapped_model_gives_the_same_logits_from_the_same_parameters(name, device):
    model = load(name)
    with torch.no_grad():
        expected, names = model(PROMPTS).logits, list(model.state_dict())
        swapped = swap_moe_blocks(model.to(device))
        swapped.recorder.start()
        torch.testing.assert_close(
            model(PROMPTS.to(device)).logits.cpu(), expected, rtol=1e-4, atol=1e-4
        )
        assert swapped.recorder.snapshot().logical[1].sum() == 24 * model.config.num_experts_per_tok
        assert list(model.state_dict()) == names
        assert model.bfloat16()(PROMPTS.to(device)).logits.dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="needs gradients"):
        model(PROMPTS.to(device))
    with pytest.raises(ValueError, match="already"):
        swap_moe_blocks(model)


def _rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    alone, model, prompt = load("deepseek_v3"), load("deepseek_v3"), PROMPTS[rank : rank + 1, rank:]
    swap_moe_blocks(alone)
    swapped = swap_moe_blocks(model, dist.group.WORLD, max_tokens=12, capacity=10)
    swapped.recorder.start()
    with torch.inference_mode():
        assert torch.equal(model(prompt).logits, alone(prompt).logits)
    assert model.num_parameters() < alone.num_parameters()
    assert (
        merged(swapped.recorder.snapshot()).traffic.sum() == 23 * model.config.num_experts_per_tok
    )

    with pytest.raises(ValueError, match="max_tokens"):
        connect(ExchangeSpec(Spec(4, 1), 2, 8 + rank, 4, torch.float32))
    with pytest.raises((ValueError, RuntimeError), match="has 3 ranks"):
        connect(ExchangeSpec(Spec(4, 1), 2 + rank, 8, 4, torch.float32))
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()
    assert group() is None


def test_two_processes_give_the_bits_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_rank, [tmp_path / "store"], nprocs=2)
