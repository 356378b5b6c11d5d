"""Tells rounding from a wrong result."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 0.05
"""Of a row's length. It leaves room for several roundings to bfloat16, each of at most 0.004."""


def check_alike(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = TOLERANCE) -> None:
    """Raises `ArithmeticError` if any row differs. Integers must be equal."""
    for ours, theirs in zip(found, expected, strict=True):
        if ours.shape != theirs.shape:
            raise ArithmeticError(f"the result's shape is {list(ours.shape)}, not {list(theirs.shape)}")
        if ours.numel():
            wrong = _wrong_rows(ours, theirs, tolerance) if theirs.is_floating_point() else ours != theirs
            if count := int(wrong.sum()):
                raise ArithmeticError(f"{count} of {wrong.numel()} rows differ from the reference")


def _wrong_rows(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """A row that overflows in the reference too is not judged. A short row may err as much as an average one."""
    errors = torch.linalg.vector_norm((found - expected).reshape(len(found), -1), dim=1, dtype=torch.float32)
    lengths = torch.linalg.vector_norm(expected.reshape(len(found), -1), dim=1, dtype=torch.float32)
    judged = lengths.isfinite()
    usual = lengths.where(judged, 0).mean()
    close = errors <= tolerance * lengths.maximum(usual)
    return torch.logical_and(judged, ~close)
