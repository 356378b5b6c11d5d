"""An image becomes a grid of tiles and one more tile that shows it whole. A video is timed frames, a tile each."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, Size, Unit, VideoProbe
from mirada.families.base import Layout, PlainPlaceholder, PrecomputedItem, VideoAsImages
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.video.frames import FrameOptions, choose_frames
from mirada.families.parts.vision.pixels import HALVES, crop_tiles, image_processor, read_patch, read_resampling
from mirada.families.smolvlm.config import read_decoder, read_vision
from mirada.families.smolvlm.inputs import LONGEST_EDGE, TilePlan, pick_frames, scaled_size, tile_grid
from mirada.families.smolvlm.precomputed import TileReader
from mirada.families.smolvlm.video import (
    TimedTilePlan,
    introduction,
    read_frame_edge,
    read_frame_options,
    spread_frames,
)
from mirada.media.image.item import Picture

IMAGE = "<image>"
VIDEO = PlainPlaceholder("<video>")
FENCE = "<fake_token_around_image>"
WHOLE = "<global-img>"
MOST_PAGE_STRETCH = 1.05


@dataclass(frozen=True)
class SmolVlmOptions:
    longest_edge: int
    do_resize: bool
    do_image_splitting: bool
    frames: FrameOptions


@dataclass(frozen=True)
class SmolVlm2Options(SmolVlmOptions):
    frame_edge: int


def _frame_label(time: float) -> str:
    minutes, seconds = divmod(int(round(time, 3)), 60)
    return f"\nFrame from {minutes:02}:{seconds:02}:"


class SmolVlmLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE, "video": VIDEO}
    media_tokens = (IMAGE,)
    markers = (FENCE, WHOLE, *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)))
    video_as_images: ClassVar[VideoAsImages | None] = VideoAsImages(_frame_label, {"do_image_splitting": False})

    def __init__(self, checkpoint: Checkpoint) -> None:
        processor = image_processor(checkpoint)
        self.decoder = read_decoder(checkpoint.config)
        self.vision = read_vision(checkpoint.config, processor)
        patch = self.vision.patch
        tower = checkpoint.config.section("vision_config")
        self.tile = tower.count("image_size", 224)
        """The side of a tile, in pixels."""
        tower.require(self.tile >= patch.size, "image_size", "at least patch_size")
        self.side = self.tile // patch.size
        """The same in patches."""
        checkpoint.config.require(self.side % patch.merge == 0, "scale_factor", f"a divisor of {self.side}")
        tiles = processor.section("max_image_size")
        tiles.require(tiles.count("longest_edge", self.tile) == self.tile, "longest_edge", f"the tower's {self.tile}")
        self._tile_tokens = (self.side // patch.merge) ** 2
        self._resampling = read_resampling(processor, Resampling.LANCZOS)
        self.default_options = SmolVlmOptions(
            longest_edge=processor.section("size").count("longest_edge", 4 * self.tile),
            do_resize=processor.flag("do_resize", True),
            do_image_splitting=processor.flag("do_image_splitting", True),
            frames=FrameOptions(fps=1, min_frames=1, max_frames=64),
        )

    def override(self, options: SmolVlmOptions, given: Mapping[str, Any]) -> SmolVlmOptions:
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
        frames = options.frames.override(given)
        return dataclasses.replace(options, longest_edge=size["longest_edge"], frames=frames, **changes)

    def low_detail(self, options: SmolVlmOptions) -> SmolVlmOptions:
        return dataclasses.replace(options, do_image_splitting=False)

    def shrunk(self, plan: TilePlan, share: float) -> Mapping[str, Any]:
        if plan.type == "video":  # A frame is one tile at any size.
            return {"num_frames": max(1, int(plan.units * share)), "do_sample_frames": True}
        tiles = max(1, math.ceil(max(plan.rows, plan.columns) * math.sqrt(share)))
        return {"size": {"longest_edge": tiles * self.tile}, "do_resize": True}

    def page_size(self, size: Size) -> Size:
        """US Letter is 3.09 tiles wide. Made a little longer, it needs a column less and loses no pixel."""
        along = math.ceil(self.default_options.longest_edge / self.tile)
        across = along * min(size) / max(size)
        if across < 1 or across / int(across) > MOST_PAGE_STRETCH:
            return size
        longer = math.ceil(min(size) * along / int(across))
        return Size(longer, size.height) if size.width > size.height else Size(size.width, longer)

    def template_part(self, modality: str) -> dict[str, str]:
        # The checkpoint's template knows no video part, and would drop it.
        return {"type": "text", "text": VIDEO} if modality == "video" else {"type": modality}

    def plan_image(self, probe: ImageProbe, options: SmolVlmOptions) -> TilePlan:
        scaled = scaled_size(probe.size, options.longest_edge) if options.do_resize else probe.size
        columns, rows = tile_grid(scaled, self.tile) if options.do_image_splitting else (1, 1)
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

    def plan_video(self, probe: VideoProbe, options: SmolVlmOptions) -> TilePlan:
        frames = choose_frames(probe, options.frames, pick_frames)
        frame = self.plan_image(ImageProbe(probe.size, frames.warnings), self.low_detail(options))
        return frame.as_video(frames.times)

    def expand(self, plan: TilePlan) -> str:
        tile = IMAGE * self._tile_tokens
        whole = FENCE + WHOLE + tile + FENCE
        if plan.timestamps is not None:
            return "".join(_frame_label(time) + whole for time in plan.timestamps)
        if not plan.rows:
            return whole
        lines = [
            "".join(f"{FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(plan.columns))
            for row in range(plan.rows)
        ]
        return "\n".join(lines) + "\n\n" + whole

    def units(self, pictures: Iterable[Picture], plan: TilePlan) -> Iterator[Unit]:
        for picture in pictures:
            whole = picture.resize(plan.scaled, self._resampling).resize(plan.size, self._resampling)
            views = crop_tiles(whole, self.tile) if plan.rows else []
            views.append(whole.resize((self.tile, self.tile), self._resampling))
            for view in views:
                yield Unit(np.asarray(view)[None], self._tile_tokens)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        return TileReader(self.tile, self._tile_tokens, EncoderOutput(self.decoder.width)).read(modality, given)


class SmolVlm2Layout(SmolVlmLayout):
    """It was trained on videos, which have a processor of their own and a sentence before their frames."""

    video_as_images = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        video = checkpoint.processor("video_processor", "video_preprocessor_config.json", "preprocessor_config.json")
        alike = "as for images, since a video cannot have its own"
        patch = self.vision.patch
        for_frames = read_patch(video, patch.size, patch.merge, HALVES, HALVES)
        video.require(for_frames == patch, "image_mean", f"{alike} (nor its own image_std or rescale_factor)")
        video.require(read_resampling(video, Resampling.LANCZOS) == self._resampling, "resample", alike)
        tiles = video.section("max_image_size")
        tiles.require(tiles.count("longest_edge", self.tile) == self.tile, "longest_edge", alike)
        self.default_options = SmolVlm2Options(
            **vars(self.default_options) | {"frames": read_frame_options(video)}, frame_edge=read_frame_edge(video)
        )

    def override(self, options: Any, given: Mapping[str, Any]) -> Any:
        changed: Any = super().override(options, given)
        return dataclasses.replace(changed, frame_edge=changed.longest_edge) if "size" in given else changed

    def plan_video(self, probe: VideoProbe, options: Any) -> TimedTilePlan:
        frames = choose_frames(probe, options.frames, spread_frames)
        for_frames = dataclasses.replace(self.low_detail(options), longest_edge=min(options.frame_edge, LONGEST_EDGE))
        frame = self.plan_image(ImageProbe(probe.size, frames.warnings), for_frames)
        return TimedTilePlan(**vars(frame.as_video(frames.times)), clip_seconds=probe.duration)

    def expand(self, plan: TilePlan) -> str:
        if plan.timestamps is None:
            return super().expand(plan)
        # Frames that a user has processed come without the clip's length, and the reference then takes the last time.
        seconds = plan.clip_seconds if isinstance(plan, TimedTilePlan) else plan.timestamps[-1]
        # The reference cuts a time down to whole seconds, however near the next one it is.
        frames = super().expand(dataclasses.replace(plan, timestamps=tuple(map(math.floor, plan.timestamps))))
        return f"{introduction(plan.units, seconds)}{frames}\n\n"
