"""What the engines' plugins share. They reach into the engines' code, so they check its version."""

from __future__ import annotations

import os
import re
from importlib import metadata

KNOWN = {"vllm": "0.35.0", "sglang": "1.0.1"}


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def mismatch(engine: str) -> str | None:
    """Names both releases if they differ. Another build, as 0.35.0+rocm or 1.0.1.post1, passes."""
    try:
        found = metadata.version(engine)
    except metadata.PackageNotFoundError:
        found = "no installed version"
    is_known = re.fullmatch(re.escape(KNOWN[engine]) + r"(\.post\d+)?(\+.*)?", found)
    if is_known or is_set("MOEITY_ANY_ENGINE_VERSION"):
        return None
    return f"knows {engine} {KNOWN[engine]}, but found {found}"


def refusal(engine: str) -> str | None:
    """Why the all-to-all is off, if it is."""
    if (versions := mismatch(engine)) is None:
        return None
    return (
        f"moeity's all-to-all is off: it {versions}. "
        "Set MOEITY_ANY_ENGINE_VERSION=1 to try it anyway"
    )
