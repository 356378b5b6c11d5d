"""An image becomes a grid of tiles and one more tile that shows it whole. A video is timed frames, a tile each."""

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
from mirada.families.base import Layout, PlainPlaceholder, VideoAsImages
from mirada.families.frames import FrameOptions, choose_frames
from mirada.families.pixels import read_resampling
from mirada.families.smolvlm.config import read_decoder, read_vision
from mirada.media.image import Picture

IMAGE, VIDEO, FENCE, WHOLE = "<image>", PlainPlaceholder("<video>"), "<fake_token_around_image>", "<global-img>"
LONGEST_EDGE = 4096  # the reference's own limit


@dataclass(frozen=True)
class Options:
    longest_edge: int
    do_resize: bool
    do_image_splitting: bool
    frames: FrameOptions


@dataclass(frozen=True, kw_only=True)
class TilePlan(MediaPlan):
    scaled: Size
    """The reference resizes twice, first to this size, and the pixels show it."""
    rows: int
    columns: int
    """Both 0 where the whole view is the only tile."""


class SmolVlmLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE,)
    markers = (FENCE, WHOLE, *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)))
    precomputed = "mirada.families.smolvlm.precomputed:SmolVlmPrecomputed"
    video_as_images = VideoAsImages(
        lambda seconds: "\nFrame from {:02}:{:02}:".format(*divmod(int(round(seconds, 3)), 60)),
        {"do_image_splitting": False},
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = checkpoint.processor("image_processor", "preprocessor_config.json")
        self.decoder = read_decoder(checkpoint.config)
        self.vision = read_vision(checkpoint.config, processor)
        tower = checkpoint.config.section("vision_config")
        self.tile = tower.count("image_size", 224)
        tower.require(self.tile >= self.vision.patch.size, "image_size", "at least patch_size")
        self.side = self.tile // self.vision.patch.size
        merge = self.vision.patch.merge
        checkpoint.config.require(self.side % merge == 0, "scale_factor", f"a divisor of {self.side}")
        tiles = processor.section("max_image_size")
        tiles.require(tiles.count("longest_edge", self.tile) == self.tile, "longest_edge", f"the tower's {self.tile}")
        self._tile_tokens = (self.side // merge) ** 2
        self._filter = read_resampling(processor, Resampling.LANCZOS)
        self.default_options = Options(
            longest_edge=processor.section("size").count("longest_edge", 4 * self.tile),
            do_resize=processor.flag("do_resize", True),
            do_image_splitting=processor.flag("do_image_splitting", True),
            frames=FrameOptions(fps=1, min_frames=1, max_frames=64),
        )

    def override(self, options: Options, given: Mapping[str, Any]) -> Options:
        flags = ("do_resize", "do_image_splitting")
        check.names("processor option", given, ("size", "max_image_size", *flags, *FrameOptions.NAMES))
        tile = {"longest_edge": self.tile}
        stated = given.get("max_image_size", tile)
        check.that(isinstance(stated, dict) and stated == tile, "max_image_size", f"the model's tile, {tile}", stated)
        changes = {name: given[name] for name in flags if name in given}
        for name, value in changes.items():
            check.flag(name, value)
        size = given.get("size", {"longest_edge": options.longest_edge})
        check.that(isinstance(size, dict) and set(size) == {"longest_edge"}, "size", "{'longest_edge': N}", size)
        check.integer("size.longest_edge", size["longest_edge"], 1, 2**31)
        return dataclasses.replace(options, frames=options.frames.override(given), **size, **changes)

    def low_detail(self, options: Options) -> Options:
        return dataclasses.replace(options, do_image_splitting=False)

    def shrunk(self, plan: TilePlan, share: float) -> Mapping[str, Any]:
        if plan.type == "video":  # a frame is one tile at any size
            return {"num_frames": max(1, int(plan.units * share)), "do_sample_frames": True}
        tiles = max(1, math.ceil(max(plan.rows, plan.columns) * math.sqrt(share)))
        return {"size": {"longest_edge": tiles * self.tile}, "do_resize": True}

    def template_part(self, modality: str) -> dict[str, str]:
        # The checkpoint's template knows no video part, and would drop it.
        return {"type": "text", "text": VIDEO} if modality == "video" else {"type": modality}

    def plan_image(self, probe: ImageProbe, options: Options) -> TilePlan:
        scaled = _scale(probe.size, options.longest_edge) if options.do_resize else probe.size
        columns, rows = _grid(scaled, self.tile) if options.do_image_splitting else (1, 1)
        size = Size(columns * self.tile, rows * self.tile)
        if rows * columns == 1:
            rows = columns = 0
        units = rows * columns + 1
        return TilePlan(
            type="image",
            tokens=units * self._tile_tokens,
            source_size=probe.size,
            size=size,
            units=units,
            warnings=probe.warnings,
            scaled=scaled,
            rows=rows,
            columns=columns,
        )

    def plan_video(self, probe: VideoProbe, options: Options) -> TilePlan:
        frames = choose_frames(probe, options.frames, _pick_frames)
        frame = self.plan_image(ImageProbe(probe.size, frames.warnings), self.low_detail(options))
        count = len(frames.times)
        return dataclasses.replace(
            frame, type="video", tokens=count * frame.tokens, units=count, timestamps=frames.times
        )

    def expand(self, plan: TilePlan) -> str:
        tile = IMAGE * self._tile_tokens
        whole = FENCE + WHOLE + tile + FENCE
        if plan.timestamps is not None:
            clock = (divmod(int(round(time, 3)), 60) for time in plan.timestamps)
            return "".join(f"\nFrame from {minutes:02}:{seconds:02}:{whole}" for minutes, seconds in clock)
        lines = [
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(plan.columns)) + "\n"
            for row in range(plan.rows)
        ]
        return "".join(lines) + "\n" * bool(lines) + whole

    def units(self, pictures: Iterable[Picture], plan: TilePlan) -> Iterator[Unit]:
        return (unit for picture in pictures for unit in self._tiles(picture, plan))

    def _tiles(self, picture: Picture, plan: TilePlan) -> list[Unit]:
        picture, tile = picture.resize(plan.scaled, self._filter).resize(plan.size, self._filter), self.tile
        views = [
            picture.crop((column * tile, row * tile, (column + 1) * tile, (row + 1) * tile))
            for row in range(plan.rows)
            for column in range(plan.columns)
        ]
        views.append(picture.resize((tile, tile), self._filter))
        return [Unit(np.asarray(view)[None], self._tile_tokens) for view in views]


def _pick_frames(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """The first frame at or after each tick of the clock; if those are too many or too few, an even spread."""
    ticks = max(1, min(total, math.floor((total - 1) / rate * options.fps + 1e-6) + 1))
    count = min(options.num_frames or max(ticks, options.min_frames), options.max_frames, total)
    if options.num_frames or count != ticks or count == total:
        return [index * total // count for index in range(count)]
    return [math.ceil(tick * rate / options.fps - 1e-6) for tick in range(count)]


def _shorter(size: Size, longer: int) -> int:
    """The shorter side for a given longer one, with the reference's float rounding."""
    aspect = size.width / size.height
    return int(longer / aspect if size.width >= size.height else longer * aspect)


def _oriented(like: Size, longer: int, shorter: int) -> Size:
    return Size(longer, max(shorter, 1)) if like.width >= like.height else Size(max(shorter, 1), longer)


def _scale(size: Size, longest_edge: int) -> Size:
    shorter = _shorter(size, longest_edge)
    size = _oriented(size, longest_edge, shorter + shorter % 2)
    return size if max(size) <= LONGEST_EDGE else _oriented(size, LONGEST_EDGE, _shorter(size, LONGEST_EDGE))


def _grid(size: Size, tile: int) -> Size:
    longer = math.ceil(max(size) / tile)
    return _oriented(size, longer, math.ceil(_shorter(size, longer * tile) / tile))
