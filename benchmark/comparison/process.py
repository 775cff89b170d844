"""Keeps this process from favouring a contender."""

import ctypes
import threading
import time
from contextlib import suppress
from pathlib import Path

LIBC = ctypes.CDLL(None)
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Spares the peers, which allocate in every pass, a page fault for each page of each result."""
    if hasattr(LIBC, "mallopt"):
        LIBC.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        LIBC.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    if hasattr(LIBC, "malloc_trim"):
        LIBC.malloc_trim(0)


def _others_run() -> bool:
    for task in Path("/proc/self/task").iterdir():
        # A thread may end at any moment.
        with suppress(OSError, IndexError):
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and int(task.name) != threading.get_native_id():
                return True
    return False


def settle() -> bool:
    """Waits for the last contender's threads to stop spinning, and says whether they have."""
    deadline = time.monotonic() + 1
    while _others_run():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
