"""Writes a trace of a small MoE block with PyTorch's profiler, and PyTorch's own self times."""

import gzip
import json
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent


def save(profile: torch.profiler.profile) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "trace.json"
        profile.export_chrome_trace(str(path))
        trace = json.loads(path.read_text())
    for key in ("traceName", "host_name"):
        trace.pop(key, None)
    text = json.dumps(trace).encode()
    (HERE / "pytorch_cpu.json.gz").write_bytes(gzip.compress(text, mtime=0))
    operators = [it for it in profile.key_averages() if it.key.startswith("aten::")]
    operators.sort(key=lambda it: -it.self_cpu_time_total)
    times = {it.key: round(it.self_cpu_time_total, 3) for it in operators[:5]}
    (HERE / "pytorch_cpu.expected.json").write_text(json.dumps(times, indent=2) + "\n")


def main() -> None:
    torch.set_num_threads(1)
    tokens, gate = torch.randn(64, 256), torch.nn.Linear(256, 2)
    experts = [torch.nn.Linear(256, 256) for _ in range(2)]
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, record_shapes=True, on_trace_ready=save)
    with torch.no_grad(), profiler:
        for _ in range(4):
            ids = gate(tokens).softmax(-1).topk(1).indices[:, 0]
            for index, expert in enumerate(experts):
                torch.nn.functional.silu(expert(tokens[ids == index]))
            profiler.step()


if __name__ == "__main__":
    main()
