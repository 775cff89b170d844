import copy
import gc
import pickle
import subprocess
import sys
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

# Loading a model imports this. After `init_process_group`, its default arguments would keep the
# group for ever, and a gloo thread that outlives the interpreter now and then aborts the process.
import torch.distributed.nn
from conftest import DATA, PATIENCE
from moeity import ExchangeSpec, PeerLostError, Profiler, Spec
from moeity.distributed import connect, merged
from moeity.transformers import swap_moe_blocks
from test_hook_families import tiny_model
from torch import nn
from transformers import AutoModelForCausalLM, StaticCache
from transformers.activations import ACT2FN

pytestmark = pytest.mark.usefixtures("one_thread")
PROMPTS = torch.arange(24).view(2, 12) * 5 % 16
MASK = torch.tensor([[1] * 12, [0] * 5 + [1] * 7])


def load(name, experts="eager"):
    path = DATA / "checkpoints" / name
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, experts_implementation=experts
    )


@torch.no_grad()
def assert_same_logits(model, plain):
    torch.testing.assert_close(model(PROMPTS).logits, plain(PROMPTS).logits, rtol=1e-4, atol=1e-4)


def generate(model, prompts, new_tokens, **options):
    return model.generate(
        prompts, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False, **options
    )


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


def _scaled(module, name):
    return nn.Parameter(3 * getattr(module, name).roll(1, 0))


def _assign_state(block):
    block.load_state_dict({name: -it for name, it in block.state_dict().items()}, assign=True)


CHANGES = {
    "shared_wrapped": lambda it: it.shared_experts.add_module(
        "up_proj", nn.Sequential(it.shared_experts.up_proj, nn.Tanh())
    ),
    "shared_hook": lambda it: it.shared_experts.register_forward_hook(lambda *call: -call[2]),
    "experts_hook": lambda it: it.experts.register_forward_hook(lambda *call: -call[2]),
    "router": lambda it: setattr(it.gate, "weight", _scaled(it.gate, "weight")),
    "bias": lambda it: setattr(
        it.gate, "e_score_correction_bias", torch.arange(len(it.gate.weight)).float()
    ),
    "down_proj": lambda it: setattr(it.experts, "down_proj", _scaled(it.experts, "down_proj")),
    "data": lambda it: setattr(it.experts.down_proj, "data", -it.experts.down_proj),
    "in_place": lambda it: it.experts.gate_up_proj.neg_(),
    "parametrized": lambda it: nn.utils.parametrize.register_parametrization(
        it.experts, "down_proj", nn.ReLU()
    ),
    "assigned": _assign_state,
    "activation": lambda it: setattr(it.experts, "act_fn", ACT2FN["relu2"]),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_after_the_swap_has_its_effect(change):
    plain, model = load("deepseek_v3"), load("deepseek_v3")
    swap_moe_blocks(model)
    before = model(PROMPTS).logits
    for each in plain, model:
        CHANGES[change](each.model.layers[1].mlp)
    assert_same_logits(model, plain)
    assert (model(PROMPTS).logits - before).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["gelu", "mish", "quick_gelu", "relu6", "prelu"])
@torch.no_grad()
def test_an_activation_that_we_lack_is_refused(name):
    plain, hooked = load("mixtral"), load("mixtral", "moeity")
    for model in plain, hooked:
        model.model.layers[1].mlp.experts.act_fn = ACT2FN[name]
    with pytest.raises(ValueError, match="does not have the activation"):
        hooked(PROMPTS)
    with pytest.raises(ValueError, match="does not have the activation"):
        swap_moe_blocks(plain)
    assert plain.model.layers[1].mlp.experts.config._experts_implementation == "eager"


def test_a_swap_leaves_other_models_of_the_same_config_alone():
    model = load("mixtral")
    earlier = type(model)(model.config)
    swap_moe_blocks(model)
    for other in earlier, type(model)(model.config):
        other(PROMPTS).logits.sum().backward()
        assert other.model.layers[1].mlp.experts.down_proj.grad.any()
    with pytest.raises(RuntimeError, match="needs gradients"):
        model(PROMPTS)


@pytest.mark.parametrize("name", ["qwen2_moe", "deepseek_v3"])
@torch.no_grad()
def test_a_profile_has_every_stage_of_a_block(name):
    model = load(name)
    swapped = swap_moe_blocks(model)
    swapped.profiler = profiler = Profiler()
    profiler.start()
    model(PROMPTS)
    counts = {it["tag"]: it["count"] for it in profiler.collect().statistics if it["layer"] == 1}
    stages = "gate", "route", "dispatch", "shared", "experts", "combine"
    assert counts == {f"moe_{stage}": 1 for stage in stages}


