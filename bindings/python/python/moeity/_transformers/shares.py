"""Which experts a rank starts with, and cutting a module's parameters down to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._native import ExchangeSpec, Placement, Spec
from .hook import tensors_of

_SHARE = "_moeity_share"


class Share(NamedTuple):
    """What a rank keeps of one module."""

    experts: int
    """How many the whole module has."""
    ids: list[int]
    """The expert that each of the rank's slots starts with."""
    names: list[str]
    """The parameters that have something for each expert."""


def first_experts(experts: int, ranks: int, slots: int | None) -> list[list[int]]:
    """Each rank's even share. Its spare slots have the experts that follow, which keeps it even."""
    if ranks > experts:
        raise ValueError(f"`group` has {ranks} ranks for {experts} experts")
    sizes = ExchangeSpec(Spec(experts, 1), ranks, 1, 1, torch.float32)
    shares = [sizes.experts_of(rank) for rank in range(ranks)]
    if slots is None:
        return [list(share) for share in shares]
    try:
        Placement.trivial(1, experts, ranks, slots)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"`expert_slots` is {slots!r}: {error}") from error
    return [[(it.start + slot) % experts for slot in range(slots // ranks)] for it in shares]


def count_experts(module: Any) -> int:
    """On all ranks together."""
    share: Share | None = vars(module).get(_SHARE)
    return len(tensors_of(module)[0]) if share is None else share.experts


def _by_expert(module: Any, experts: int) -> list[str]:
    """The module's parameters whose first dimension is its experts. Some norms' weights are."""
    ours = ((name, it) for name, it in module.named_parameters() if it.dim() > ("." in name))
    return [name for name, it in ours if len(it) == experts]


def keep_share(module: Any, ids: list[int]) -> Share:
    """Drops all experts but `ids`, unless that was done before the weights were loaded."""
    if _SHARE not in vars(module):
        experts = count_experts(module)
        vars(module)[_SHARE] = Share(experts, ids, _by_expert(module, experts))
        for weights in slot_weights(module):
            weights.data = torch.stack([weights.data[expert] for expert in ids])
    share: Share = vars(module)[_SHARE]
    return share


def slot_weights(module: Any) -> list[torch.Tensor]:
    """The parameters that have something for each of the rank's slots, as they are now."""
    return [module.get_parameter(name) for name in vars(module)[_SHARE].names]
