"""Holds the planner to its targets on a folder of cases, beside SGLang. See docs/rebalancing.md."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import torch
from sglang_loader import Topology, delivered, rebalance

ROUNDS = 5
REAL_DRIFT = ("dsv3_", "dsv2lite_", "granite_")


def run(*command: object) -> Any:
    words = [str(word) for word in command]
    return json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)


def compare_plans(example: Path, path: Path) -> list[str]:
    """Prints a row of the first table, and returns the targets missed."""
    case = json.loads(path.read_text())
    load, topology = torch.tensor(case["logical_count"]), Topology(**case["topology"])
    runs, sglang_ms = [], float("inf")
    # In turns, so that both see the same machine.
    for _ in range(ROUNDS):
        runs.append(run(example, path))
        times = timeit.repeat(lambda: rebalance(load, topology), number=1, repeat=15)
        sglang_ms = min(sglang_ms, 1e3 * min(times))
    ours, greedy = runs[0], case["greedy"]
    plan_ms, replan_ms = (min(it[key] for it in runs) for key in ["plan_ms", "replan_ms"])
    print(
        f"| {path.stem} | {ours['imbalance']:.4f} | {greedy['imbalance']:.4f} "
        f"| {plan_ms:.2f} | {sglang_ms:.2f} | {ours['drifted']:.4f} | {ours['replanned']:.4f} "
        f"| {greedy['imbalance_after_drift']:.4f} | {ours['moved']:.1%} | {replan_ms:.1f} |"
    )
    targets = {
        "no duplicates": ours["duplicates"] == 0,
        "no worse than greedy": round(ours["imbalance"], 4) <= greedy["imbalance"],
        "half of SGLang's time": load.shape != (58, 256) or plan_ms < sglang_ms / 2,
    }
    if path.stem.startswith(REAL_DRIFT):
        targets["within 1% of greedy"] = ours["replanned"] <= 1.01 * greedy["imbalance_after_drift"]
        targets["at most 10% moved"] = ours["moved"] <= 0.1
        targets["replanned in 100 ms"] = replan_ms < 100
    return [f"{path.stem}: {name}" for name, is_met in targets.items() if not is_met]


def compare_static(moeity: Path, path: Path) -> list[str]:
    """Prints a row of the second table for a case of 32 ranks, which it puts on 4 nodes."""
    case = json.loads(path.read_text())
    load, topology = torch.tensor(case["logical_count"]), Topology(**case["topology"])
    if topology.ranks != 32:
        return []
    topology = dataclasses.replace(topology, nodes=4)
    flags = [f"--{key}={value}" for key, value in dataclasses.asdict(topology).items() if value]
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/plan.json"
        plan = run(
            moeity, "plan", path, *flags, "--dispatch=sglang-static", "--json", "--output", file
        )
        ours, reseeded = delivered(file, load, topology), delivered(file, load, topology, seed=7)
    theirs = delivered(str(path), load, topology)
    print(f"| {path.stem} | {plan['imbalance']:.4f} | {ours:.4f} | {reseeded:.4f} | {theirs:.4f} |")
    targets = {
        "below SGLang's own plan": ours < theirs,
        "delivered as reported": abs(ours - plan["imbalance"]) < 1e-9,
    }
    return [f"{path.stem}: {name}" for name, is_met in targets.items() if not is_met]


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a folder of cases, NAME.json")
    parser.add_argument("--example", type=Path, default="target/release/examples/cases")
    parser.add_argument("--moeity", type=Path, default="target/release/moeity")
    args = parser.parse_args()
    paths = sorted(args.cases.glob("*.json"))
    if not paths:
        parser.error(f"{args.cases} has no case")
    for program in [args.example, args.moeity]:
        if not program.is_file():
            parser.error(f"{program} has not been built")
    # SGLang's balancer is fastest on one thread.
    torch.set_num_threads(1)
    heading(
        "Case",
        "Fresh",
        "Greedy",
        "ms",
        "SGLang ms",
        "Drifted",
        "Replanned",
        "Greedy",
        "Moved",
        "ms",
    )
    missed = [miss for path in paths for miss in compare_plans(args.example, path)]
    heading("Case", "Reported", "Delivered", "With another seed", "SGLang's own plan")
    missed += [miss for path in paths for miss in compare_static(args.moeity, path)]
    if missed:
        sys.exit("\nmissed:\n" + "\n".join(missed))


if __name__ == "__main__":
    main()
