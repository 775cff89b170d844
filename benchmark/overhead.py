"""Microseconds of a Python call on arrays so small that the kernel takes next to none."""

import importlib
import timeit
from collections.abc import Callable

import moeity
import torch

TURNS, CALLS = 200, 50


def calls() -> dict[str, Callable[[], object]]:
    moeity.set_num_threads(1)
    torch.set_num_threads(1)
    importlib.import_module("moeity.ops")
    spec, ops = moeity.Spec(8, 2), torch.ops.moeity
    hidden, logits = torch.randn(1, 16), torch.randn(1, 8)
    gate_up, down = torch.randn(8, 32, 16), torch.randn(8, 16, 16)
    moe, layer = moeity.Moe(spec), moeity.Layer(spec)
    mlp, router = moeity.GatedMlp(gate_up[:, :16], gate_up[:, 16:], down), torch.randn(8, 16)
    routes = moe.route(logits)
    positions = moe.sort(routes[0])["positions"]
    rows, out = moe.permute(hidden, positions), torch.empty_like(hidden)
    return {
        "torch.topk, for scale": lambda: torch.topk(logits, 2),
        "Moe.route": lambda: moe.route(logits),
        "Moe.route, out=": lambda: moe.route(logits, out=routes),
        "Moe.combine, out=": lambda: moe.combine(rows, *routes, positions, out=out),
        "Layer.forward": lambda: layer.forward(hidden, router, mlp),
        "ops.route": lambda: ops.route(logits, 2),
        "ops.experts": lambda: ops.experts(hidden, *routes, gate_up, down),
    }


@torch.inference_mode()
def main() -> None:
    timers = {name: timeit.Timer(call) for name, call in calls().items()}
    turns = [{name: it.timeit(CALLS) for name, it in timers.items()} for _ in range(TURNS)]
    print(f"us a call, in the best of {TURNS} turns")
    for name in timers:
        print(f"{name:<22} {min(turn[name] for turn in turns) / CALLS * 1e6:5.1f}")


if __name__ == "__main__":
    main()
