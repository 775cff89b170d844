"""Tokens a second of a model with our experts, beside each of transformers' own, in one run."""

import argparse
import statistics
import time
from collections import defaultdict
from typing import Any

import moeity.transformers
import torch
from transformers import AutoModelForCausalLM

PROMPT_TOKENS, NEW_TOKENS = 256, 12
BUILT_IN = "eager", "grouped_mm", "batched_mm"
OURS = "moeity"


def timed_pass(
    model: Any, experts: str, tokens: torch.Tensor, cache: Any
) -> tuple[float, Any, Any]:
    """Its tokens a second, the next token, and the cache."""
    model.set_experts_implementation(experts)
    start = time.perf_counter()
    step = model(tokens, past_key_values=cache, logits_to_keep=1)
    token = int(step.logits.argmax())
    rate = tokens.numel() / (time.perf_counter() - start)
    return rate, tokens.new_tensor([[token]]), step.past_key_values


def turn(model: Any, prompt: torch.Tensor) -> dict[tuple[str, str], float]:
    """The implementations alternate pass by pass, so that other load falls on all alike."""
    rates, states = defaultdict(list), {}
    for experts in (*BUILT_IN, OURS):
        # It copies an expert for each of a token's choices, which for a prompt is gigabytes.
        reader = "grouped_mm" if experts == "batched_mm" else experts
        rate, *states[experts] = timed_pass(model, reader, prompt, None)
        rates[reader, "prompt"].append(rate)
    for _ in range(NEW_TOKENS):
        for experts, state in states.items():
            rate, *states[experts] = timed_pass(model, experts, *state)
            rates[experts, "generating"].append(rate)
    return {key: statistics.median(values) for key, values in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if min(args.threads, args.turns) < 1:
        parser.error("--threads and --turns must be positive")
    torch.set_num_threads(args.threads)
    moeity.set_num_threads(args.threads)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    model.to(args.device)

    prompt = torch.arange(1000, 1000 + PROMPT_TOKENS, device=args.device)[None]
    with torch.inference_mode():
        _, *turns = (turn(model, prompt) for _ in range(args.turns + 1))
    print(f"tokens/s in {args.dtype} on {args.threads} threads, median of {args.turns} turns")
    for phase in "prompt", "generating":
        names = [name for name, kind in turns[0] if kind == phase]
        rates = {name: statistics.median(it[name, phase] for it in turns) for name in names}
        best = max((name for name in names if name != OURS), key=rates.__getitem__)
        ratios = sorted(it[OURS, phase] / it[best, phase] for it in turns)
        print(f"{phase:<11}", *(f"{name} {rate:.1f}" for name, rate in rates.items()), sep="  ")
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{'':<13}{OURS} / {best}: {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
