"""Writes the files that README.md describes, except the recording."""

import importlib
import json
import os
import random
import sys
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file

HERE = Path(__file__).parent
LOAD = torch.tensor([[0, 0, 0, 0], [9, 1, 4, 2], [3, 3, 8, 2]], dtype=torch.int32)
MAP = torch.tensor([[0, 1, 2, 3, 0, 1], [0, 1, 2, 3, 0, 2], [2, 0, 3, 1, 2, 0]])
# Four passes' slots, which MAP turns into LOAD.
SLOTS = {
    1: [0, 0, 0, 0, 0, 4, 4, 4, 4, 1, 2, 5, 5, 5, 3, 3],
    2: [1, 5, 5, 3, 3, 3, 2, 2, *[0, 4] * 4],
}


class Command:
    def __reduce__(self):
        return os.mkdir, ("pickle-was-run",)


def record(number, rank, with_ids=False, with_counts=True):
    ids = torch.full((3, 2, 8), -1, dtype=torch.int32)
    for layer, slots in SLOTS.items():
        ids[layer, :, :2] = torch.tensor(slots[4 * number : 4 * number + 4]).view(2, 2)
    fields = {"forward_pass_id": number % 2, "rank": rank, "gatherer_key": "primary"}
    if with_ids:
        fields |= {"input_ids": [70000, 5], "extend_seq_lens": None, "topk_ids_of_layer": ids}
    if with_counts:
        counts = [torch.bincount(row[row >= 0], minlength=6) for row in ids]
        fields["global_physical_count"] = torch.stack(counts).int()
    return fields


def dump(name, records):
    torch.save({"records": records, "last_physical_to_logical_map": MAP}, HERE / name)


def counts(name, value, **options):
    torch.save({"logical_count": value}, HERE / name, **options)


def write_sglang():
    ring = torch.stack([LOAD // 2, LOAD - LOAD // 2, LOAD * 0])
    stat = {"rank": 0, "logical_count": ring, "average_utilization_rate_over_window": None}
    torch.save(stat, HERE / "stat.pt")
    # As from a GPU, whose tag is all that differs.
    with zipfile.ZipFile(HERE / "stat.pt") as old, zipfile.ZipFile(HERE / "cuda.pt", "w") as new:
        for name in old.namelist():
            new.writestr(
                zipfile.ZipInfo(name), old.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3")
            )
    (HERE / "per_pass").mkdir(exist_ok=True)
    for rank in range(2):
        dump(f"per_pass/recorder_{rank}.pt", [record(2 * rank + it, rank) for it in range(2)])
    dump("per_token.pt", [record(it, 0, with_ids=True) for it in range(4)])
    dump("ids_only.pt", [record(it, 0, with_ids=True, with_counts=False) for it in range(4)])
    wide = torch.cat([LOAD + 7, LOAD], dim=1).T.contiguous().bfloat16()
    torch.save(OrderedDict(logical_count=wide.T[:, 4:]), HERE / "view.pt")
    counts("uint32.pt", LOAD.to(torch.uint32), pickle_protocol=4)
    counts("lists.pt", LOAD.double().tolist())
    torch.save({"physical_to_logical_map": MAP}, HERE / "map.pt")


def write_refused():
    counts("refused_call.pt", Command())
    counts("refused_expanded.pt", LOAD.expand(1 << 40, 3, 4))
    counts("refused_negative.pt", torch.stack([LOAD * 2, -LOAD]))
    counts("refused_legacy.pt", LOAD, _use_new_zipfile_serialization=False)


def write_trtllm():
    (HERE / "trtllm").mkdir(exist_ok=True)
    (HERE / "trtllm/meta_info.json").write_text('{"num_experts": 4, "num_experts_per_token": 2}')
    for rank, load in enumerate([LOAD // 2, LOAD - LOAD // 2]):
        parts = {100: load // 3, 101: load - load // 3}
        tensors = {
            f"{it}_{layer}": part[layer].long() for it, part in parts.items() for layer in [1, 2]
        }
        save_file(tensors, HERE / f"trtllm/rank{rank}.safetensors")
    rows = {layer: MAP[layer].tolist() for layer in [1, 2]}
    config = {"num_slots": 6, "layer_updates_per_iter": 0, "initial_global_assignments": rows}
    (HERE / "map.yaml").write_text(yaml.safe_dump(config))


def write_static_choice():
    sys.path.append(str(HERE / "../../../balance/benchmark"))
    loader = importlib.import_module("sglang_loader")
    rng, answers = random.Random(0), []
    # Few experts have over 21 replicas each, which Python samples another way.
    shapes = [
        (8, 1, 24, 16),
        (8, 2, 24, 16),
        (12, 4, 24, 9),
        (24, 1, 48, 2),
        (32, 1, 64, 3),
        (40, 8, 40, 12),
    ]
    for ranks, nodes, slots, experts in shapes:
        load = [[rng.randrange(1000) * (layer > 0) for _ in range(experts)] for layer in range(5)]
        rows = [
            rng.sample([*range(experts), *rng.choices(range(experts), k=slots - experts)], slots)
            for _ in load
        ]
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            print(json.dumps({"physical_to_logical_map": rows}), file=file, flush=True)
            topology = loader.Topology(ranks, slots, nodes, None)
            delivered = loader.delivered(file.name, torch.tensor(load), topology)
        answers.append(
            {"ranks": ranks, "nodes": nodes, "load": load, "map": rows, "delivered": delivered}
        )
    (HERE / "static_choice.json").write_text("[\n" + ",\n".join(map(json.dumps, answers)) + "\n]\n")


if __name__ == "__main__":
    write_sglang()
    write_refused()
    write_trtllm()
    write_static_choice()
