"""Makes units of a user's embeddings, and of pixels that come as whole pictures."""

from dataclasses import dataclass

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.media import NO_PIXELS, Encoded, Unit
from mirada.families.parts.precomputed.fields import Fields
from mirada.media.tensors import Array


@dataclass(frozen=True)
class EncoderOutput:
    """The shape of a family's embeddings. A user gives their parts side by side."""

    width: int
    parts: int = 1

    def read(self, fields: Fields, tokens: int | None) -> Array:
        """[tokens, parts * width]"""
        return fields.data(tokens, self.parts * self.width)

    def units(self, embeddings: Array, count: int) -> list[Unit]:
        """Cuts [tokens, parts * width] into that many equal units."""
        units = []
        for rows in np.split(embeddings, count):
            # These are copies, so that a cached unit does not keep the whole item alive.
            first, *additions = (part.copy() for part in np.split(rows, self.parts, axis=1))
            units.append(Unit(NO_PIXELS, len(rows), encoded=Encoded(first, tuple(additions))))
        return units

    def units_of(self, embeddings: Array, tokens: int, name: str) -> list[Unit]:
        """Cuts [rows, parts * width] into units of that many tokens. `name` is the key that they came under."""
        check.that(len(embeddings) % tokens == 0, name, f"a multiple of {tokens} tokens long", len(embeddings))
        return self.units(embeddings, len(embeddings) // tokens)


def picture_unit(pixels: Array, tokens: int) -> Unit:
    """From [3, height, width]."""
    return Unit(pixels.transpose(1, 2, 0)[None].copy(), tokens)


def read_tiles(fields: Fields, output: EncoderOutput, side: int, tokens: int) -> list[Unit]:
    """From pixels [tiles, 3, side, side], or from embeddings with that many tokens for each tile."""
    if fields.encoded:
        return output.units_of(output.read(fields, None), tokens, fields.data_name)
    return [picture_unit(tile, tokens) for tile in fields.data(None, 3, side, side)]
