"""Builds the contenders' libraries: moeity as a user would, and the peers for this very CPU."""

import os
import shutil
import subprocess
from pathlib import Path

from .settings import Failure

FOLDER = Path(__file__).resolve().parent.parent
NATIVE = {"RUSTFLAGS": "-Ctarget-cpu=native", "GGML_NATIVE": "ON", "GGML_LLAMAFILE": "ON"}
NEEDS = {"ggml": "cmake, a C++ compiler and libclang (on Debian: cmake g++ libclang-dev)"}


def library(name: str, *, has_gpu: bool = False) -> Path:
    is_ours = name == "ours"
    advice = "" if is_ours else "; `--peers` can leave it out"
    if name in NEEDS:
        advice = f". It needs {NEEDS[name]}{advice}"
    for tool in ["cargo", "cmake"] if name == "ggml" else ["cargo"]:
        if not shutil.which(tool):
            raise Failure(f"{name} cannot be built, since `{tool}` is not on PATH{advice}")

    root = Path(os.environ.get("CARGO_TARGET_DIR", FOLDER.parent / "target")).resolve()
    target = root / "benchmark" / ("portable" if is_ours else "native")
    command = ["cargo", "build", "--release", "--package", f"benchmark-{name}"]
    command += ["--target-dir", str(target), *(["--features", "gpu"] if has_gpu else [])]
    # An empty RUSTFLAGS also overrides the flags of Cargo's configuration files.
    environment = os.environ | ({"RUSTFLAGS": ""} if is_ours else NATIVE)
    environment.pop("CARGO_ENCODED_RUSTFLAGS", None)
    if subprocess.run(command, cwd=FOLDER, env=environment).returncode:
        raise Failure(f"building {name} failed{advice}")
    return target / "release" / f"libbenchmark_{name}.so"
