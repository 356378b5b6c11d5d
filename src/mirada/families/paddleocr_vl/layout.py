"""PaddleOCR-VL sees an image in its own shape, and takes no video."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.core.prompt import Positions
from mirada.families.base import Layout, PlacedItem, PrecomputedItem
from mirada.families.paddleocr_vl.config import read_decoder, read_vision
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.row_by_row import read_frames
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.budget import FrameBudget, PixelBounds, PixelBudget
from mirada.families.parts.vision.geometry import PatchGeometry
from mirada.families.parts.vision.options import at_low_detail
from mirada.families.parts.vision.pixels import image_processor, read_resampling
from mirada.families.parts.vision.positions import positions_by_unit
from mirada.media.image.item import Picture

IMAGE = "<|IMAGE_PLACEHOLDER|>"
START = "<|IMAGE_START|>"
END = "<|IMAGE_END|>"


class PaddleOcrVlLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": IMAGE}
    # `expand` writes the markers, since the first release's template drops them if the tokenizer has an `image_token`.
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {"image": START + IMAGE + END}
    media_tokens = (IMAGE,)
    markers = (START, END)
    document_prompt = "OCR:"

    def __init__(self, checkpoint: Checkpoint) -> None:
        # The processor's class is not read: the first release names SigLIP's, and means its own.
        image = image_processor(checkpoint)
        self.decoder = read_decoder(checkpoint.config)
        self.navit = read_vision(checkpoint.config, image)
        self.default_options = FrameBudget(PixelBounds.read(image, 384 * 384, 1536 * 1536))
        self._geometry = PatchGeometry(self.navit.tower.patch, read_resampling(image, Resampling.BICUBIC), None)

    def override(self, options: PixelBudget, given: Mapping[str, Any]) -> PixelBudget:
        check.names("processor option", given, PixelBounds.NAMES)
        return options.override(given)

    def low_detail(self, options: PixelBudget) -> PixelBudget:
        return at_low_detail(options)

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        return self._geometry.shrunk(plan, share)

    def plan_image(self, probe: ImageProbe, options: PixelBudget) -> MediaPlan:
        size = _at_least(probe.size, self._geometry.token_side) if options.frame.do_resize else probe.size
        plan = self._geometry.plan_image(dataclasses.replace(probe, size=size), options)
        return dataclasses.replace(plan, source_size=probe.size)

    def expand(self, plan: MediaPlan) -> str:
        return START + IMAGE * plan.tokens + END

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return self._geometry.units(pictures, plan)

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        return positions_by_unit(length, items, self._geometry.token_side)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        fields = Fields(given, modality, ("image_grid_thw",))
        sizes, units = read_frames(self._geometry, EncoderOutput(self.decoder.width), fields, modality)
        return [(self._geometry.plan(modality, size, 1), [unit]) for size, unit in zip(sizes, units, strict=True)]


def _at_least(size: Size, side: int) -> Size:
    """Scaled up until neither side is shorter. The height goes first, as in the reference, and each step rounds."""
    if size.height < side:
        size = Size(round(size.width * side / size.height), side)
    if size.width < side:
        size = Size(side, round(size.height * side / size.width))
    return size
