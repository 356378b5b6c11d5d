"""What the runner needs of a family's model."""

from collections.abc import Generator, Mapping, Sequence

from mirada.core.adapters import AdapterTarget
from mirada.core.media import Encoded, Unit
from mirada.layers.adapters.slots import AdapterSlots
from mirada.layers.decoder import Decoder

Encoding = Generator[None, None, Encoded]
"""Yields between layers, so that other requests get a turn and this one can be dropped."""


class Model:
    """A family's subclass is made from a `Loader` and its `Layout`."""

    decoder: Decoder
    """An embedding model has none."""
    encoder_adapters: AdapterSlots | None = None
    adapter_targets: Mapping[str, AdapterTarget] = {}
    """`load_model` sets these two, if adapters are enabled."""

    def rows_of(self, unit: Unit) -> int:
        """How many rows the unit has in the output of `encode`."""
        return unit.tokens

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """The units' tokens, in order. A unit's output must not depend on the units beside it."""
        raise NotImplementedError(f"{type(self).__name__} has no encoder")
