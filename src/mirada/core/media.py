"""The records that describe a media item, from its probe to the units that the encoder computes."""

import dataclasses
import functools
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Pixels = npt.NDArray[np.uint8]


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class ImageProbe:
    size: Size
    """After turning the picture upright."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class MediaPlan:
    """All that is decided about an item before its pixels are touched. A family may add fields."""

    type: str
    tokens: int
    """Rows of encoder output. Markers and labels around them count as text."""
    source_size: Size
    size: Size
    units: int
    warnings: tuple[str, ...] = ()

    def report(self) -> dict[str, Any]:
        """The public fields that apply to this item, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(MediaPlan)}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items() if v is not None}


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest piece of an item that the encoder computes on its own."""

    data: Pixels
    """[frames, height, width, 3]. Pixels stay bytes until they reach the device."""
    tokens: int
    salt: str | None = None

    @functools.cached_property
    def key(self) -> bytes:
        """Equal keys give equal encoder output, within one engine."""
        digest = hashlib.sha256(repr((self.data.shape, self.data.dtype.str, self.tokens, self.salt)).encode())
        digest.update(np.ascontiguousarray(self.data).data)
        return digest.digest()


class Placement(NamedTuple):
    """Rows [offset, offset + length) of a unit's output stand at tokens [start, start + length)."""

    start: int
    length: int
    unit: Unit
    offset: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length
