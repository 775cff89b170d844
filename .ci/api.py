#!/usr/bin/env python3
"""Holds an API to api.txt, each of whose lines is something that a program may rely on.

A line may not go or change. One that says `requires` is the other way round: it may go, but an
item that is listed may not gain one.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from surface import python, rust

# How each one's lines start, and what reads it from a folder.
APIS: dict[str, tuple[tuple[str, ...], Callable[[Path], set[str]]]] = {
    "rust": (("moeity::", "moeity_formats::"), partial(rust.surface, ["moeity", "moeity_formats"])),
    "candle": (("moeity_candle::",), partial(rust.surface, ["moeity_candle"])),
    "python": (("moeity.", "torch.ops.moeity."), python.surface),
}


def breaks(promised: set[str], found: set[str]) -> list[str]:
    items = {line.partition(": ")[0] for line in promised}
    gone = [line for line in promised - found if ": requires " not in line]
    demands = [line for line in found - promised if line.partition(": requires ")[0] in items]
    return sorted(
        [f"gone or changed, which breaks programs: {line}" for line in gone]
        + [f"newly required, which breaks programs: {line}" for line in demands]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("api", choices=APIS)
    parser.add_argument("folder", type=Path, help="rustdoc's output, or the Python package")
    parser.add_argument("--update", action="store_true", help="list what is new, if nothing breaks")
    parser.add_argument("--listing", type=Path, default=Path(__file__).with_name("api.txt"))
    arguments = parser.parse_args()
    if arguments.api != "python" and not rust.is_readable(arguments.folder):
        print(f"the API is not compared: it is listed as rustdoc {rust.VERSION} prints it")
        return int(arguments.update)
    starts, read = APIS[arguments.api]
    listed = set(arguments.listing.read_text(encoding="utf-8").splitlines())
    promised, found = {line for line in listed if line.startswith(starts)}, read(arguments.folder)
    if not found:
        parser.error(f"{arguments.folder} holds none of this API")
    if broken := breaks(promised, found):
        print(*broken, sep="\n")
        return 1
    if arguments.update:
        lines = sorted(listed - promised | found)
        arguments.listing.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    else:
        for line in sorted(found - promised):
            print(f"new, for --update to list: {line}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
