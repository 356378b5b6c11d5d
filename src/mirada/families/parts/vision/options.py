"""The processor options of a native-resolution family."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mirada.core.checks import check_request as check
from mirada.families.parts.video.frames import FrameOptions
from mirada.families.parts.vision.budget import FrameCap, PixelBounds, PixelBudget

LOW_DETAIL_PIXELS = 512 * 512


@dataclass(frozen=True)
class VisionOptions:
    """A family with more options adds fields, lists their names in `OWN_NAMES`, and reads them after `override`."""

    image: PixelBudget
    video: PixelBudget
    frames: FrameOptions

    OWN_NAMES: ClassVar[tuple[str, ...]] = ()

    def override(self, given: Mapping[str, Any]) -> Self:
        known = PixelBounds.NAMES + FrameOptions.NAMES + self.OWN_NAMES
        if self.video.cap:
            known += FrameCap.NAMES
        check.names("processor option", given, known)
        return dataclasses.replace(
            self,
            image=self.image.override(given),
            video=self.video.override(given),
            frames=self.frames.override(given),
        )

    def low_detail(self) -> Self:
        return dataclasses.replace(self, image=at_low_detail(self.image))


def at_low_detail(image: PixelBudget) -> PixelBudget:
    most = min(image.frame.max_pixels, LOW_DETAIL_PIXELS)
    return image.override({"max_pixels": most, "do_resize": True})
