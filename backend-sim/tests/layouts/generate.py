"""Prints table.txt: the matrix instructions' layouts, as CuTe and Triton have them.

It needs the wheels that `.ci/steps/layouts` names, a C++ compiler, and CUDA's headers in CUDA_HOME.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from triton.experimental.gluon.language import DotOperandLayout, NVMMADistributedLayout
from triton.experimental.gluon.language.amd import AMDMFMALayout, AMDWMMALayout

HEADER = """\
# Made by generate.py, from nvidia-cutlass {} and triton {}.
# A line has its source, a target, an operand and one of its elements; then, for each lane, where
# that element is: row,k in a; column,k in b; row,column in d; and lane,word for ldmatrix.x4."""


def cute() -> str:
    cutlass = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cuda = next(Path(os.environ["CUDA_HOME"]).glob("targets/*/include"))
    includes = [f"-isystem{path}" for path in (cutlass, cuda, cuda / "cccl")]
    source = Path(__file__).with_name("cute.cpp")
    with tempfile.TemporaryDirectory() as work:
        program = Path(work, "cute")
        flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *includes]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        return subprocess.check_output([program], text=True)


def places(layout: Any, shape: list[int], is_transposed: bool) -> Iterator[str]:
    """For each element, every lane's place. Triton prints each place's holders, as `T5:1|T21:1`."""
    found: dict[int, dict[int, str]] = {}
    for row, line in enumerate(layout.format_tensor_view(shape).splitlines()):
        for column, holders in enumerate(line.split(",")):
            for lane, element in re.findall(r"T(\d+):(\d+)", holders):
                place = f"{column},{row}" if is_transposed else f"{row},{column}"
                found.setdefault(int(element), {})[int(lane)] = place
    for element, lanes in sorted(found.items()):
        yield " ".join([str(element), *(lanes[lane] for lane in range(len(lanes)))])


def triton() -> Iterator[str]:
    # Each has the columns of its tile, and how many neighbours along k a lane holds.
    for target, sums, columns, k_width in [
        ("sm_90", NVMMADistributedLayout([2, 0], [1, 1], [16, 8]), 8, 2),
        ("gfx942", AMDMFMALayout(3, [16, 16, 16], False, [1, 1]), 16, 4),
        ("gfx1100", AMDWMMALayout(1, False, []), 16, 16),
        ("gfx1201", AMDWMMALayout(2, False, []), 16, 4),
    ]:
        for operand, lines in [
            ("a", places(DotOperandLayout(0, sums, k_width), [16, 16], False)),
            ("b", places(DotOperandLayout(1, sums, k_width), [16, columns], True)),
            ("d", places(sums, [16, columns], False)),
        ]:
            yield from (f"triton {target} {operand} {line}" for line in lines)


if __name__ == "__main__":
    print(HEADER.format(version("nvidia-cutlass"), version("triton")))
    print(cute(), end="")
    print(*triton(), sep="\n")