@torch.no_grad()
def test_router_logits_are_returned():
    plain, model = load("mixtral"), load("mixtral")
    swap_moe_blocks(model)
    ours, theirs = (it(PROMPTS, output_router_logits=True) for it in (model, plain))
    torch.testing.assert_close(ours.router_logits, theirs.router_logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.aux_loss, theirs.aux_loss)


@torch.no_grad()
def test_a_copy_has_weights_of_its_own_and_a_dropped_model_frees_its_own():
    plain, model = load("mixtral"), load("mixtral", "moeity")
    assert_same_logits(model, plain)
    pickled = pickle.loads(pickle.dumps(model))
    swap_moe_blocks(model)
    copied = copy.deepcopy(model)
    storage = weakref.ref(model.model.layers[1].mlp.experts.down_proj.zero_().untyped_storage())
    assert_same_logits(copied, plain)
    assert_same_logits(pickled, plain)
    del model
    gc.collect()
    assert storage() is None


@torch.no_grad()
def test_the_mark_of_transformers_expert_parallelism_is_skipped():
    ours, theirs = (load("mixtral", it).model.layers[1].mlp.experts for it in ("moeity", "eager"))
    ids, hidden = torch.tensor([[0, ours.num_experts]]), torch.randn(1, ours.hidden_dim)
    arguments = hidden, ids, torch.tensor([[1.0, 0.0]])
    with pytest.raises(ValueError, match="id"):
        ours(*arguments)
    ours._is_expert_parallel = True
    torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["eager", "static", "compiled"])
def test_generating_records_real_tokens_by_kind_and_profiles_each_pass(mode):
    plain, model = load("mixtral"), load("mixtral")
    swapped, options = swap_moe_blocks(model), {"attention_mask": MASK}
    if mode != "eager":
        options["cache_implementation"] = "static"
    if mode == "compiled":
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    swapped.profiler = Profiler()
    swapped.profiler.start()
    swapped.recorder.start()
    assert torch.equal(*(generate(it, PROMPTS, 3, **options) for it in (model, plain)))

    recording, steps = swapped.recorder.snapshot(), swapped.profiler.collect().lines
    assert recording.logical[1].sum() == (19 + 2 + 2) * model.config.num_experts_per_tok
    assert [it["kind"] for it in recording.passes] == ["prefill", "decode", "decode"]
    assert ["Prefill" in line for line in steps] == [True, False, False]
    assert all("moe_experts" in line for line in steps)


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_padding_has_the_plain_logits_and_loss_but_is_no_load(is_compiled):
    plain, model = load("mixtral"), load("mixtral")
    recorder = swap_moe_blocks(model).recorder
    recorder.start()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    ours, theirs = (it(PROMPTS, attention_mask=MASK, labels=PROMPTS) for it in (run, plain))
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.loss, theirs.loss)
    assert recorder.snapshot().logical[1].sum() == 19 * model.config.num_experts_per_tok


