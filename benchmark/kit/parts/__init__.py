"""The parts, in the order in which they run. A new one is a module here and a line in `PARTS`."""

from ..part import Part


def _part(name: str, title: str, seconds: int, log: str = "") -> Part:
    return Part(name, title, seconds, f"{__name__}.{name}", f"{log or name}.log")


MACHINE = _part("machine", "The machine", 35, log="check")
# With the machine's, the limits add up to less than 8 minutes, and there are at most 7 logs.
PARTS = [
    _part("check", "`moeity check`", 100),
    _part("model", "A checkpoint's layer", 25),
    _part("python", "The Python package", 60),
    _part("bench", "`moeity bench`", 35),
    _part("comparison", "Beside PyTorch", 115),
    # Last, since a kernel that hangs under the tool may hold the card for a while.
    _part("sanitizer", "compute-sanitizer", 80),
]
# These run only if `--only` names them, since the others leave no time.
ON_REQUEST = [_part("experts", "The bundled experts", 120, log="bench")]
