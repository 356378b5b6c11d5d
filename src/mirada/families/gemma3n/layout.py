"""A picture is one unit, and so is each 30 s of sound. All units of a kind take the same number of tokens."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Samples, Size, Unit
from mirada.families.base import Layout
from mirada.families.gemma3n.config import read_conformer, read_embedders, read_mobilenet, read_text
from mirada.families.gemma3n.inputs import Features
from mirada.families.pixels import read_patch, read_resampling
from mirada.media.image import Picture

LOW_DETAIL_SIDE = 256  # the smallest that the model was trained on


class Gemma3nTextLayout(Layout):
    divisible = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.text = read_text(checkpoint.config)
        self.decoder = self.text.decoder


class Gemma3nLayout(Layout):
    divisible = False
    placeholders: ClassVar[Mapping[str, str]] = {"image": "<image_soft_token>", "audio": "<audio_soft_token>"}
    media_tokens = tuple(placeholders.values())
    markers = ("<start_of_image>", "<end_of_image>", "<start_of_audio>", "<end_of_audio>")
    precomputed = "mirada.families.gemma3n.precomputed:Gemma3nPrecomputed"

    default_options: Size
    """What every picture is stretched to."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, text = checkpoint.config, checkpoint.config.section("text_config")
        tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", True)}  # the outer key decides
        self.text = read_text(Config({**text.values, **tied}, text.path))
        self.decoder = self.text.decoder
        self.embedders = read_embedders(config, self.decoder.vocabulary)
        self.mobilenet = read_mobilenet(config)
        extractor = checkpoint.processor("feature_extractor", "preprocessor_config.json")
        self.features = Features(extractor)
        self.conformer = read_conformer(config, self.features.unit_frames)
        extractor.require(self.features.bands == self.conformer.bands, "feature_size", str(self.conformer.bands))
        self.unit_tokens = {"image": self.mobilenet.side**2, "audio": self.conformer.tokens}
        processor = checkpoint.processor("image_processor", "preprocessor_config.json")
        processor.require(processor.flag("do_resize", True), "do_resize", "true in this family")
        processor.require(not processor.flag("do_center_crop", False), "do_center_crop", "false in this family")
        self.pixels = read_patch(processor, 1, 1, [0.5] * 3, [0.5] * 3)
        self._filter = read_resampling(processor, Resampling.BICUBIC)
        self.default_options = Size(*(processor.section("size").count(side, 224) for side in Size._fields))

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
        units = -(-probe.samples // self.features.unit_samples)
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
        return (Unit(np.asarray(picture.resize(plan.size, self._filter))[None], plan.tokens) for picture in pictures)

    def sound_units(self, samples: Samples, plan: MediaPlan) -> Iterator[Unit]:
        for start in range(0, len(samples), step := self.features.unit_samples):
            yield Unit(self.features(samples[start : start + step]), self.unit_tokens["audio"])
