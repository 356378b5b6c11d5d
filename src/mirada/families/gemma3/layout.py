"""A picture is stretched to the tower's square, and is one unit. Pan and scan adds a unit for each crop."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.base import Layout, PrecomputedItem
from mirada.families.gemma3.config import read_vision
from mirada.families.gemma3.inputs import PanAndScan, cut_crops
from mirada.families.gemma3.text import read_text
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.units import EncoderOutput, read_tiles
from mirada.families.parts.vision.pixels import image_processor, read_resampling, token_side
from mirada.media.image.item import Picture
from mirada.media.image.resizing import resized
from mirada.output.replies import ReplyFormat

START = "<start_of_image>"
IMAGE = "<image_soft_token>"
END = "<end_of_image>"


class Gemma3Layout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": START}
    media_tokens = (IMAGE,)
    markers = (START, END)
    replies = ReplyFormat(thinking=None)
    needs_bos = True

    default_options: PanAndScan

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        tied = config.flag("tie_word_embeddings", True)  # The outer key decides.
        self.decoder = read_text(config.section("text_config").replace({"tie_word_embeddings": tied}))
        processor = image_processor(checkpoint)
        self.vision, self.side = read_vision(config, processor)
        self._unit_tokens = (self.side // token_side(self.vision.patch)) ** 2
        self.longest_span = self._unit_tokens
        self._resampling = read_resampling(processor, Resampling.BILINEAR)
        self.default_options = PanAndScan.read(processor)

    def override(self, options: PanAndScan, given: Mapping[str, Any]) -> PanAndScan:
        return options.override(given)

    def low_detail(self, options: PanAndScan) -> PanAndScan:
        return options.override({"do_pan_and_scan": False})

    def shrunk(self, plan: MediaPlan, share: float) -> Mapping[str, Any]:
        crops = int(plan.units * share) - 1
        return {"pan_and_scan_max_num_crops": crops} if crops > 1 else {"do_pan_and_scan": False}

    def plan_image(self, probe: ImageProbe, options: PanAndScan) -> MediaPlan:
        units = 1 + options.count_crops(probe.size)
        return MediaPlan(
            type="image",
            tokens=units * self._unit_tokens,
            source_size=probe.size,
            size=Size(self.side, self.side),
            units=units,
            warnings=probe.warnings,
        )

    def expand(self, plan: MediaPlan) -> str:
        view = f"\n\n{START}{IMAGE * self._unit_tokens}{END}\n\n"
        if plan.units == 1:
            return view
        crops = " ".join([view] * (plan.units - 1))
        return f"Here is the original image {view} and here are some crops to help you see better {crops}"

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        [picture] = pictures
        views = [picture, *cut_crops(picture, plan.units - 1)]
        for pixels in resized(views, plan.size, self._resampling, plan.units):
            yield Unit(pixels[None], self._unit_tokens)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        """Without `num_crops`, each square is an image of its own."""
        fields = Fields(given, modality, ("num_crops", "token_type_ids"))
        views = read_tiles(fields, EncoderOutput(self.decoder.width), self.side, self._unit_tokens)
        crops = fields.integers("num_crops", 0) if "num_crops" in fields else [0] * len(views)
        counts = [1 + count for count in crops]
        wanted = f"counts that, with one for each image, add up to the {len(views)} squares"
        check.that(sum(counts) == len(views), "num_crops", wanted, crops)
        return [
            (MediaPlan(type=modality, tokens=len(units) * self._unit_tokens, units=len(units)), units)
            for units in split_by(views, counts)
        ]
