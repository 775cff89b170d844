"""Recognising an experts module's activation, which transformers has only as code."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from .._stacked import Form, borrow

# Where transformers keeps an activation's constants.
_CONSTANTS = "limit swiglu_limit alpha swiglu_alpha softcap gate_softcap up_softcap".split()
_SETTINGS = (*_CONSTANTS, "limit_after_act", "act_fn", "_apply_gate")
_BY_CONSTANTS = (
    ("silu", "gelu_tanh", "relu", "relu_squared"),
    ("clamped_silu", "capped_silu", "situ"),
    ("swiglu_oai", "situ"),
)


def settings(module: Any) -> list[object]:
    """What is no longer equal once the activation has been replaced."""
    return [module._modules.get("act_fn"), *map(module.__dict__.get, _SETTINGS)]


def _probes() -> Tensor:
    """Pairs of a gate's product and an up product, which reach past any limit in use."""
    sizes = torch.logspace(-2, 4.75, 28, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    return torch.stack([values.repeat_interleave(len(values)), values.repeat(len(values))], 1)


@cache
def _ours(form: Form) -> Tensor:
    """By the kernel itself, with an expert whose matrices only pass values on."""
    identity = torch.eye(2, dtype=torch.float32, device="cpu")[None]
    up = identity[:, :1] if form.gate == "ungated" else identity
    mlp = borrow([up, identity[:, :, :1].contiguous()], form, torch.float32)
    values: Tensor = mlp(_probes())[:, 0]
    return values


def _theirs(module: Any, gate: str) -> Tensor:
    # Rows of several values show where the module looks for the gate.
    pairs = _probes().view(-1, 4, 2)
    if gate == "ungated":
        values: Tensor = module.act_fn(pairs[..., 0].contiguous())
    else:
        values = module._apply_gate((pairs if gate == "interleaved" else pairs.mT).flatten(1))
    return values.flatten()


def _candidates(module: Any, gate: str) -> Iterator[Form]:
    found = (vars(part).get(name) for part in module.modules() for name in _CONSTANTS)
    numbers = [float(it) for it in found if isinstance(it, int | float) and 0 < it < 1e38]
    for count, names in enumerate(_BY_CONSTANTS):
        for constants in permutations(numbers, count):
            yield from (Form(gate, name, constants) for name in names)


@torch.no_grad()
def recognize(module: Any) -> Form:
    """The form whose activation gives the module's own values."""
    gate = "concatenated" if getattr(module, "is_concatenated", True) else "interleaved"
    gate = gate if getattr(module, "has_gate", True) else "ungated"
    name = getattr(module, "act_fn", "_apply_gate")
    refusal = (
        f"moeity does not have the activation of {type(module).__name__} ({name}); "
        "use another experts_implementation"
    )
    try:
        expected = _theirs(module, gate)
        # Far below the gap between the exact GELU and its approximation.
        bound = 1e-5 * expected.abs() + 2e-6 * (1 + _probes()[:, 1].abs())
    except RuntimeError as error:
        raise ValueError(refusal) from error
    for form in _candidates(module, gate):
        if ((_ours(form) - expected).abs() <= bound).all():
            block = tuple(getattr(module, "block_size", None) or ())
            return form._replace(
                is_transposed=module.is_transposed, block=block, was_joined=gate == "concatenated"
            )
    raise ValueError(refusal)
