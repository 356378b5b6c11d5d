"""Pan and scan: a long picture is shown whole, and then again in crops along its longer side."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from mirada.checkpoint.config import Config, check
from mirada.core.checks import Checks, check_request
from mirada.core.media import Size
from mirada.media.image.item import Picture

MOST_CROPS = 64


@dataclass(frozen=True)
class PanAndScan:
    """The fields have the names of the processor's options."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @classmethod
    def read(cls, processor: Config) -> Self:
        stored = {field.name: processor.get(field.name, field.default) for field in dataclasses.fields(cls)}
        return cls(**stored)._checked(check, processor.path)

    def override(self, given: Mapping[str, Any]) -> Self:
        check_request.names("processor option", given, list(vars(self)))
        return dataclasses.replace(self, **given)._checked(check_request)

    def count_crops(self, size: Size) -> int:
        """0 if the picture is nearly square, or its crops would be too small."""
        short, long = sorted(size)
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        count = min(math.floor(long / short + 0.5), long // self.pan_and_scan_min_crop_size)
        count = min(max(count, 2), self.pan_and_scan_max_num_crops)
        length = math.ceil(long / count)
        last_is_empty = length * (count - 1) >= long
        return 0 if min(length, short) < self.pan_and_scan_min_crop_size or last_is_empty else count

    def _checked(self, checks: Checks, path: str = "") -> Self:
        checks.flag(f"{path}do_pan_and_scan", self.do_pan_and_scan)
        checks.integer(f"{path}pan_and_scan_min_crop_size", self.pan_and_scan_min_crop_size, 1)
        checks.integer(f"{path}pan_and_scan_max_num_crops", self.pan_and_scan_max_num_crops, 1, MOST_CROPS)
        checks.positive(f"{path}pan_and_scan_min_ratio_to_activate", self.pan_and_scan_min_ratio_to_activate)
        return self


def cut_crops(picture: Picture, count: int) -> list[Picture]:
    """Along the longer side. The last may be shorter than the others."""
    if count == 0:
        return []
    width, height = picture.size
    long = max(width, height)
    length = math.ceil(long / count)
    spans = [(start, min(start + length, long)) for start in range(0, long, length)]
    if width >= height:
        return [picture.crop((start, 0, end, height)) for start, end in spans]
    return [picture.crop((0, start, width, end)) for start, end in spans]
