"""What the native half needs of PyTorch and NumPy. PyTorch is used only if it is loaded already."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A PyTorch tensor, a NumPy array, or anything else with `__dlpack__`."""

_CPU, _CUDA, _ROCM = 1, 2, 10


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The rows that a rank's experts get. The arrays are moeity's memory, reused by the next call.

    The experts write `output`, which may be `input` itself, or give an array for it.
    """

    input: Array
    output: Array
    scales: Array | None = None
    # By expert, as `Moe.sort` gives them.
    counts: Array = None
    offsets: Array = None
    indices: Array = None
    row_experts: Array = None
    block_experts: Array = None
    row_weights: Array = None
    total: Array = None
    # By token: local ids and weights, and the number of tokens.
    ids: Array = None
    weights: Array = None
    count: Array = None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_entries() -> tuple[object, ...]:
    """What the native half calls for plain tensors, in place of `borrow` and `empty`."""
    torch = sys.modules["torch"]
    plain_types = torch.Tensor, torch.nn.Parameter
    return *plain_types, torch.to_dlpack, torch.is_grad_enabled, torch.empty_like, torch


def _export(array: Array, is_on_gpu: bool) -> object:
    # We work on the stream that the array is in use on, so its producer need not wait.
    stream = {"stream": -1} if is_on_gpu else {}
    try:
        return array.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:
        return array.__dlpack__(**stream)


def anchor(array: Array) -> tuple[object, object]:
    """The PyTorch storage under an array, or else what keeps its memory in place."""
    owner = array
    while isinstance(owner, np.ndarray):
        if owner.base is None:
            # NumPy refuses to resize an array that has a weak reference, even with refcheck=False.
            return None, weakref.ref(owner)
        owner = owner.base
    if is_tensor(owner):
        return owner.untyped_storage(), None
    try:
        # Nor can a mapping or a bytearray be closed or resized under a view.
        return None, memoryview(owner)
    except (BufferError, TypeError, ValueError):
        return None, None


def borrow(argument: str, array: Array, may_move: bool) -> object:
    """An array's capsule. That of a tensor which `may_move` is paired with its storage."""
    is_numpy = isinstance(array, np.ndarray)
    is_torch = not is_numpy and is_tensor(array)
    if is_torch and array.requires_grad:
        if sys.modules["torch"].is_grad_enabled():
            raise RuntimeError(
                f"`{argument}` needs gradients, but moeity is for inference: "
                "use torch.inference_mode(), or detach it"
            )
        array = array.detach()
    if not (is_numpy or is_torch or hasattr(array, "__dlpack__")):
        raise TypeError(f"`{argument}` is a {type(array).__name__}, not a tensor or an array")
    try:
        if is_numpy:
            return array.__dlpack__(max_version=(1, 0))
        if not is_torch:
            return _export(array, array.__dlpack_device__()[0] in (_CUDA, _ROCM))
        if array.is_cuda:
            # PyTorch exports only from its current device.
            with sys.modules["torch"].cuda.device(array.device):
                capsule = _export(array, True)
        else:
            capsule = _export(array, False)
        return (capsule, array.untyped_storage()) if may_move else capsule
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(f"`{argument}` cannot be shared by DLPack: {error}") from error


def empty(like: Array, shape: Sequence[int], dtype: str) -> Array:
    if is_tensor(like):
        return like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
    if like.__dlpack_device__()[0] in (_CUDA, _ROCM):
        raise TypeError("`out` must be given for GPU arrays that are not PyTorch's")
    return np.empty(shape, dtype)


def _adopt(like: Array, exported: Any) -> Array:
    return (sys.modules["torch"] if is_tensor(like) else np).from_dlpack(exported)


def adopt_batch(like: Array, fields: dict[str, Any]) -> Batch:
    return Batch(**{name: _adopt(like, it) for name, it in fields.items() if it is not None})


def run_batch(function: Callable[[Batch], Array], like: Array, fields: dict[str, Any]) -> None:
    batch = adopt_batch(like, fields)
    output = batch.output
    address = output.data_ptr() if is_tensor(output) else None
    result = function(batch)
    if result is None:
        result = output
    if address is not None and output.data_ptr() != address:
        # `set_` or `share_memory_` has taken the tensor off our memory.
        output = _adopt(like, fields["output"])
    if result is not output:
        if result.shape != output.shape:
            shapes = f"{tuple(result.shape)}, not {tuple(output.shape)}"
            raise ValueError(f"`experts` returned shape {shapes}")
        output[...] = result


def current_stream(ordinal: int) -> int:
    import torch

    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def device_named(device: object) -> tuple[int, int]:
    kind, _, ordinal = str(device).partition(":")
    if kind == "cpu":
        return _CPU, 0
    if kind != "cuda" or not (ordinal or "0").isdecimal():
        raise ValueError(f"`device` is {device}, not cpu or cuda")
    import torch

    return _ROCM if torch.version.hip else _CUDA, int(ordinal or torch.cuda.current_device())


def dtype_name(dtype: Any) -> str:
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def table(data: bytes, dtype: str, columns: int) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(-1, columns).copy()


def numbers(argument: str, values: Array) -> tuple[int, int, bytes]:
    if is_tensor(values):
        values = values.detach().cpu().double().numpy()
    try:
        matrix = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{argument}` is not a table of numbers: {error}") from error
    if matrix.ndim != 2:
        raise ValueError(f"`{argument}` has shape {matrix.shape}, expected a row for each layer")
    return matrix.shape[0], matrix.shape[1], matrix.tobytes()
