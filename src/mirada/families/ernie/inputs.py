"""Which frames Ernie sees, and the clock that is painted into their corner."""

import functools
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ImageDraw, ImageFont

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, RequestError
from mirada.families.parts.video.frames import FrameOptions
from mirada.media.image.item import Picture

_LETTER_SHARE = 0.1  # The letters take this share of the frame's shorter side.
_OUTLINE_SHARE = 0.1  # Their outline takes this share of their size.


def pick_frames(total: int, rate: float, options: FrameOptions) -> Sequence[int]:
    """At the very rate that is asked for, even where that gives no whole number of frames."""
    wanted = options.num_frames or max(total / rate * options.fps, options.min_frames)
    count = min(wanted, options.max_frames, total)
    places = np.arange(math.ceil(round(count, 6))) * (total / count)
    indices: list[int] = np.minimum(places.astype(np.float32).astype(int), total - 1).tolist()
    return indices


class ClockPainter:
    """The font is looked for only once a video needs it."""

    def __init__(self, checkpoint: Checkpoint, font: str) -> None:
        self._checkpoint = checkpoint
        self._name = Path(font).name

    def require_font(self) -> bytes:
        if self._font is None:
            raise RequestError(
                f"this model paints times on a video's frames, but its folder has no readable font {show(self._name)};"
                " put that file there and start again, or give draw_on_frames=False"
            )
        return self._font

    def paint(self, pictures: Iterable[Picture], times: Sequence[float]) -> Iterator[Picture]:
        """At each frame's own size, and on a copy."""

        @functools.cache
        def font_of(size: int) -> ImageFont.FreeTypeFont:
            return ImageFont.truetype(io.BytesIO(self.require_font()), size)

        for picture, time in zip(pictures, times, strict=True):
            size = max(1, int(min(picture.size) * _LETTER_SHARE))
            outline = int(size * _OUTLINE_SHARE)
            text = f"time: {int(time // 3600):02}:{int(time % 3600 // 60):02}:{time % 60:05.2f}"
            painted = picture.copy()
            ImageDraw.Draw(painted).text(
                (0, 0), text, "black", font_of(size), stroke_width=outline, stroke_fill="white"
            )
            yield painted

    @functools.cached_property
    def _font(self) -> bytes | None:
        try:
            font = self._checkpoint.fetch([self._name])[0].read_bytes()
            ImageFont.truetype(io.BytesIO(font))
        except (OSError, ValueError, CheckpointError):
            return None
        return font
