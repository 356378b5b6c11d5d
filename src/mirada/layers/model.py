"""What the runner needs of a family's model."""

from collections.abc import Generator, Sequence

from mirada.core.media import Encoded, Unit
from mirada.layers.decoder import Decoder
from mirada.layers.vision import VisionTower

Encoding = Generator[None, None, Encoded]
"""Yields between layers, so that other requests get a turn and this one can be dropped."""


class Model:
    """A family's subclass is made from a `Loader` and the config that its layout has read."""

    decoder: Decoder

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The units' tokens, in order. A unit's output must not depend on the units beside it."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")


def towers_of(model: Model) -> list[VisionTower]:
    """Those that it holds as attributes. Any other is neither captured nor compiled."""
    return [part for part in vars(model).values() if isinstance(part, VisionTower)]
