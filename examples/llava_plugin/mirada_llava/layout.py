from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request
from mirada.core.media import ImageProbe, MediaPlan, Size, Unit
from mirada.families.base import Layout
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.vision.pixels import image_processor, read_patch
from mirada.layers.config import ACTIVATIONS, MlpConfig, VisionConfig

MOST_ELONGATED = 200  # The picture is scaled before it is cropped, so its shape decides the memory that takes.


class LlavaLayout(Layout):
    placeholders: ClassVar[Mapping[str, str]] = {"image": "<image>"}
    media_tokens = ("<image>",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        processor = image_processor(checkpoint)
        text = config.section("text_config")
        tower = config.section("vision_config")
        # A variant that this code does not implement is refused, never loaded wrongly.
        text.require(text.get("model_type") == "llama", "model_type", "llama")
        tower.require(tower.get("model_type") == "clip_vision_model", "model_type", "clip_vision_model")
        usual = {
            "vision_feature_layer": -2,
            "vision_feature_select_strategy": "default",
            "projector_hidden_act": "gelu",
        }
        for key, value in usual.items():
            config.require(config.get(key, value) == value, key, str(value))

        self.decoder = read_llama(text)
        self.side = tower.count("image_size")
        activation = tower.choice("hidden_act", ACTIVATIONS, "quick_gelu")
        hidden = tower.count("intermediate_size")
        self.vision = VisionConfig(
            patch=read_patch(processor, tower.count("patch_size"), merge=1, mean=[0.5] * 3, std=[0.5] * 3),
            layers=tower.count("num_hidden_layers"),
            width=tower.count("hidden_size"),
            heads=tower.count("num_attention_heads"),
            mlp=MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None),
            eps=tower.number("layer_norm_eps", 1e-5),
            norms=("layer_norm1", "layer_norm2"),
            qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            output="self_attn.out_proj",
        )
        self.tokens = (self.side // self.vision.patch.size) ** 2

    def override(self, options: None, given: Mapping[str, Any]) -> None:
        check_request.names("processor option", given, known=())

    def plan_image(self, probe: ImageProbe, options: None) -> MediaPlan:
        shape = max(probe.size) / min(probe.size)
        check_request.that(shape <= MOST_ELONGATED, "the ratio of the sides", f"at most {MOST_ELONGATED}", shape)
        cropped = ("only the square in the middle is seen",) if shape > 1 else ()
        return MediaPlan(
            type="image",
            tokens=self.tokens,
            source_size=probe.size,
            size=Size(self.side, self.side),
            units=1,
            warnings=probe.warnings + cropped,
        )

    def expand(self, plan: MediaPlan) -> str:
        return "<image>" * plan.tokens

    def units(self, pictures: Iterable[Image.Image], plan: MediaPlan) -> Iterator[Unit]:
        for picture in pictures:
            width, height = (self.side * length // min(picture.size) for length in picture.size)
            pixels = np.asarray(picture.resize((width, height), Image.Resampling.BICUBIC))
            top = (height - self.side) // 2
            left = (width - self.side) // 2
            yield Unit(pixels[None, top : top + self.side, left : left + self.side].copy(), plan.tokens)
