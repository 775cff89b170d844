"""Makes PyTorch wait for our calls before it moves borrowed weights to shared memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

_Scheduler = Callable[[Callable[[], Any]], Any]

# PyTorch has no hook for a move, but `share_memory_` and its queues all end in one of these.
_MOVERS = "_share_fd_cpu_", "_share_filename_cpu_"
_SCHEDULER = "_moeity_between_calls"


def _guarded(move: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(move)
    def method(storage: Any, *arguments: Any, **options: Any) -> Any:
        work = partial(move, storage, *arguments, **options)
        between_calls = getattr(storage, _SCHEDULER)
        return work() if between_calls is None or storage.is_shared() else between_calls(work)

    return method


def guard(storage: Any, between_calls: _Scheduler) -> None:
    """From here on, `between_calls` runs the moves of `storage`. Other storages are unaffected."""
    kind = type(storage)
    if not hasattr(kind, _SCHEDULER):
        setattr(kind, _SCHEDULER, None)
        for name in (it for it in _MOVERS if hasattr(kind, it)):
            setattr(kind, name, _guarded(getattr(kind, name)))
    setattr(storage, _SCHEDULER, between_calls)
