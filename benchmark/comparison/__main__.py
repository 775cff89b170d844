"""Runs moeity and its peers in turns on the same data, and checks that their outputs agree."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from . import build, catalogue, process, report
from .native import Native
from .settings import PEERS, Failure, Settings


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"`{text}` is not a number from 1 up")
    return int(text)


def _peers(text: str) -> tuple[str, ...]:
    known, words = {peer.lower(): peer for peer in PEERS}, text.lower().split(",")
    for word in words:
        if word not in known and word != "none":
            raise argparse.ArgumentTypeError(f"`{word}` is none of {', '.join(known)}")
    return tuple(peer for word, peer in known.items() if word in words)


def _arguments() -> argparse.Namespace:
    rows = (f"On {it}: {', '.join(catalogue.choose(it, []))}." for it in ("cpu", "cuda"))
    parser = argparse.ArgumentParser("benchmark/run", description=__doc__, epilog=" ".join(rows))
    add = parser.add_argument
    add("rows", nargs="*", help="rows, by name or its start up to a hyphen; by default all")
    add("--device", choices=["cpu", "cuda", "rocm"], default="cpu")
    add("--peers", type=_peers, default=PEERS, help=f"none, or some of {','.join(PEERS).lower()}")
    add("--threads", type=_positive, default=2, help="where a row does not fix them; by default 2")
    add("--turns", type=_positive, help="samples of each contender; by default 11")
    add("--small", action="store_true", help="tiny shapes, which show agreement and not speed")
    add("--library", type=Path, help="a libbenchmark_ours.so to use, instead of building one")
    add("--earlier", type=Path, help="another commit's libbenchmark_ours.so, to time beside ours")
    add("--json", action="store_true", help="print every sample and variant as JSON")
    return parser.parse_args()


def _is_double(device: str) -> bool:
    return device != "cpu" and "MOEITY_DOUBLE_DEVICES" in os.environ


def _settings(arguments: argparse.Namespace, rows: list[str]) -> Settings:
    device, is_small = arguments.device, arguments.small or _is_double(arguments.device)
    turns = arguments.turns or (2 if is_small else 11)
    settings = Settings({}, arguments.peers, device, arguments.threads, turns, is_small)
    if device != "cpu" and not _is_double(device) and {"PyTorch", "compiled"} & {*settings.peers}:
        is_built = torch.version.cuda if device == "cuda" else torch.version.hip
        if not is_built or not torch.cuda.is_available():
            raise Failure(
                f"PyTorch {torch.__version__} finds no {device} card. Install its {device} build "
                "on a machine that has one; `--peers none` runs moeity alone"
            )
        # PyTorch calls both vendors' cards `cuda`.
        settings = replace(settings, torch_device="cuda")
    for library in (arguments.library, arguments.earlier):
        if library and not library.is_file():
            raise Failure(f"there is no library at {library}")
    if arguments.earlier:
        settings.libraries["earlier"] = arguments.earlier.resolve()
    ours = arguments.library or build.library("ours", has_gpu=device != "cpu")
    settings.libraries["ours"] = ours.resolve()
    for peer in ("ggml", "candle"):
        if peer in settings.peers and set(rows) & set(catalogue.ROWS_OF_PEER[peer]):
            settings.libraries[peer] = build.library(peer)
    return settings


def main() -> None:
    arguments = _arguments()
    rows = catalogue.choose(arguments.device, arguments.rows)
    settings = _settings(arguments, rows)
    process.keep_freed_memory()
    os.environ["RAYON_NUM_THREADS"] = str(settings.threads)
    torch.set_grad_enabled(False)

    facts = Native(settings, "ours", work="nothing").call("facts")
    machine = {name: facts[name] for name in ("name", "target", "software")}
    machine |= {"threads": settings.threads, "pytorch": torch.__version__}
    machine |= {"is_small": settings.is_small, "is_double": _is_double(settings.device)}
    if not arguments.json:
        print("{name} ({target}), {threads} threads, PyTorch {pytorch}".format(**machine))
        if machine["is_double"]:
            print("This is a double of the driver, with PyTorch on the CPU, so no time is shown.")
    results = []
    for result in catalogue.run(settings, rows):
        results.append(report.without_times(result) if machine["is_double"] else result)
        if not arguments.json:
            print(f"\n{report.as_text(results[-1], settings.is_small)}", flush=True)
    if arguments.json:
        listed = [report.as_json(result, settings.is_small) for result in results]
        print(json.dumps({"machine": machine, "rows": listed}, indent=1))
    else:
        print(f"\n{report.summary(results, settings.is_small)}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"error: {failure}")
