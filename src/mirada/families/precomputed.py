"""What shared code asks about media that a user has already processed or encoded."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.media import MediaPlan, Unit
from mirada.families.base import Layout, PrecomputedItem
from mirada.families.parts.precomputed.arrays import as_arrays
from mirada.media.tensors import Array

_LARGEST_NORMALISED = 32  # The processors' pixels stay within ±3, and raw ones reach 255.
_CHANNELS = (1, 2, 3, 4)


def is_precomputed(layout: Layout, data: Any) -> bool:
    """A float array is embeddings if it is as wide as they are, or if no picture has its shape."""
    if isinstance(data, Mapping):
        return True
    if layout.embeds:
        return False
    shape = tuple(getattr(data, "shape", ()))
    if len(shape) not in (2, 3) or "float" not in str(getattr(data, "dtype", "")):
        return False
    no_picture = len(shape) == 3 and shape[0] not in _CHANNELS and shape[2] not in _CHANNELS
    width = layout.decoder.width
    return no_picture or shape[-1] in (width, layout.output_parts * width)


def read_precomputed(layout: Layout, modality: str, data: Any) -> list[PrecomputedItem]:
    """One entry for each item that `data` describes. Anything but a dict is embeddings."""
    if isinstance(data, Mapping):
        items = layout.read_precomputed(modality, data)
    else:
        items = []
        for embeddings in _bare_embeddings(data):
            items += layout.read_precomputed(modality, {f"{modality}_embeds": embeddings})
    return [(_warned_if_raw(plan, units), units) for plan, units in items]


def _bare_embeddings(data: Any) -> Iterator[Array]:
    """[tokens, width] for each item."""
    wanted = "of shape [tokens, width] or [items, tokens, width]"
    for array in as_arrays(data):
        check.that(array.ndim in (2, 3) and array.size, "embeddings", wanted, list(array.shape))
        if array.ndim == 3:
            yield from array
        else:
            yield array


def _warned_if_raw(plan: MediaPlan, units: Sequence[Unit]) -> MediaPlan:
    if plan.type == "audio":
        return plan
    largest = max(unit.data.max(initial=0) for unit in units)
    if largest <= _LARGEST_NORMALISED:
        return plan
    warning = f"the pixel values reach {largest:g}, so they seem not to be normalised as the model's processor does it"
    return dataclasses.replace(plan, warnings=(*plan.warnings, warning))