@torch.no_grad()
def test_a_mask_as_long_as_a_static_cache_is_read_from_the_caches_length():
    plain, model = load("mixtral"), load("mixtral")
    recorder = swap_moe_blocks(model).recorder
    recorder.start()
    caches = {it: StaticCache(it.config, max_cache_len=32) for it in (model, plain)}
    for start, end in (0, 3), (3, 11), (11, 12):
        mask = nn.functional.pad(MASK[:, :end], (0, 32 - end))
        ours, theirs = (
            it(PROMPTS[:, start:end], attention_mask=mask, cache=cache).logits
            for it, cache in caches.items()
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        assert recorder.snapshot().logical[1].sum() == mask.sum() * model.config.num_experts_per_tok


def test_a_transformers_without_the_newer_parts_swaps_and_names_what_needs_them():
    script = """
import sys, pytest, torch, transformers
from transformers.integrations import finegrained_fp8
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
torch.set_grad_enabled(False)
tokens = torch.arange(8)[None]
expected = model(tokens).logits
vars(finegrained_fp8).pop("_dequantize_fp8_weight", None)
for module in model.modules():
    for name in "_is_expert_parallel", "has_post_expert_norm", "has_gate", "is_concatenated":
        vars(module).pop(name, None)

sys.modules["transformers"].__version__ = "4.57.0"
with pytest.raises(ImportError, match="needs transformers 5.0.0 or later, but found 4.57.0"):
    import moeity.transformers
sys.modules["transformers"].__version__ = "5.0.0"
from moeity.transformers import load_parallel, swap_moe_blocks
recorder = swap_moe_blocks(model).recorder
recorder.start()
torch.testing.assert_close(model(tokens).logits, expected, rtol=1e-4, atol=1e-4)
assert recorder.snapshot().logical[1].sum() == 8 * model.config.num_experts_per_tok
with pytest.raises(ImportError, match="needs transformers 5.27.1"):
    load_parallel(type(model), sys.argv[1], None)
with pytest.raises(ValueError, match="needs transformers 5.27.1"):
    swap_moe_blocks(torch.nn.Linear(1, 1))
"""
    subprocess.run([sys.executable, "-c", script, DATA / "checkpoints" / "mixtral"], check=True)


@torch.no_grad()
def test_a_step_of_the_callers_is_left_whole():
    model = load("mixtral")
    swapped = swap_moe_blocks(model)
    swapped.profiler = profiler = Profiler()
    profiler.start()
    with profiler.step():
        model(PROMPTS)
        model(PROMPTS)
    assert len(profiler.collect().lines) == 1


@torch.no_grad()
def test_models_compile_whole_before_any_eager_call_and_follow_their_weights():
    for sign in 1, -1:
        plain, model = load("qwen3_moe"), load("qwen3_moe", "moeity")
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_same_logits(compiled, plain)
        for each in plain, model:
            experts = each.model.layers[1].mlp.experts
            experts.down_proj = nn.Parameter(2 * sign * experts.down_proj)
        assert_same_logits(compiled, plain)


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

    # One prompt takes three exchanges, and the other rank finishes first.
    prompt, new_tokens = (
        PROMPTS.clamp(min=1).repeat(1, 3)[rank : rank + 1, : (30, 4)[rank]],
        (2, 5)[rank],
    )
    assert torch.equal(generate(model, prompt, new_tokens), generate(alone, prompt, new_tokens))
    rows = merged(swapped.recorder.snapshot()).traffic.sum()
    assert rows == (23 + 31 + 8) * model.config.num_experts_per_tok

    # One rank's padding takes two exchanges. The other has none, and then only serves.
    prompt = PROMPTS.clamp(min=1).repeat(1, 2)[rank : rank + 1, :18]
    mask = (torch.arange(18) >= (14, 0)[rank]).long()[None]
    with torch.no_grad():
        ours, theirs = (
            it(prompt, attention_mask=mask).logits for it in (model, load("deepseek_v3"))
        )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    added = merged(swapped.recorder.snapshot()).traffic.sum() - rows
    assert added == (4 + 18) * model.config.num_experts_per_tok
    if rank == 0:
        with torch.no_grad():
            model(prompt, attention_mask=mask)
            assert torch.equal(model(prompt, attention_mask=mask).logits, ours)
    assert torch.equal(generate(model, prompt, 1), generate(alone, prompt, 1))
    with pytest.raises(RuntimeError, match="only its share"):
        model.save_pretrained(store.parent / "saved")
    model.set_experts_implementation("eager")
    assert torch.equal(generate(model, prompt, 1), generate(alone, prompt, 1))

    # Its experts are transposed, and each has a norm of its own.
    with torch.no_grad():
        torch.manual_seed(0)
        plain = tiny_model("ergo")
        model = copy.deepcopy(plain)
        swap_moe_blocks(model, dist.group.WORLD)
        assert_same_logits(model, plain)
        assert_same_logits(torch.compile(model, fullgraph=True, backend="eager"), plain)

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


@torch.no_grad()
def _rank_that_is_late(rank, store, has_given_up):
    torch.set_num_threads(1)
    sizes = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=10 * PATIENCE)}
    dist.init_process_group("gloo", init_method=f"file://{store}", **sizes)
    model = load("mixtral")
    swap_moe_blocks(model, dist.group.WORLD, deadline=0.5)
    assert rank == 0 or has_given_up.wait(PATIENCE)
    for message in "deadline of 0.5 s", "earlier pass":
        with pytest.raises(PeerLostError, match=message):
            model(PROMPTS)
    has_given_up.set()
    dist.destroy_process_group()


def test_a_rank_that_begins_no_pass_is_lost_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    event = torch.multiprocessing.get_context("spawn").Event()
    torch.multiprocessing.spawn(_rank_that_is_late, [tmp_path / "store", event], nprocs=2)


@pytest.mark.real
@torch.no_grad()
def test_a_peft_model_is_swapped_with_its_adapters():
    import peft

    def adapted():
        torch.manual_seed(0)
        # These names are of both the shared experts and the routed ones.
        targets = ["gate_proj", "up_proj", "down_proj"]
        config = peft.LoraConfig(init_lora_weights=False, target_modules=targets)
        return peft.get_peft_model(load("qwen2_moe"), config).eval()

    plain, model = adapted(), adapted()
    recorder = swap_moe_blocks(model).recorder
    recorder.start()
    assert_same_logits(model, plain)
    assert recorder.snapshot().logical[1].sum() == 24 * model.config.num_experts_per_tok
    assert (model(PROMPTS).logits - load("qwen2_moe")(PROMPTS).logits).abs().max() > 1e-3
