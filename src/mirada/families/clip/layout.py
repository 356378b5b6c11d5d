"""A picture becomes one square of the tower's size, and a text is read up to the token that stands for it."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request as check
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.clip.config import CLIP, SIGLIP, TwoTowerDefaults, read_vision, tower_section
from mirada.families.clip.inputs import SquareCrop
from mirada.families.embedding import EmbeddingLayout, TextMarks
from mirada.families.parts.vision.clip_config import read_clip_tower
from mirada.families.parts.vision.pixels import image_processor
from mirada.media.image.item import Picture

# The first configs have this eos_token_id, which is wrong. The reference takes it to mean the highest id in a text.
_LEGACY_END = 2


class TwoTowerLayout(EmbeddingLayout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": ""}

    def __init__(self, checkpoint: Checkpoint, defaults: TwoTowerDefaults, class_tokens: int) -> None:
        self._text_config = tower_section(checkpoint.config, "text_config", defaults.text)
        self._vision_config = tower_section(checkpoint.config, "vision_config", defaults.vision)
        processor = image_processor(checkpoint).over(defaults.processor)
        self.text = read_clip_tower(self._text_config)
        self.vision = read_vision(self._vision_config, processor)
        self._crop = SquareCrop.read(processor, self._vision_config.count("image_size"))
        self.image_tokens = (self._crop.side // self.vision.patch.size) ** 2 + class_tokens

    @property
    def context_length(self) -> int:
        return self._text_config.count("max_position_embeddings")

    @property
    def vocabulary_size(self) -> int:
        return self._text_config.count("vocab_size")

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check.names("processor option", given, ())

    def plan_image(self, probe: ImageProbe, options: None) -> MediaPlan:
        size = Size(self._crop.side, self._crop.side)
        return MediaPlan(
            type="image", tokens=self.image_tokens, source_size=probe.size, size=size, units=1, warnings=probe.warnings
        )

    def units(self, pictures: Iterable[Picture], plan: MediaPlan) -> Iterable[Unit]:
        return [Unit(np.asarray(self._crop(picture))[None], plan.tokens) for picture in pictures]


class ClipLayout(TwoTowerLayout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, CLIP, class_tokens=1)
        self.dimensions = checkpoint.config.count("projection_dim", 512)
        ends = self._text_config.integers("eos_token_id")
        self._text_config.require(len(ends) == 1, "eos_token_id", "one token")
        self._end = ends[0]

    def text_ids(self, ids: list[int], marks: TextMarks) -> list[int]:
        """The tower is causal, so what follows the end token changes nothing."""
        legacy = self._end == _LEGACY_END
        end = marks.end if legacy else self._end
        if end not in ids:
            raise RequestError(f"the prompt lacks the end token, {end}, whose state is its embedding", "prompt")
        last = ids.index(max(ids) if legacy else self._end)
        return ids[: last + 1]


class SiglipLayout(TwoTowerLayout):
    pads = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config.get("model_type") == "siglip2":
            raise CheckpointError(
                f"{checkpoint.name} is a NaFlex variant of SigLIP 2, which is not supported; use one of a fixed size"
            )
        super().__init__(checkpoint, SIGLIP, class_tokens=0)
        self._vision_config.require(self._vision_config.flag("vision_use_head", True), "vision_use_head", "true")
        self.dimensions = self.vision.width
        same = self._text_config.count("projection_size", self.text.width) == self.dimensions
        self._text_config.require(same, "projection_size", f"the width of the vision tower, {self.dimensions}")

    def text_ids(self, ids: list[int], marks: TextMarks) -> list[int]:
        """As in training: no mask hides the padding, and the last place stands for the text."""
        if marks.padding is None:
            raise RequestError("the tokenizer has no pad_token, which this model needs for a text", "prompt")
        return ids + [marks.padding] * (self.context_length - len(ids))
