"""What the engines' plugins share. They reach into the engines' code, so they check its version."""

from __future__ import annotations

import os
import re
from importlib import metadata

KNOWN = {"vllm": "0.35.0", "sglang": "1.0.1"}


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def check_version(engine: str) -> None:
    """Another build of the known release, such as 0.35.0+rocm or 1.0.1.post1, passes."""
    try:
        found = metadata.version(engine)
    except metadata.PackageNotFoundError:
        found = "no installed version"
    is_known = re.fullmatch(re.escape(KNOWN[engine]) + r"(\.post\d+)?(\+.*)?", found)
    if not is_known and not is_set("MOEITY_ANY_ENGINE_VERSION"):
        raise RuntimeError(
            f"moeity's plugin is off: it knows {engine} {KNOWN[engine]}, but found {found}. "
            "Set MOEITY_ANY_ENGINE_VERSION=1 to try it anyway"
        )
