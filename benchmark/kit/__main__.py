"""Checks and times moeity on this machine's card, and writes logs and a summary to OUT."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from kit import runner
from kit.parts import MACHINE, ON_REQUEST, PARTS
from kit.settings import ROOT, Settings


def _parts(text: str) -> list[str]:
    known = [part.name for part in PARTS + ON_REQUEST]
    for word in text.split(","):
        if word not in known:
            raise argparse.ArgumentTypeError(f"`{word}` is none of {', '.join(known)}")
    return text.split(",")


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 100_000:
        raise argparse.ArgumentTypeError(f"`{text}` is not a number from 1 to 100000")
    return int(text)


def _arguments() -> argparse.Namespace:
    limits = ", ".join(f"{part.name} {part.seconds:g} s" for part in PARTS)
    limits += "".join(f"; only if named, {it.name} {it.seconds:g} s" for it in ON_REQUEST)
    parser = argparse.ArgumentParser("run", description=__doc__, epilog=f"The parts: {limits}.")
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="the folder to write")
    add("--device", choices=["cuda", "rocm", "cpu"], help="by default this machine's kind of card")
    add("--small", action="store_true", help="tiny shapes, which show agreement and not speed")
    add("--only", type=_parts, metavar="PART,...", help="run only these parts")
    add("--limit", type=_positive, metavar="SECONDS", help="replaces every part's time limit")
    add("--jobs", type=_positive, metavar="N", help="checks that share the card at a time")
    add("--model", type=Path, metavar="DIR", help="a checkpoint, instead of the kit's tiny one")
    add("--layer", type=int, metavar="N", help="its layer, counted from 0")
    add("--input", type=Path, metavar="FILE", help="its `hidden`, and any `ids` and `output`")
    arguments = parser.parse_args()
    if [arguments.model, arguments.layer, arguments.input].count(None) not in (0, 3):
        parser.error("--model, --layer and --input go together")
    for path in (arguments.model, arguments.input):
        if path and not path.exists():
            parser.error(f"{path} does not exist")
    return arguments


def _jobs(device: str) -> int:
    """A card in an exclusive mode serves one process at a time."""
    if device == "cuda" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"]
        if b"Exclusive" in subprocess.run(query, capture_output=True, timeout=10).stdout:
            return 1
    return min(8, len(os.sched_getaffinity(0)))


def _settings(arguments: argparse.Namespace, work: Path) -> Settings:
    is_amd = Path("/dev/kfd").exists() and not Path("/dev/nvidiactl").exists()
    device = arguments.device or ("rocm" if is_amd else "cuda")
    command = ROOT / "bin" / "moeity"
    if not os.access(command, os.X_OK):
        # Some ways of copying lose the permission to execute.
        command = Path(shutil.copy(command, work))
        command.chmod(0o700)
    model = (arguments.model or ROOT / "checkpoint").resolve()
    return Settings(
        device=device,
        is_small=arguments.small,
        jobs=arguments.jobs or _jobs(device),
        command=command,
        model=model,
        layer=1 if arguments.layer is None else arguments.layer,
        input=(arguments.input or model / "case.safetensors").resolve(),
        work=work,
    )


def main() -> int:
    arguments = _arguments()
    names = arguments.only or [part.name for part in PARTS]
    parts = [part for part in PARTS + ON_REQUEST if part.name in names]
    parts = [replace(part, seconds=arguments.limit or part.seconds) for part in [MACHINE, *parts]]
    # A part has a session of its own, so it ends with us only if we end it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    runner.prepare(arguments.out, [MACHINE, *PARTS, *ON_REQUEST])
    with tempfile.TemporaryDirectory(prefix="moeity-kit-", ignore_cleanup_errors=True) as work:
        # A cluster node's home may be read-only.
        for cache in ("MOEITY_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.setdefault(cache, f"{work}/{cache}")
        return runner.run(parts, _settings(arguments, Path(work)), arguments.out)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
