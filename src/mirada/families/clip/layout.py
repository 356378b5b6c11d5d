"""A picture becomes one square of the tower's size, and a text is read up to the token that stands for it."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.clip import config as clip
from mirada.families.embedding import EmbeddingLayout, TextMarks
from mirada.families.pixels import CLIP_MEAN, CLIP_STD
from mirada.media.image import Picture

LONGEST_STRIP = 16  # in squares. Of a longer picture, only the middle is resized: the whole could take gigabytes.
LEGACY_END = 2  # the eos_token_id of the first configs, which is wrong, and means the highest id in a text


class TwoTowerLayout(EmbeddingLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": ""}
    class_tokens = 0
    defaults: ClassVar[Mapping[str, dict[str, Any]]]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._text, self._vision = (
            clip.tower_section(checkpoint.config, f"{name}_config", self.defaults["both"] | self.defaults[name])
            for name in ("text", "vision")
        )
        processor = checkpoint.processor("image_processor", "preprocessor_config.json").over(self.defaults["processor"])
        self.text, self.vision = clip.read_tower(self._text), clip.read_vision(self._vision, processor)
        self._side = self._vision.count("image_size")
        self._resizing = clip.read_resizing(processor, self._side)
        self.image_tokens = (self._side // self.vision.patch.size) ** 2 + self.class_tokens

    @property
    def context_length(self) -> int:
        return self._text.count("max_position_embeddings")

    @property
    def vocabulary_size(self) -> int:
        return self._text.count("vocab_size")

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check.names("processor option", given, ())

    def plan_image(self, probe: ImageProbe, options: None) -> MediaPlan:
        size, tokens = Size(self._side, self._side), self.image_tokens
        return MediaPlan(
            type="image", tokens=tokens, source_size=probe.size, size=size, units=1, warnings=probe.warnings
        )

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return [Unit(np.asarray(self._square(picture))[None], plan.tokens) for picture in pictures]

    def _square(self, picture: Picture) -> Picture:
        size, side, resampling = self._resizing.of(Size(*picture.size)), self._side, self._resizing.resampling
        left, top = ((length - side) // 2 for length in size)
        if max(size) <= LONGEST_STRIP * side:
            return picture.resize(size, resampling).crop((left, top, left + side, top + side))
        x0, x1 = (edge * picture.width / size.width for edge in (left, left + side))
        y0, y1 = (edge * picture.height / size.height for edge in (top, top + side))
        return picture.resize((side, side), resampling, (x0, y0, x1, y1))


class ClipLayout(TwoTowerLayout):
    class_tokens = 1
    defaults: ClassVar[Mapping[str, dict[str, Any]]] = {
        "both": {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
        "text": {"vocab_size": 49408, "max_position_embeddings": 77, "eos_token_id": 49407}
        | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8},
        "vision": {"image_size": 224, "patch_size": 32},
        "processor": {"size": 224, "do_center_crop": True, "crop_size": 224}
        | {"image_mean": CLIP_MEAN, "image_std": CLIP_STD},
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.dimensions = checkpoint.config.count("projection_dim", 512)
        ends = self._text.integers("eos_token_id")
        self._text.require(len(ends) == 1, "eos_token_id", "one token")
        self._end = ends[0]

    def text_ids(self, ids: list[int], marks: TextMarks) -> list[int]:
        """The tower is causal, so what follows the end token changes nothing."""
        end = marks.end if self._end == LEGACY_END else self._end
        if end not in ids:
            raise RequestError(f"the prompt lacks the end token, {end}, whose state is its embedding", "prompt")
        return ids[: ids.index(max(ids) if self._end == LEGACY_END else self._end) + 1]


class SiglipLayout(TwoTowerLayout):
    pads = True
    defaults: ClassVar[Mapping[str, dict[str, Any]]] = {
        "both": clip.SIGLIP_DEFAULTS,
        "text": {"vocab_size": 32000, "max_position_embeddings": 64},
        "vision": {"image_size": 224, "patch_size": 16},
        "processor": {"size": {"height": 224, "width": 224}},
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.get("model_type") == "siglip2":
            raise CheckpointError(
                f"{checkpoint.name} is a NaFlex variant of SigLIP 2, which is not supported; use one of a fixed size"
            )
        super().__init__(checkpoint)
        self._vision.require(self._vision.flag("vision_use_head", True), "vision_use_head", "true")
        self.dimensions = self.vision.width
        same = self._text.count("projection_size", self.text.width) == self.dimensions
        self._text.require(same, "projection_size", f"the width of the vision tower, {self.dimensions}")

    def text_ids(self, ids: list[int], marks: TextMarks) -> list[int]:
        """As in training: no mask hides the padding, and the last place stands for the text."""
        if marks.padding is None:
            raise RequestError("the tokenizer has no pad_token, which this model needs for a text", "prompt")
        return ids + [marks.padding] * (self.context_length - len(ids))
