"""The records that describe a media item, from its probe to the units that the encoder computes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from mirada.core.adapters import AdapterHalf
from mirada.core.utils.cores import content_digest

Pixels = npt.NDArray[np.uint8]
Samples = npt.NDArray[np.float32]
"""One channel, in the scale of ±1."""


class Size(NamedTuple):
    width: int
    height: int


NO_SIZE = Size(0, 0)

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)


@dataclass(frozen=True)
class ImageProbe:
    size: Size
    """After turning the picture upright."""
    warnings: tuple[str, ...] = ()
    page: int | None = None


@dataclass(frozen=True)
class AudioProbe:
    samples: int
    """Counted, at `rate`. There is at least one."""
    rate: int
    """The model's."""
    warnings: tuple[str, ...] = ()


Question = Callable[[Iterator[Any]], Sequence[bool]]
"""Says yes or no of each of some pictures. It is a frozen dataclass, so that equal ones share their answers."""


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
    given: bool = False
    """Whether the frames came one by one, not in a file."""
    has_sound: bool = False
    """Whether its file has a track of sound, asked for or not."""
    sound: AudioProbe | None = None
    """If it was asked for and the clip has any. It starts at time 0 of the frames' clock."""
    ask: Callable[[Sequence[float], Question], Sequence[bool]] | None = None
    """For a plan that depends on pixels: puts a question to the frames at those times, and remembers the answer.
    None where there are no frames, as when the largest possible item is planned."""


@dataclass(frozen=True, kw_only=True)
class MediaPlan:
    """All that is decided about an item before its pixels are processed. A family may add fields."""

    type: str
    tokens: int
    """Rows of encoder output. Markers and labels around them count as text."""
    source_size: Size = NO_SIZE
    size: Size = NO_SIZE
    units: int
    warnings: tuple[str, ...] = ()
    box_scale: Size | None = None
    """Where the family has boxes: the width and height that their coordinates run over."""
    timestamps: tuple[float, ...] | None = None
    """When each frame that the model sees appears in the clip, in seconds."""
    temporal_factor: float | None = None
    """Where the family scales time: how far the time position moves from one unit to the next."""
    sound: range | None = None
    """Which samples the model hears, at its own rate. For a video, only if its sound is used."""
    duration: float | None = None
    """The length of those, in seconds."""
    page: int | None = None
    """Its number in a document, from 1."""

    @property
    def first_unit_tokens(self) -> int:
        return self.tokens // self.units

    @property
    def resizes(self) -> tuple[Size, ...]:
        """The sizes that a picture is brought to, one after another."""
        return (self.size,)

    def report(self) -> dict[str, Any]:
        """The public fields that apply to this item, as JSON values."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(MediaPlan)}
        shown = {name: v for name, v in values.items() if name != "sound" and v is not None and v != NO_SIZE}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in shown.items()}


@dataclass(frozen=True, eq=False)
class Encoded:
    """The named parts of the encoder's output, each with a row for every token.

    They are tensors on the device, or float32 arrays where they come from a user or from disk.
    """

    embeddings: Any
    """[tokens, width]"""
    additions: tuple[Any, ...] = ()
    """[tokens, width] each: added to the tokens' state after the decoder's first, second, ... layer."""

    @property
    def parts(self) -> tuple[Any, ...]:
        return self.embeddings, *self.additions

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


UnitModality = Literal["image", "audio", "text"]
"""Which of a model's encoders reads a unit. The frames of a video count as images."""
_UNIT_AXES: dict[UnitModality, int] = {"image": 4, "audio": 2, "text": 1}


@dataclass(frozen=True, eq=False)
class Unit:
    """The smallest piece of an item that the encoder computes on its own."""

    data: npt.NDArray[Any]
    """[frames, height, width, 3]: bytes, which are normalised on the device, or float32 that already is.
    For sound, [frames, bands] of float32. For a text that is embedded, [tokens] ids."""
    tokens: int
    """The rows of its output, except in an embedding model, which makes one row of them."""
    salt: str | None = None
    encoded: Encoded | None = None
    """Its output, where that is already known. Holding it here pins it, so `data` may then be NO_PIXELS."""
    known_key: bytes | None = None
    modality: UnitModality = "image"
    """What `data` holds. A unit that carries only its output has no need to say."""
    adapter: AdapterHalf | None = None
    """What it is encoded with. If there is one, `known_key` covers it."""

    def __post_init__(self) -> None:
        if self.data.size and self.data.ndim != _UNIT_AXES[self.modality]:
            raise ValueError(f"a unit of modality {self.modality!r} cannot have data of shape {self.data.shape}")

    @functools.cached_property
    def key(self) -> bytes:
        """Equal keys give equal encoder output, on the same weights."""
        return self.known_key or self.digest(in_parts=False)

    def digest(self, in_parts: bool) -> bytes:
        arrays = self.encoded.parts if self.encoded else (self.data,)
        description = [(array.shape, array.dtype.str) for array in arrays], self.tokens, self.salt
        return content_digest(description, [np.ascontiguousarray(array).data for array in arrays], in_parts)

    @property
    def adapter_key(self) -> bytes:
        return self.adapter.key if self.adapter else b""

    @property
    def is_text(self) -> bool:
        return self.modality == "text"

    @property
    def is_sound(self) -> bool:
        return self.modality == "audio"

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (self.encoded.nbytes if self.encoded else 0)


NO_PIXELS: Pixels = np.empty((0, 0, 0, 3), np.uint8)


class Placement(NamedTuple):
    """Rows [offset, offset + length) of a unit's output stand at tokens [start, start + length)."""

    start: int
    length: int
    unit: Unit
    offset: int = 0

    @property
    def end(self) -> int:
        return self.start + self.length
