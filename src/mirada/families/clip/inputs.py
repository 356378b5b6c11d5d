"""Makes a picture the one square that the tower has positions for."""

from dataclasses import dataclass
from typing import Self

from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.core.media import Size
from mirada.families.parts.vision.pixels import read_resampling
from mirada.media.image.item import Picture

# Of a picture that is longer than this many squares, only the middle is resized: the whole could take gigabytes.
_LONGEST_STRIP = 16


@dataclass(frozen=True)
class SquareCrop:
    """It resizes to `size`, or else to a `shortest` edge, and cuts out the middle square."""

    side: int
    size: Size | None
    shortest: int
    resampling: Resampling

    @classmethod
    def read(cls, processor: Config, side: int) -> Self:
        processor.require(processor.flag("do_resize", True), "do_resize", "true")
        processor.require(not processor.flag("use_square_size", False), "use_square_size", "false")
        size = None
        shortest = 0
        if not isinstance(processor.get("size"), dict):
            shortest = processor.count("size")
        elif "shortest_edge" in processor.section("size"):
            edges = processor.section("size")
            edges.require("longest_edge" not in edges, "longest_edge", "absent")
            shortest = edges.count("shortest_edge")
        else:
            size = _read_size(processor, "size")
        square = f"the model's {side}x{side}"
        if processor.flag("do_center_crop", False):
            processor.require(_read_size(processor, "crop_size") == (side, side), "crop_size", square)
            processor.require((min(size) if size else shortest) >= side, "size", f"at least {square}")
        else:
            processor.require(size == (side, side), "size", square)
        return cls(side, size, shortest, read_resampling(processor, Resampling.BICUBIC))

    def __call__(self, picture: Picture) -> Picture:
        side = self.side
        size = self.size or Size(*(int(self.shortest * length / min(picture.size)) for length in picture.size))
        left = (size.width - side) // 2
        top = (size.height - side) // 2
        if max(size) <= _LONGEST_STRIP * side:
            return picture.resize(size, self.resampling).crop((left, top, left + side, top + side))
        middle = (
            left * picture.width / size.width,
            top * picture.height / size.height,
            (left + side) * picture.width / size.width,
            (top + side) * picture.height / size.height,
        )
        return picture.resize((side, side), self.resampling, middle)


def _read_size(processor: Config, key: str) -> Size:
    """One number stands for a square."""
    if isinstance(processor.get(key), dict):
        sides = processor.section(key)
        return Size(sides.count("width"), sides.count("height"))
    return Size(processor.count(key), processor.count(key))
