import numpy as np
import pytest
import torch
from moeity import Placement, Planner, rebalance_experts


def loads():
    """Eight layers of 64 experts, before and after a drift."""
    before = torch.randn(8, 64).mul(0.7).exp().mul(1000).round()
    return before, (before * torch.randn(8, 64).mul(0.15).exp()).round()


def moved(old, new, ranks):
    pairs = zip(
        old.reshape(-1, old.shape[1] // ranks).tolist(),
        new.reshape(-1, old.shape[1] // ranks).tolist(),
        strict=True,
    )
    return sum(len(set(after) - set(before)) for before, after in pairs)


def test_rebalance_experts_has_eplbs_tables_and_keeps_groups_on_nodes():
    load, _ = loads()
    experts, slots, counts = rebalance_experts(load, 72, 4, 2, 8)
    assert {experts.dtype, slots.dtype, counts.dtype} == {torch.int64}
    assert slots.shape == (8, 64, counts.max())
    for layer in range(8):
        for expert in range(64):
            own = (experts[layer] == expert).nonzero().flatten().tolist()
            assert slots[layer, expert].tolist() == own + [-1] * (slots.shape[2] - len(own))
            assert counts[layer, expert] == len(own) > 0
        first, second = (set(node.tolist()) for node in (experts[layer] // 16).chunk(2))
        assert len(first) == len(second) == 2
    assert np.array_equal(rebalance_experts(load.numpy().astype(np.int64), 72, 4, 2, 8)[0], experts)


def test_from_the_current_map_few_experts_move_and_a_budget_holds():
    before, after = loads()
    old = rebalance_experts(before, 72, 1, 1, 8)[0]
    new, tight = (
        rebalance_experts(after, 72, 1, 1, 8, current=old, max_moves=most)[0] for most in (None, 6)
    )
    stale, spent, repaired = (
        Planner(8, 72).imbalance(after, Placement(it, 64, 8)) for it in (old, tight, new)
    )
    assert repaired < spent < stale and repaired < 1.03
    assert moved(old, tight, 8) <= 6 < moved(old, new, 8) < 0.2 * old.numel()


def test_bad_loads_and_maps_are_refused():
    for cause, load, options in [
        ("negative|-1", [[1, -1]], {}),
        ("NaN|finite", [[1, float("nan")]], {}),
        ("`load` is not a table", [[1, 2], [3]], {}),
        ("`load` has shape", [1, 2], {}),
        ("too few", [[1] * 5], {}),
        ("lacks expert 1", [[1, 2]], {"current": [[0] * 4]}),
        ("has -1", [[1, 2]], {"current": [[0, 1, -1, 0]]}),
        ("needs the `current`", [[1, 2]], {"max_moves": 1}),
    ]:
        with pytest.raises(ValueError, match=cause):
            rebalance_experts(load, 4, 1, 1, 2, **options)
