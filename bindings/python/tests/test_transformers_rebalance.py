"""Spare slots, `rebalance` and `load_parallel`, on two processes."""

import copy
import gc
import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # See test_transformers.py.
from conftest import DATA
from moeity.transformers import load_parallel, swap_moe_blocks
from test_hook_quantized import write
from transformers import AutoModelForCausalLM, MixtralConfig

GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
GRANITE = DATA / "checkpoints" / "granitemoe"


def _rank(rank, store, works, *arguments):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for work in works:
        work(rank, *arguments)
    dist.destroy_process_group()


def _on_two_processes(tmp_path, monkeypatch, works, *arguments):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Otherwise glibc keeps some freed tensors resident, by chance, and they count towards the peak.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    torch.multiprocessing.spawn(_rank, [tmp_path / "store", works, *arguments], nprocs=2)


def _whole(path, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, experts_implementation="moeity")


def _share(path, dtype=torch.float32, **options):
    return load_parallel(AutoModelForCausalLM, path, dist.group.WORLD, dtype=dtype, **options)


def _logits(model, prompt, tokens, **options):
    found = model.generate(
        prompt, min_new_tokens=tokens, max_new_tokens=tokens, **GREEDY, **options
    )
    return torch.cat(found.logits)


def _rebalancing(swapped, every, done, **budget):
    """Options for `generate` that rebalance after every so many tokens."""

    def rebalance(ids, scores):
        if ids.shape[1] % every == 0:
            done.append(swapped.rebalance(**budget))
        return scores

    return {"logits_processor": [rebalance]}


def _logits_survive(rank, folder):
    prompt = torch.tensor([[3, 3, 3, 5 + rank]])
    # They have stacked tensors and one for each expert, dense layers, biases and scales.
    for path in GRANITE, GRANITE.with_name("deepseek_v3"), folder / "fp8", folder / "mxfp4":
        alone = _whole(path)
        expected, experts = _logits(alone, prompt, 6), alone.config.num_local_experts
        swapped_later = _whole(path)
        for model, swapped in [
            (swapped_later, swap_moe_blocks(swapped_later, dist.group.WORLD, expert_slots=16)),
            _share(path, expert_slots=experts + 2),
        ]:
            done = []
            assert torch.equal(
                _logits(model, prompt, 6, **_rebalancing(swapped, 2, done)), expected
            )
            assert any(it.plan.moves for it in done) or model is swapped_later, path
        model, _ = _share(path)
        assert torch.equal(_logits(model, prompt, 6), expected)
        assert model.num_parameters() < alone.num_parameters()


def _a_rank_that_has_finished_joins_in(rank, _):
    path, prompt, done = GRANITE, torch.tensor([[3, 3, 3, 5]]), []
    model, swapped = _share(path, expert_slots=10)
    tokens, options = (9, _rebalancing(swapped, 3, done, max_moves=1)) if rank else (3, {})
    for _ in range(2):
        found = _logits(model, prompt, tokens, **options)
        assert torch.equal(found, _logits(_whole(path), prompt, tokens))
    assert not rank or max(it.plan.moves for it in done) == 1


def _mistakes_raise_on_both_ranks(rank, _):
    path, errors = GRANITE, (ValueError, RuntimeError)
    model, before = _whole(path), _whole(path).state_dict()
    for slots, cause in [(4, "too few"), (11, "share evenly"), (10 + 2 * rank, "expert_slots")]:
        with pytest.raises(errors, match=cause):
            swap_moe_blocks(model, dist.group.WORLD, expert_slots=slots)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(errors, match="too few"):
        _share(path, expert_slots=4 if rank else 10)
    with pytest.raises(ValueError, match="expert_slots"):
        _share(path)[1].rebalance()
    model, swapped = _share(path, expert_slots=10)
    with pytest.raises(ValueError, match="max_moves"):
        swapped.rebalance(max_moves=-rank)
    with pytest.raises(RuntimeError, match="would not follow"):
        copy.deepcopy(model)


def _peak_growth(work):
    """The bytes by which `work` raises this process's resident memory at its highest."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before, result = status("VmRSS"), work()
    return status("VmHWM") - before, result


def _expert_bytes(model):
    return sum(it.nbytes for name, it in model.named_parameters() if ".experts." in name)


def _a_rank_never_holds_the_others_experts(rank, folder):
    peak, (model, _) = _peak_growth(lambda: _share(folder / "large", max_tokens=16))
    whole = 12 * 8 * 3 * 256 * 512 * 4
    assert _expert_bytes(model) == whole // 2 and 0.4 * whole < peak < 0.75 * whole, peak / whole


def test_tiny_models_rebalance_while_they_generate(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12}
    config = MixtralConfig(
        vocab_size=16, num_attention_heads=4, num_key_value_heads=1, head_dim=8, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "large")
    for case in "fp8", "mxfp4":
        write(case, tmp_path / case)
    # One pair of processes does all, since starting them takes longest.
    works = [
        _logits_survive,
        _a_rank_that_has_finished_joins_in,
        _mistakes_raise_on_both_ranks,
        _a_rank_never_holds_the_others_experts,
    ]
    _on_two_processes(tmp_path, monkeypatch, works, tmp_path)


def _continuation(model, case, **options):
    prompt = torch.tensor([case["prompt_ids"]])
    return torch.cat(model.generate(prompt, max_new_tokens=24, **GREEDY, **options).logits)


def _granite(rank, name, cases, expected, whole_bytes):
    done = []

    def run():
        model, swapped = _share(name, expert_slots=36, max_tokens=64)
        return _continuation(model, cases[rank], **_rebalancing(swapped, 8, done, max_moves=32))

    peak, found = _peak_growth(run)
    print(f"rank {rank} of two: {peak / 1e9:.2f} GB at the peak")
    for it in done:
        print(f"{it.plan.moves} moves: {it.recorded_imbalance:.3f} to {it.plan.imbalance:.3f}")
    assert torch.equal(found, expected[rank])
    assert found.argmax(1).tolist() == cases[rank]["continuation_ids"]
    assert len(done) == 3 and all(0 < it.plan.moves <= 32 for it in done)
    assert all(it.plan.imbalance < it.recorded_imbalance for it in done)
    assert peak < 0.75 * whole_bytes


@pytest.mark.real
def test_granite_rebalances_while_it_generates(tmp_path, monkeypatch, one_thread):
    known = json.loads((DATA / "granite" / "greedy.json").read_text())
    name, cases = known["model"], known["cases"][:2]

    def alone():
        model = _whole(name)
        return [_continuation(model, it) for it in cases], model.get_memory_footprint()

    peak, (expected, size) = _peak_growth(alone)
    print(f"one process: {peak / 1e9:.2f} GB at the peak, for {size / 1e9:.2f} GB of weights")
    gc.collect()
    _on_two_processes(tmp_path, monkeypatch, [_granite], name, cases, expected, size)
