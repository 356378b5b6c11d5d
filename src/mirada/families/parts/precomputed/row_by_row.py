"""NaViT's form: square patches row by row, or the projector's output, with grids that are runs of equal frames."""

import math

from mirada.core.media import Size, Unit
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.media.tensors import Array


def read_frames(
    geometry: PatchGeometry, output: EncoderOutput, fields: Fields, modality: str
) -> tuple[list[Size], list[Unit]]:
    """The size and the unit of each image or frame."""
    patch = geometry.patch
    grids = fields.grids(modality, patch.merge)
    # The data is read first, so that a grid cannot claim more frames than there are.
    patches = sum(math.prod(grid) for grid in grids)
    if fields.encoded:
        data = output.read(fields, patches // patch.merge**2)
    else:
        data = fields.data(patches, 3, patch.size, patch.size)
    sizes = []
    for frames, rows, columns in grids:
        sizes += [Size(columns * patch.size, rows * patch.size)] * frames
    units = _encoded_units(geometry, output, data, sizes) if fields.encoded else _pixel_units(geometry, data, sizes)
    return sizes, units


def _encoded_units(geometry: PatchGeometry, output: EncoderOutput, embeddings: Array, sizes: list[Size]) -> list[Unit]:
    """From [tokens, width], a unit for each frame."""
    units = []
    for rows in split_by(embeddings, [geometry.tokens(size) for size in sizes]):
        units += output.units(rows, 1)
    return units


def _pixel_units(geometry: PatchGeometry, patches: Array, sizes: list[Size]) -> list[Unit]:
    """From [patches, 3, side, side], a unit for each frame."""
    side = geometry.patch.size
    frames = split_by(patches, [math.prod(size) // side**2 for size in sizes])
    units = []
    for frame, size in zip(frames, sizes, strict=True):
        cut = frame.reshape(size.height // side, size.width // side, 3, side, side).transpose(0, 3, 1, 4, 2)
        units.append(Unit(cut.copy().reshape(1, size.height, size.width, 3), geometry.tokens(size)))
    return units
