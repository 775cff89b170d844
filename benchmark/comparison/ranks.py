"""Runs a row in two processes of one thread each, which form a gloo group."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from . import process
from .measure import Contender, Outputs
from .results import Result
from .settings import Failure, Settings

RANKS = 2


class InStep:
    """Ranks start a sample together, and all take the slowest one's time, so they decide alike."""

    def __init__(self, make: Callable[[], Contender]) -> None:
        self.contender = make()

    def time(self, first: int, passes: int) -> float:
        dist.barrier()
        seconds = torch.tensor([self.contender.time(first, passes)], dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return float(seconds)

    def outputs(self) -> Outputs:
        return self.contender.outputs()

    def memory(self) -> int | None:
        return self.contender.memory()


def on_ranks(row: Callable[[Settings], list[Result]], settings: Settings) -> list[Result]:
    """Returns the results of rank 0."""
    with tempfile.TemporaryDirectory(prefix="moeity-benchmark-") as folder:
        Path(folder, "row").write_bytes(pickle.dumps((row, replace(settings, threads=1))))
        command = [sys.executable, "-m", __name__, folder]
        # moeity asks for huge pages for its workspace, so PyTorch's buffers get them too.
        environment = {"THP_MEM_ALLOC_ENABLE": "1", **os.environ}
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(RANKS)]
        try:
            # A rank would wait long for one that has failed.
            while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
                time.sleep(0.2)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        if any(statuses):
            raise Failure(f"a rank failed: their exit statuses are {statuses}")
        results: list[Result] = pickle.loads(Path(folder, "results").read_bytes())
        return results


def _serve(folder: Path, rank: int) -> None:
    row, settings = pickle.loads((folder / "row").read_bytes())
    process.keep_freed_memory()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=RANKS, rank=rank)
    with torch.no_grad():
        results = row(settings)
    if rank == 0:
        (folder / "results").write_bytes(pickle.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    status = 1
    try:
        _serve(Path(sys.argv[1]), int(sys.argv[2]))
        status = 0
    except Failure as failure:
        print(f"error: rank {sys.argv[2]}: {failure}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        # gloo's threads can abort an interpreter that shuts down around them.
        sys.stderr.flush()
        os._exit(status)
