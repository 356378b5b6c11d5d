"""NVILA-Lite cuts a prompt's only image into tiles. Each of several images is one tile, and so is a frame."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit, VideoProbe
from mirada.families.base import BREAK, Layout
from mirada.families.clip.config import read_siglip_tower
from mirada.families.frames import FrameOptions, choose_frames
from mirada.families.pixels import read_patch, read_resampling
from mirada.families.qwen2 import config as qwen2
from mirada.families.qwen2_vl.inputs import pick_evenly
from mirada.media.image import Picture
from mirada.media.resizing import resized

IMAGE, VIDEO = "<image>", "<vila/video>"
FOLD = 3  # a square of this many patches a side becomes a token
TILES, MOST_TILES = 12, 256


@dataclass(frozen=True)
class Options:
    frames: FrameOptions
    max_tiles: int | None = None
    """Besides the whole view. If it is given, it holds for several images too."""
    alone: bool = True


@dataclass(frozen=True, kw_only=True)
class TilePlan(MediaPlan):
    tiled: bool = False
    """Whether it went the way of tiles, even if it came to one."""


class VilaLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE, VIDEO)
    precomputed = "mirada.families.vila.precomputed:VilaPrecomputed"

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = checkpoint.processor("image_processor", "preprocessor_config.json")
        text, vision = map(checkpoint.config.section, ("text_config", "vision_config"))
        for section, kind in ((text, "qwen2"), (vision, "siglip_vision_model")):
            section.require(section.get("model_type", kind) == kind, "model_type", kind)
        self.decoder = qwen2.read_decoder(text)
        patch = read_patch(processor, vision.count("patch_size", 16), 1, [0.5] * 3, [0.5] * 3)
        tower = read_siglip_tower(vision, patch)
        vision.require(tower.layers > 1, "num_hidden_layers", "at least 2, as the last layer is not used")
        self.vision = dataclasses.replace(tower, layers=tower.layers - 1)
        self.tile, size = vision.count("image_size", 224), processor.section("size")
        vision.require(self.tile >= patch.size, "image_size", "at least patch_size")
        for key in ("height", "width"):
            size.require(size.count(key, self.tile) == self.tile, key, f"the tower's {self.tile}")
        self.side = self.tile // patch.size
        self.tile_tokens = len(range(0, self.side, FOLD)) ** 2
        self._filter = read_resampling(processor, Resampling.BICUBIC)
        self.default_options = Options(FrameOptions(fps=2, min_frames=1, max_frames=256, num_frames=8))

    def override(self, options: Options, given: Mapping[str, Any]) -> Options:
        check.names("processor option", given, ("max_tiles", *FrameOptions.NAMES))
        check.integer("max_tiles", given.get("max_tiles", 1), 1, MOST_TILES)
        return Options(options.frames.override(given), given.get("max_tiles", options.max_tiles), options.alone)

    def among(self, options: Options, modalities: Sequence[str]) -> Options:
        return dataclasses.replace(options, alone=modalities.count("image") == 1)

    def low_detail(self, options: Options) -> Options:
        return dataclasses.replace(options, max_tiles=1)

    def shrunk(self, plan: TilePlan, share: float) -> Mapping[str, Any]:
        count = max(1, int(plan.units * share))
        return {"num_frames": count, "do_sample_frames": True} if plan.type == "video" else {"max_tiles": count}

    def plan_image(self, probe: ImageProbe, options: Options) -> TilePlan:
        most = options.max_tiles or (TILES if options.alone else 1)
        columns, rows = self._grid(probe.size, most)
        units = columns * rows + (columns * rows > 1)
        return TilePlan(
            type="image",
            tokens=units * self.tile_tokens,
            source_size=probe.size,
            size=Size(columns * self.tile, rows * self.tile),
            units=units,
            warnings=probe.warnings,
            tiled=options.alone or most > 1,
        )

    def _grid(self, size: Size, most: int) -> tuple[int, int]:
        """The columns and rows nearest in shape. Of equals, the largest that the picture fills more than half of."""
        grids = [(columns, rows) for columns in range(1, most + 1) for rows in range(1, most // columns + 1)]
        errors = {grid: abs(size.width / size.height - grid[0] / grid[1]) for grid in grids}
        least = min(errors.values())
        first, *larger = sorted((grid for grid in grids if errors[grid] == least), key=lambda grid: grid[0] * grid[1])
        filled = [grid for grid in larger if 2 * size.width * size.height > grid[0] * grid[1] * self.tile**2]
        return [first, *filled][-1]

    def plan_video(self, probe: VideoProbe, options: Options) -> TilePlan:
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
        return (self.placeholders[plan.type] * self.tile_tokens + "\n" + BREAK + "\n" * plan.tiled) * plan.units

    def units(self, pictures: Iterable[Picture], plan: TilePlan) -> Iterator[Unit]:
        if plan.tiled:
            views: Iterable[Any] = (view for picture in pictures for view in self._tiles(picture, plan))
        else:
            views = resized(pictures, plan.size, self._filter, plan.units)
        return (Unit(np.asarray(view)[None], self.tile_tokens) for view in views)

    def _tiles(self, picture: Picture, plan: TilePlan) -> Iterator[Picture]:
        """Row by row, then the whole view. The reference does not use the processor's filter for these."""
        tile, large = self.tile, picture.resize(plan.size, Resampling.BICUBIC)
        for top, left in itertools.product(range(0, large.height, tile), range(0, large.width, tile)):
            yield large.crop((left, top, left + tile, top + tile))
        if plan.units > 1:
            yield picture.resize((tile, tile), Resampling.BICUBIC)
