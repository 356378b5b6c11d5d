"""A picture or a frame is scaled, up as well as down, until it nearly fills a budget of tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.checkpoint.config import Config
from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.media import MediaPlan, Size
from mirada.families.parts.video.frames import FrameOptions

SOFT_TOKENS = (70, 140, 280, 560, 1120)
"""The budgets that the model was trained with."""
ZEROS = [0.0, 0.0, 0.0]
ONES = [1.0, 1.0, 1.0]

_BUDGET = "max_soft_tokens"
_CHOICES = "one of " + ", ".join(map(str, SOFT_TOKENS))
_USUAL_FRAMES = 32
_MOST_FRAMES = 256  # This caps only a rate that the user asks for.


@dataclass(frozen=True)
class SoftTokenOptions:
    image_tokens: int
    frame_tokens: int
    frames: FrameOptions

    @classmethod
    def read(cls, image: Config, video: Config) -> Self:
        """From the two processors."""
        counted = video if "fps" in video else video.over({"num_frames": _USUAL_FRAMES})
        frames = FrameOptions.read(counted, fps=1, min_frames=1, max_frames=_MOST_FRAMES)
        return cls(_read_budget(image, 280), _read_budget(video, 70), frames)

    def override(self, given: Mapping[str, Any]) -> Self:
        """As in the reference, one `max_soft_tokens` holds for images and for frames."""
        check.names("processor option", given, (_BUDGET, *FrameOptions.NAMES))
        if _BUDGET in given:
            check.that(_is_budget(given[_BUDGET]), _BUDGET, _CHOICES, given[_BUDGET])
        image_tokens = given.get(_BUDGET, self.image_tokens)
        frame_tokens = given.get(_BUDGET, self.frame_tokens)
        return type(self)(image_tokens, frame_tokens, self.frames.override(given))


def shrunk_options(plan: MediaPlan, share: float) -> dict[str, Any]:
    """A video first gets smaller frames, and then fewer."""
    each = plan.first_unit_tokens
    budget = max((tokens for tokens in SOFT_TOKENS if tokens <= each * share), default=SOFT_TOKENS[0])
    frames = max(1, int(plan.tokens * share / min(each, budget)))
    if frames >= plan.units:
        return {_BUDGET: budget}
    return {_BUDGET: budget, "num_frames": frames, "do_sample_frames": True}


def token_grid(source: Size, budget: int, side: int) -> Size:
    """The tokens across and down: as many as the budget allows in that shape. `side` is a token's, in pixels."""
    factor = math.sqrt(budget * side**2 / (source.width * source.height))
    columns = math.floor(factor * source.width / side)
    rows = math.floor(factor * source.height / side)
    if rows == 0:
        return Size(min(source.width // source.height, budget), 1)
    if columns == 0:
        return Size(1, min(source.height // source.width, budget))
    return Size(columns, rows)


def _read_budget(processor: Config, default: int) -> int:
    budget = processor.get(_BUDGET, default)
    processor.require(_is_budget(budget), _BUDGET, _CHOICES)
    return int(budget)


def _is_budget(value: object) -> bool:
    return is_int(value) and value in SOFT_TOKENS
