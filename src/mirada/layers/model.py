"""What the runner needs of a family's model."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mirada.core.media import Encoded, Unit
from mirada.layers.decoder import Decoder

Encoding = Generator[None, None, Encoded]
"""Yields between layers, so that other requests get a turn and this one can be dropped."""


@dataclass(frozen=True)
class VideoAsImages:
    """The message that stands for a video where the reference takes none: each frame an image, after a label."""

    label: Callable[[float], str]
    """From the frame's time in seconds."""
    options: Mapping[str, Any]
    """The processor's."""


class Model:
    """A family's subclass is made from a `Loader` and the config that its layout has read."""

    decoder: Decoder
    video_as_images: ClassVar[VideoAsImages | None] = None
    """Only `mirada verify` reads it."""

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The units' tokens, in order. A unit's output must not depend on the units beside it."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")
