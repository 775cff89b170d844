"""Tokens a second of a model with our blocks, beside unmodified transformers, in one run."""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from moeity.transformers import swap_moe_blocks
from transformers import AutoModelForCausalLM

PROMPT_TOKENS, NEW_TOKENS, TURNS = 256, 24, 3


def rates(model: Any, prompt: torch.Tensor) -> tuple[float, float]:
    """Of reading the prompt, and of generating after it."""
    start = time.perf_counter()
    step = model(prompt, logits_to_keep=1)
    token = int(step.logits.argmax())
    middle = time.perf_counter()
    for _ in range(NEW_TOKENS):
        step = model(prompt.new_tensor([[token]]), past_key_values=step.past_key_values)
        token = int(step.logits.argmax())
    return prompt.numel() / (middle - start), NEW_TOKENS / (time.perf_counter() - middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    theirs: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    theirs.to(args.device)
    # Two models over one set of weights.
    ours = copy.deepcopy(theirs, {id(weights): weights for weights in theirs.parameters()})
    swap_moe_blocks(ours)

    prompt = torch.arange(1000, 1000 + PROMPT_TOKENS, device=args.device)[None]
    found: dict[str, list[tuple[float, float]]] = {"transformers": [], "moeity": []}
    with torch.inference_mode():
        for _ in range(TURNS + 1):
            for results, model in zip(found.values(), (theirs, ours), strict=True):
                results.append(rates(model, prompt))
    print(f"tokens/s      prompt  generating   ({args.dtype}, median of {TURNS})")
    for name, results in found.items():
        reading, generating = (statistics.median(it) for it in zip(*results[1:], strict=True))
        print(f"{name:<12} {reading:7.1f} {generating:11.1f}")


if __name__ == "__main__":
    main()
