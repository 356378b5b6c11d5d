"""NVILA-Lite cuts a prompt's only image into tiles. Each of several images is one tile, and so is a frame."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.families.base import BREAK, Layout, PrecomputedItem
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.units import EncoderOutput, read_tiles
from mirada.families.parts.video.frames import FrameOptions, choose_frames
from mirada.families.parts.video.pickers import pick_evenly
from mirada.families.parts.vision.pixels import crop_tiles, image_processor, read_resampling
from mirada.families.vila.config import read_decoder, read_tile, read_vision
from mirada.media.image.item import Picture
from mirada.media.image.resizing import resized

IMAGE = "<image>"
VIDEO = "<vila/video>"
FOLD = 3  # A square of this many patches a side becomes a token.
USUAL_TILES = 12
MOST_TILES = 256


@dataclass(frozen=True)
class VilaOptions:
    frames: FrameOptions
    max_tiles: int | None = None
    """Besides the whole view. If it is given, it holds for several images too."""
    alone: bool = True
    """Whether the prompt has just one image."""


@dataclass(frozen=True, kw_only=True)
class TilePlan(MediaPlan):
    tiled: bool = False
    """Whether it went the way of tiles, even if it came to one."""


class VilaLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE, VIDEO)

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = image_processor(checkpoint)
        vision = checkpoint.config.section("vision_config")
        self.decoder = read_decoder(checkpoint.config.section("text_config"))
        self.vision = read_vision(vision, processor)
        self.tile = read_tile(vision, processor, self.vision.patch.size)
        self.side = self.tile // self.vision.patch.size
        """The side of a tile, in patches."""
        self.tile_tokens = math.ceil(self.side / FOLD) ** 2
        self._resampling = read_resampling(processor, Resampling.BICUBIC)
        self.default_options = VilaOptions(FrameOptions(fps=2, min_frames=1, max_frames=256, num_frames=8))

    def override(self, options: VilaOptions, given: Mapping[str, Any]) -> VilaOptions:
        check.names("processor option", given, ("max_tiles", *FrameOptions.NAMES))
        if "max_tiles" in given:
            check.integer("max_tiles", given["max_tiles"], 1, MOST_TILES)
        max_tiles = given.get("max_tiles", options.max_tiles)
        return dataclasses.replace(options, frames=options.frames.override(given), max_tiles=max_tiles)

    def among(self, options: VilaOptions, modalities: Sequence[str]) -> VilaOptions:
        return dataclasses.replace(options, alone=modalities.count("image") == 1)

    def low_detail(self, options: VilaOptions) -> VilaOptions:
        return dataclasses.replace(options, max_tiles=1)

    def shrunk(self, plan: TilePlan, share: float) -> Mapping[str, Any]:
        count = max(1, int(plan.units * share))
        return {"num_frames": count, "do_sample_frames": True} if plan.type == "video" else {"max_tiles": count}

    def plan_image(self, probe: ImageProbe, options: VilaOptions) -> TilePlan:
        most = options.max_tiles or (USUAL_TILES if options.alone else 1)
        columns, rows = _nearest_grid(probe.size, self.tile, most)
        tiles = columns * rows
        units = tiles + 1 if tiles > 1 else 1
        return TilePlan(
            type="image",
            tokens=units * self.tile_tokens,
            source_size=probe.size,
            size=Size(columns * self.tile, rows * self.tile),
            units=units,
            warnings=probe.warnings,
            tiled=options.alone or most > 1,
        )

    def plan_video(self, probe: VideoProbe, options: VilaOptions) -> TilePlan:
        frames = choose_frames(probe, options.frames, pick_evenly)
        return TilePlan(
            type="video",
            tokens=len(frames.times) * self.tile_tokens,
            source_size=probe.size,
            size=Size(self.tile, self.tile),
            units=len(frames.times),
            warnings=frames.warnings,
            timestamps=frames.times,
        )

    def expand(self, plan: TilePlan) -> str:
        """In training, the encoder added a line end of its own to each tile, and tiling wrote another as text."""
        unit = self.placeholders[plan.type] * self.tile_tokens + "\n" + BREAK
        if plan.tiled:
            unit += "\n"
        return unit * plan.units

    def units(self, pictures: Iterable[Picture], plan: TilePlan) -> Iterator[Unit]:
        if not plan.tiled:
            for pixels in resized(pictures, plan.size, self._resampling, plan.units):
                yield Unit(pixels[None], self.tile_tokens)
            return
        for picture in pictures:
            # The reference does not use the processor's filter for tiles, nor for the whole view after them.
            views = crop_tiles(picture.resize(plan.size, Resampling.BICUBIC), self.tile)
            if plan.units > 1:
                views.append(picture.resize((self.tile, self.tile), Resampling.BICUBIC))
            for view in views:
                yield Unit(np.asarray(view)[None], self.tile_tokens)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        """Without counts, the tiles are those of a prompt's only image, or of one video."""
        name = "num_frames" if modality == "video" else "num_patches"
        fields = Fields(given, modality, (name,))
        tiles = read_tiles(fields, EncoderOutput(self.decoder.width), self.tile, self.tile_tokens)
        alone = name not in fields
        counts = [len(tiles)] if alone else fields.integers(name, 1)
        check.that(sum(counts) == len(tiles), name, f"counts that add up to the {len(tiles)} tiles", counts)
        items: list[PrecomputedItem] = []
        for units in split_by(tiles, counts):
            tiled = modality == "image" and (alone or len(units) > 1)
            plan = TilePlan(type=modality, tokens=len(units) * self.tile_tokens, units=len(units), tiled=tiled)
            items.append((plan, units))
        return items


def _nearest_grid(size: Size, tile: int, most: int) -> tuple[int, int]:
    """The columns and rows nearest in shape. Of equals, the largest that the picture fills more than half of."""
    errors = {}
    for columns in range(1, most + 1):
        for rows in range(1, most // columns + 1):
            errors[columns, rows] = abs(size.width / size.height - columns / rows)
    least = min(errors.values())
    smallest, *larger = sorted((grid for grid, error in errors.items() if error == least), key=math.prod)
    filled = [grid for grid in larger if 2 * math.prod(size) > math.prod(grid) * tile**2]
    return filled[-1] if filled else smallest
