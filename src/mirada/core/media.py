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


@dataclass(frozen=True, eq=False)
class VideoProbe:
    size: Size
    """After turning the frames upright."""
    times: npt.NDArray[np.float64]
    """When each frame appears, in seconds, rising. A file's first frame is at 0."""
    duration: float
    """Of the whole clip, from time 0. For frames at a constant rate, their number over that rate."""
    sampled: bool | None = False
    """Whether the frames have already been picked from the clip; None if their metadata does not say."""
    warnings: tuple[str, ...] = ()
    start: float = 0
    """The first frame's time, for frames that are cut from a clip of unknown length."""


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
    timestamps: tuple[float, ...] | None = None
    """When each frame that the model sees appears in the clip, in seconds."""
    temporal_factor: float | None = None
    """Where the family scales time: how far the time position moves from one unit to the next."""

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
