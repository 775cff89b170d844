"""Comparisons with an expected result. Each raises `Failure`, and none lets a NaN pass."""

import torch
from torch import Tensor

from .settings import Failure


def _rows(what: str, found: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    if found.numel() != expected.numel():
        raise Failure(f"{what} have shape {list(found.shape)}, not {list(expected.shape)}")
    return found.reshape(-1, expected.shape[-1]), expected.reshape(-1, expected.shape[-1])


def equal(what: str, found: Tensor, expected: Tensor) -> None:
    found, expected = _rows(what, found, expected)
    if found.dtype != expected.dtype or not torch.equal(found, expected):
        wrong = (found != expected).any(-1).nonzero()
        if len(wrong):
            raise Failure(f"{what} disagree in {len(wrong)} rows, first in row {int(wrong[0])}")


def close(what: str, found: Tensor, expected: Tensor, tolerance: float) -> None:
    """Bounds each row's error against the row's length, so that one wrong token shows."""
    found, expected = (rows.float() for rows in _rows(what, found, expected))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)
    wrong = (~(errors <= tolerance)).nonzero()
    if len(wrong):
        row = int(wrong[0])
        raise Failure(
            f"{what} disagree in {len(wrong)} rows, first in row {row}, "
            f"by {float(errors[row]):.2g} where {tolerance:g} is allowed"
        )
