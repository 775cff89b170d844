"""Rows that are quantised already arrive with their types and their bytes."""

import numpy as np
import pytest
import torch
from conftest import SPEC, on_each, routed, threads
from moeity import Moe

TYPES = [
    (torch.float8_e4m3fn, 16, torch.float32),
    (torch.float8_e4m3fnuz, 16, torch.float32),
    (torch.float8_e5m2, 16, torch.float8_e8m0fnu),
    (torch.float4_e2m1fn_x2, 8, torch.float8_e8m0fnu),
    (torch.float4_e2m1fn_x2, 8, torch.float8_e4m3fn),
]


def noise(dtype, columns):
    return torch.randint(256, (18, columns * dtype.itemsize), dtype=torch.uint8).view(dtype)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize(("row_type", "columns", "scale_type"), TYPES, ids=str)
@pytest.mark.parametrize("form", ["row_major", "column_major", "by_token", "function"])
def test_types_and_bytes_arrive_unchanged(low_latency, row_type, columns, scale_type, form):
    spec, exchanges = threads(
        low_latency=low_latency,
        payload=(row_type, columns),
        scales=(scale_type, 3),
        scale_layout="column_major" if form == "column_major" else "row_major",
        by_token=form == "by_token",
    )
    rows, scales, (_, ids, scores) = noise(row_type, columns), noise(scale_type, 3), routed(18)

    def step(exchange):
        own, ours = spec.experts_of(exchange.rank), slice(9 * exchange.rank, 9 * exchange.rank + 9)
        if form == "by_token":
            order = torch.isin(ids, torch.tensor(own)).any(1).nonzero()[:, 0]
        else:
            order = torch.cat([(ids == expert).nonzero()[:, 0] for expert in own])

        def experts(batch):
            assert (batch.input.dtype, batch.scales.dtype) == (row_type, scale_type)
            found = batch.scales.T if form == "column_major" else batch.scales
            assert torch.equal(as_bytes(batch.input)[: len(order)], as_bytes(rows)[order])
            assert torch.equal(as_bytes(found)[: len(order)], as_bytes(scales)[order])
            sums = batch.weights.sum(1, keepdim=True) if form == "by_token" else 1
            return torch.ones_like(batch.output) * sums

        tokens = rows[ours], ids[ours], scores[ours]
        if form == "function":
            return exchange.forward(*tokens, experts, scales=scales[ours])
        batch, handle = exchange.dispatch(*tokens, scales=scales[ours])
        return exchange.combine(experts(batch), handle)

    expected = ((ids >= 0) * scores).sum(1, keepdim=True).expand(18, 16)
    assert torch.equal(torch.cat(on_each(step, exchanges)), expected)


def test_a_type_of_the_same_size_is_no_substitute():
    fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    (exchange,), (_, *routes) = threads(1, payload=(fp4, 8), scales=(e8m0, 1))[1], routed(18)
    rows, scales = noise(fp4, 8), noise(e8m0, 1)
    with pytest.raises(TypeError, match="`hidden` has type torch.uint8, but the spec has float4"):
        exchange.dispatch(as_bytes(rows), *routes, scales=scales)
    with pytest.raises(TypeError, match="`scales` has type torch.float8_e5m2, but the spec has"):
        exchange.dispatch(rows, *routes, scales=scales.view(torch.float8_e5m2))
    with pytest.raises(ValueError, match="`scales` must be given"):
        exchange.dispatch(rows, *routes)
    with pytest.raises(TypeError, match="`mask` has type torch.float8_e8m0fnu, which moeity does"):
        Moe(SPEC).route(torch.ones(18, 8), mask=scales[:, 0])
    batch, _ = exchange.dispatch(rows[:0], *(it[:0] for it in routes), scales=scales[:0])
    assert batch.input.dtype == fp4 and not batch.counts.any()


def test_numpy_carries_bytes_and_is_refused_a_batch_that_it_has_no_type_for():
    hidden, ids, scores = (it.numpy() for it in routed(18))
    rows = noise(torch.uint8, 8).numpy()
    batch, _ = threads(1, payload=(np.uint8, 8))[1][0].dispatch(rows, ids * 0, scores)
    assert np.array_equal(batch.input[:36], rows.repeat(2, 0))
    with pytest.raises(TypeError, match="PyTorch tensor, since the batch has float8_e4m3fn"):
        threads(1, quantize="float8_e4m3fn")[1][0].dispatch(hidden, ids, scores)


@pytest.mark.parametrize(
    ("options", "kind", "reason"),
    [
        ({"payload": (torch.float64, 8)}, TypeError, "`payload` is float64"),
        ({"payload": ("uint8", 0)}, ValueError, "payload columns"),
        ({"quantize": torch.float8_e5m2}, TypeError, "`quantize` is float8_e5m2"),
        ({"quantize": "float8_e4m3fn", "scales": ("uint8", 1)}, ValueError, "`quantize` is for"),
        ({"scales": ("uint8", 1), "scale_layout": "ue8m0_row_major"}, ValueError, "`scale_layout`"),
    ],
)
def test_a_spec_that_cannot_be_carried_is_refused(options, kind, reason):
    with pytest.raises(kind, match=reason):
        threads(**options)
