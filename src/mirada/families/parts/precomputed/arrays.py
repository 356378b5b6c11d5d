"""From whatever a user sends as an array, to NumPy."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mirada.core.errors import RequestError
from mirada.media.tensors import MAX_AXES, Array, from_torch, read_tensor, tensor_from_base64

LARGEST_VALUE = 65504  # This is float16's largest. Anything beyond could overflow inside the model.


def as_arrays(value: Any, depth: int = 0) -> list[Array]:
    """One array, or several for a list whose members differ in shape."""
    if isinstance(value, str):
        return [tensor_from_base64(value)]
    if isinstance(value, bytes):
        return [read_tensor(value)]
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        return [np.asarray(value)]
    if hasattr(value, "detach"):
        return [from_torch(value)]
    if not isinstance(value, list | tuple) or depth >= MAX_AXES:
        raise RequestError(f"an array, a tensor, a list of numbers or base64 is needed, not a {type(value).__name__}")
    if all(isinstance(member, int | float) for member in value):
        return [np.asarray(value)]
    arrays = [array for member in value for array in as_arrays(member, depth + 1)]
    alike = len(arrays) == len(value) and len({(array.shape, array.dtype) for array in arrays}) == 1
    return [np.stack(arrays)] if alike else arrays


def joined_as_float32(name: str, arrays: list[Array]) -> Array:
    """A copy, which the user can no longer change, and whose values are known to be finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(np.concatenate(arrays, dtype=np.float32))
    # The comparison is false for NaN too.
    if values.size and not max(values.max(), -values.min()) <= LARGEST_VALUE:
        raise RequestError(f"{name} has values that are not finite, or beyond ±{LARGEST_VALUE}", name)
    return values


def split_by(values: Any, lengths: Sequence[int]) -> Iterator[Any]:
    """`values`, cut into consecutive slices."""
    start = 0
    for length in lengths:
        yield values[start : start + length]
        start += length
