"""Contenders in Rust libraries, which time themselves."""

import ctypes
import json
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .data import type_name
from .measure import CHECKED, Outputs
from .settings import Failure, Settings


def _describe(tensor: Tensor) -> dict[str, object]:
    if not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError("a library takes contiguous tensors on the host")
    cols = tensor.shape[-1]
    place = {"address": tensor.data_ptr(), "bytes": tensor.nbytes, "dtype": type_name(tensor.dtype)}
    return {**place, "rows": tensor.numel() // cols, "cols": cols}


def _call(function: Callable[..., bytes], handle: ctypes.c_void_p, message: dict[str, Any]) -> Any:
    reply = json.loads(
        function(ctypes.byref(handle), json.dumps(message, default=_describe).encode())
    )
    if "error" in reply:
        raise Failure(reply["error"])
    return reply["value"]


class Native:
    """`counted` are the tensors that count as its memory, beside `writes`."""

    def __init__(
        self,
        settings: Settings,
        library: str,
        writes: dict[str, Tensor] | None = None,
        counted: dict[str, Tensor] | None = None,
        **arguments: Any,
    ) -> None:
        self.function = ctypes.CDLL(str(settings.libraries[library])).contender
        self.function.restype = ctypes.c_char_p
        self.handle, self.writes = ctypes.c_void_p(), writes or {}
        tensors = self.writes | (counted or {})
        # The library borrows the tensors, so the message lives as long as the handle.
        self.message = {"device": settings.device, "threads": settings.threads}
        self.message |= arguments | tensors
        self.bytes = sum(tensor.nbytes for tensor in tensors.values())
        self.call("open", **self.message)
        weakref.finalize(self, _call, self.function, self.handle, {"call": "close"})
        self.bytes += self.call("facts").get("bytes", 0)

    def call(self, call: str, **arguments: Any) -> Any:
        return _call(self.function, self.handle, {"call": call, **arguments})

    def time(self, first: int, passes: int) -> float:
        return float(self.call("time", first=first, passes=passes)) / passes

    def outputs(self) -> Outputs:
        self.call("publish", first=CHECKED)
        return list(self.writes.values())

    def memory(self) -> int | None:
        facts = self.call("facts")
        return self.bytes + int(facts.get("shared_bytes", 0)) if "bytes" in facts else None
