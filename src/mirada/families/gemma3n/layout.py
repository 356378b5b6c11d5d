"""A picture is one unit, and so is each 30 s of sound. All units of a kind take the same number of tokens."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Size, Unit
from mirada.families.base import Layout, PrecomputedItem
from mirada.families.gemma3n.config import read_conformer, read_embedders, read_mobilenet, read_text
from mirada.families.gemma3n.inputs import Features
from mirada.families.gemma3n.precomputed import read_images, read_sounds
from mirada.families.parts.audio.spectrum import feature_extractor
from mirada.families.parts.precomputed.fields import SOUND_NAMES, Fields
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.families.parts.vision.pixels import HALVES, image_processor, read_patch, read_resampling
from mirada.media.image.item import Picture

LOW_DETAIL_SIDE = 256  # The model was trained on none smaller.


class Gemma3nTextLayout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.text = read_text(checkpoint.config)
        self.decoder = self.text.decoder


class Gemma3nLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": "<image_soft_token>", "audio": "<audio_soft_token>"}
    media_tokens = tuple(placeholders.values())
    markers = ("<start_of_image>", "<end_of_image>", "<start_of_audio>", "<end_of_audio>")

    default_options: Size
    """What every picture is stretched to."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        tied = config.flag("tie_word_embeddings", True)  # The outer key decides.
        self.text = read_text(config.section("text_config").replace({"tie_word_embeddings": tied}))
        self.decoder = self.text.decoder
        self.embedders = read_embedders(config, self.decoder.vocabulary)
        self.mobilenet = read_mobilenet(config)

        extractor = feature_extractor(checkpoint)
        self.features = Features(extractor)
        self.conformer = read_conformer(config, self.features.unit_frames)
        extractor.require(self.features.bands == self.conformer.bands, "feature_size", str(self.conformer.bands))
        self.unit_tokens = {"image": self.mobilenet.side**2, "audio": self.conformer.tokens}

        processor = image_processor(checkpoint)
        processor.require(processor.flag("do_resize", True), "do_resize", "true in this family")
        processor.require(not processor.flag("do_center_crop", False), "do_center_crop", "false in this family")
        self.pixels = read_patch(processor, 1, 1, HALVES, HALVES)
        self._resampling = read_resampling(processor, Resampling.BICUBIC)
        size = processor.section("size")
        self.default_options = Size(size.count("width", 224), size.count("height", 224))

    def override(self, options: Size, given: Mapping[str, Any]) -> Size:
        """A picture takes as many tokens at any size, so no budget would bound one above the checkpoint's."""
        check.names("processor option", given, ["size"])
        size = given.get("size", options._asdict())
        check.that(isinstance(size, dict) and set(size) == set(Size._fields), "size", "{'height': N, 'width': N}", size)
        for side, most in self.default_options._asdict().items():
            check.integer(f"size.{side}", size[side], 1, most)
        return Size(**size)

    def low_detail(self, options: Size) -> Size:
        return Size(*(min(side, LOW_DETAIL_SIDE) for side in options))

    def plan_image(self, probe: ImageProbe, options: Size) -> MediaPlan:
        tokens = self.unit_tokens["image"]
        return MediaPlan(
            type="image", tokens=tokens, source_size=probe.size, size=options, units=1, warnings=probe.warnings
        )

    def plan_audio(self, probe: AudioProbe, options: Size) -> MediaPlan:
        units = math.ceil(probe.samples / self.features.unit_samples)
        return MediaPlan(
            type="audio",
            tokens=units * self.unit_tokens["audio"],
            units=units,
            sound=range(probe.samples),
            duration=probe.samples / probe.rate,
        )

    def expand(self, plan: MediaPlan) -> str:
        """The model knows no clip over 30 s, so a longer one is shown as several."""
        tokens = self.placeholders[plan.type] * self.unit_tokens[plan.type]
        return f"\n\n<start_of_{plan.type}>{tokens}<end_of_{plan.type}>\n\n" * plan.units

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterator[Unit]:
        for picture in pictures:
            yield Unit(np.asarray(picture.resize(plan.size, self._resampling))[None], plan.tokens)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterator[Unit]:
        length = self.features.unit_samples
        for start in range(0, len(samples), length):
            yield Unit(self.features(samples[start : start + length]), self.unit_tokens["audio"], modality="audio")

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        output = EncoderOutput(self.decoder.width)
        if modality == "audio":
            fields = Fields(given, modality, ("token_type_ids", *SOUND_NAMES))
            return read_sounds(fields, output, self.features, self.unit_tokens["audio"])
        fields = Fields(given, modality, ("token_type_ids",))
        return read_images(fields, output, self.default_options, self.unit_tokens["image"])
