"""`load_parallel` knows how each family's checkpoint names and stacks its experts."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # See test_transformers.py.
from moeity.transformers import MODEL_TYPES, load_parallel
from test_hook_families import tiny_model

# Too slow for every run.
pytestmark = [pytest.mark.real, pytest.mark.usefixtures("one_thread")]
# transformers itself cannot load their tiny checkpoints.
FAMILIES = [it for it in MODEL_TYPES if it not in ("inkling2", "inkling2_loop")]


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_spare_slots_are_filled_from_the_checkpoint(family, group, tmp_path):
    saved, inputs = tiny_model(family), {"input_ids": torch.arange(1, 9)[None], "use_cache": False}
    saved.save_pretrained(tmp_path)
    whole = type(saved).from_pretrained(tmp_path, experts_implementation="moeity")
    model, _ = load_parallel(type(saved), tmp_path, group, expert_slots=11, max_tokens=16)
    assert model.num_parameters() > whole.num_parameters()
    assert torch.equal(model(**inputs)[0], whole(**inputs)[0])
