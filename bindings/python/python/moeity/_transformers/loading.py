"""Reading only one rank's experts from a checkpoint, inside transformers' own `from_pretrained`."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .shares import Share

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")
_INSTEAD = "load it with from_pretrained, and call swap_moe_blocks"
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_ONE_AT_A_TIME = threading.Lock()


class _SomeExperts:
    """A stacked tensor of a checkpoint, of which transformers will read only the experts `ids`."""

    def __init__(self, stored: Any, ids: Sequence[int]) -> None:
        self._stored, self._ids = stored, ids

    def get_dtype(self) -> Any:
        return self._stored.get_dtype()

    def get_shape(self) -> list[int]:
        return [len(self._ids), *self._stored.get_shape()[1:]]

    def __getitem__(self, index: Any) -> Tensor:
        runs: list[slice] = []
        for expert in self._ids:
            start = runs.pop().start if runs and runs[-1].stop == expert else expert
            runs.append(slice(start, expert + 1))
        return torch.cat([self._stored[run] for run in runs])[index]


def _own_tensors(
    model: Any, stored: dict[str, Any], shares: dict[str, Share], mapping: list[Any]
) -> dict[str, Any]:
    """The checkpoint as if it had only the experts that `shares` gives for each parameter."""
    renamings = [it for it in mapping if isinstance(it, WeightRenaming)]
    converters = [it for it in mapping if isinstance(it, WeightConverter)]
    ours, prefix, names = {}, model.base_model_prefix, model.state_dict()
    for key, tensor in stored.items():
        name = rename_source_key(key, renamings, converters, prefix, names)[0]
        share, number = shares.get(name if name in names else key), _EXPERT_NUMBER.search(key)
        if share is None:
            ours[key] = tensor
        elif number and int(number[0]) < share.experts:
            for slot, expert in enumerate(share.ids):
                if expert == int(number[0]):
                    ours[f"{key[: number.start()]}{slot}{key[number.end() :]}"] = tensor
        elif not number and tensor.get_shape()[:1] == [share.experts]:
            ours[key] = _SomeExperts(tensor, share.ids)
        else:
            raise ValueError(f"cannot tell the experts apart in the checkpoint's {key}; {_INSTEAD}")
    return ours


@contextmanager
def reading_shares(cut: Callable[[Any], dict[str, Share]]) -> Iterator[None]:
    """Applies to the first model that this thread loads.

    `cut` gets it before it has weights, shrinks its experts' parameters, and names their shares.
    """
    waiting = {threading.get_ident()}

    def load_shares(model: Any, stored: Any, files: Any, config: Any, *args: Any, **kw: Any) -> Any:
        if threading.get_ident() not in waiting:
            return load(model, stored, files, config, *args, **kw)
        waiting.clear()
        if stored is not None or not all(str(it).endswith(".safetensors") for it in files):
            raise ValueError(f"the checkpoint is not in safetensors files; {_INSTEAD}")
        with ExitStack() as opened:
            # A mapping would keep every page that has been read, beside its copy.
            readers = [opened.enter_context(safe_open(it, "pt", backend="pread")) for it in files]
            stored = {key: it.get_slice(key) for it in readers for key in it.keys()}  # noqa: SIM118
            ours = _own_tensors(model, stored, cut(model), config.weight_mapping or [])
            return load(model, ours, files, config, *args, **kw)

    loader: Any = PreTrainedModel
    with _ONE_AT_A_TIME, ExitStack() as undo:
        load = loader._load_pretrained_model
        loader._load_pretrained_model = staticmethod(load_shares)
        undo.callback(setattr, loader, "_load_pretrained_model", staticmethod(load))
        # Its threads would read all tensors before the first experts are stacked and freed.
        if _NO_THREADS not in os.environ:
            os.environ[_NO_THREADS] = "1"
            undo.callback(os.environ.pop, _NO_THREADS, None)
        yield
