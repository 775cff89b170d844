"""What the engines' tests share. A plugin changes its process for good, so each gets a child."""

import multiprocessing
import os
import sys
from functools import wraps
from multiprocessing.connection import wait

import torch
from conftest import weights

# An engine's imports alone can take minutes on a busy machine.
PATIENCE = 600
EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 256, 32


def on_ranks(ranks, work):
    """Does `work(rank)` in forked processes, and ends the others when one fails."""
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=work, args=[rank]) for rank in range(ranks)]
    for child in children:
        child.start()
    while not any(it.exitcode for it in children):
        running = [it.sentinel for it in children if it.exitcode is None]
        if not running or not wait(running, PATIENCE):
            break
    for child in children:
        child.kill()
        child.join()
    assert [it.exitcode for it in children] == [0] * ranks


def in_own_process(test):
    return wraps(test)(lambda **fixtures: on_ranks(1, lambda _: test(**fixtures)))


def pretend_version(folder, engine, version):
    """Puts another release's metadata in front of the installed one."""
    info = folder / f"{engine}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {engine}\nVersion: {version}\n")
    sys.path.insert(0, os.fspath(folder))


def block_weights():
    """The router, and the experts' `gate_up_proj` and `down_proj`."""
    router, gate, up, down = weights(EXPERTS, HIDDEN, INNER)
    return router / 4, torch.cat([gate, up], 1) / 4, down


def tokens_of(rank, count):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(count + rank))


def reference_block(family, config):
    """A block of transformers' with all the experts, which have the `block_weights`."""
    block = family(config).requires_grad_(False)
    targets = block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj
    for target, values in zip(targets, block_weights(), strict=True):
        target.copy_(values)
    return block


def qwen_config():
    from transformers import Qwen3MoeConfig

    return Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=512,
        vocab_size=64,
        dtype="float32",
    )


def qwen_output(tokens):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    block = reference_block(Qwen3MoeSparseMoeBlock, qwen_config())
    return block(tokens[None])[0] if len(tokens) else tokens
