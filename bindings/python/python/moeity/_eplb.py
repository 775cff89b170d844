"""The planner behind the interface of DeepSeek's EPLB."""

from __future__ import annotations

import os
import sys

import numpy as np
from numpy.typing import NDArray

from ._arrays import Array, is_tensor
from ._native import Placement, Planner


def place(
    weight: Array,
    slots: int,
    groups: int | None,
    nodes: int,
    ranks: int,
    current: Array | None,
    max_moves: int | None = None,
    dispatch: str = "even",
) -> NDArray[np.int64]:
    """Each slot's expert. As in EPLB, groups stay on nodes if those can share them evenly."""
    is_hierarchical = groups is not None and nodes > 1 and groups % nodes == 0
    planner = Planner(
        ranks,
        slots,
        nodes=nodes if nodes == 0 or ranks % nodes == 0 else 1,
        groups=groups if is_hierarchical else None,
        dispatch=dispatch,
        max_moves=max_moves,
    )
    if current is None:
        return planner.plan(weight).placement.table
    return planner.plan(weight, Placement(current, np.shape(weight)[-1], ranks)).placement.table


def is_whole(current: Array, layers: int, experts: int, slots: int) -> bool:
    """Whether an engine's map is one to start from. While ranks come or go, it may not be."""
    if current is None or tuple(current.shape) != (layers, slots):
        return False
    every = set(range(experts))
    return all(set(row) == every for row in current.tolist())


def budget() -> int | None:
    """The moves that an engine's rebalance may make."""
    text = os.environ.get("MOEITY_MAX_MOVES", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"MOEITY_MAX_MOVES is {text!r}, not a whole number")
    return int(text) if text else None


def rebalance_experts(
    weight: Array,
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
    *,
    current: Array | None = None,
    max_moves: int | None = None,
) -> tuple[Array, Array, Array]:
    """Plans for the load `weight`, [layers, experts]; with `current`, by moving little from it.

    Returns each slot's expert, [layers, num_replicas]; each expert's slots, [layers, experts, most
    replicas] and padded with -1; and each expert's number of replicas. All are int64, on the CPU.
    They have the form of EPLB's results, but the map is our planner's and differs from EPLB's.
    """
    if max_moves is not None and current is None:
        raise ValueError("`max_moves` needs the `current` map to count from")
    table = place(weight, num_replicas, num_groups, num_nodes, num_gpus, current, max_moves)
    counts = np.stack([np.bincount(row) for row in table])
    slots = np.full((*counts.shape, counts.max()), -1, np.int64)
    for layer, row in enumerate(table):
        order = np.argsort(row, kind="stable")
        firsts = np.cumsum(counts[layer]) - counts[layer]
        slots[layer, row[order], np.arange(num_replicas) - firsts[row[order]]] = order
    convert = sys.modules["torch"].from_numpy if is_tensor(weight) else np.asarray
    return convert(table), convert(slots), convert(counts)
