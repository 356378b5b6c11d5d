"""Reads the configs of Qwen2-VL, with the parts that its successors share."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.families.grid import sectioned
from mirada.families.limits import MOST_CHANNELS, bounded
from mirada.families.llama.rope import plain_frequencies, read_theta, rope_section
from mirada.families.pixels import CLIP_MEAN, CLIP_STD, read_patch, read_resampling
from mirada.families.qwen2 import config as qwen2
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig, PatchConfig, RotaryConfig, VisionConfig

MOST_FRAMES_IN_A_PATCH = 64
TEXT_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}


def text_section(config: Config) -> Config:
    """Older files are flat. Either level may say that the embeddings are tied."""
    text = config.section("text_config") if "text_config" in config else config
    tied = config.flag("tie_word_embeddings", False) or text.flag("tie_word_embeddings", False)
    vision = config.section("vision_config")
    if "out_hidden_size" in vision and "hidden_size" in text:
        width = text.count("hidden_size")
        vision.require(vision.count("out_hidden_size") == width, "out_hidden_size", f"the text's hidden_size, {width}")
    return Config({**text.values, "tie_word_embeddings": tied}, text.path)


def on_three_axes(
    decoder: DecoderConfig,
    text: Config,
    order: Callable[[RotaryConfig, Sequence[int]], RotaryConfig],
    default: list[int],
) -> DecoderConfig:
    windowed = decoder.window and decoder.windowed_layers  # the references of these families differ on it
    text.require(not windowed, "use_sliding_window", "false in a vision model")
    rope, pairs = rope_section(text), len(decoder.rotary.frequencies)
    sections = rope.integers("mrope_section", default)
    valid = len(sections) == 3 and min(sections) > 0 and sum(sections) == pairs
    rope.require(valid, "mrope_section", f"three counts that add up to {pairs}")
    return dataclasses.replace(decoder, rotary=order(decoder.rotary, sections))


def read_decoder(config: Config) -> DecoderConfig:
    text = text_section(config).over(TEXT_DEFAULTS)
    return on_three_axes(qwen2.read_decoder(text), text, sectioned, [16, 24, 24])


def read_patches(vision: Config, processor: Config, size: int) -> PatchConfig:
    patch = read_patch(
        processor, vision.count("patch_size", size), vision.count("spatial_merge_size", 2), CLIP_MEAN, CLIP_STD
    )
    return dataclasses.replace(patch, frames=bounded(vision, "temporal_patch_size", MOST_FRAMES_IN_A_PATCH, 2))


def processors(checkpoint: Checkpoint) -> tuple[Config, Config]:
    """For images and for videos. Older checkpoints have one file for both."""
    image = checkpoint.processor("image_processor", "preprocessor_config.json")
    return image, checkpoint.processor("video_processor", "video_preprocessor_config.json", "preprocessor_config.json")


def check_video_processor(image: Config, video: Config, mean: list[float], std: list[float]) -> None:
    """Frames take the same way to the tower as images. `mean` and `std` are the video processor's defaults."""
    pictures, frames = read_patch(image, 1, 1, CLIP_MEAN, CLIP_STD), read_patch(video, 1, 1, mean, std)
    if not (video.values or pictures == frames):
        raise CheckpointError("the checkpoint has no preprocessor_config.json, which says how pixels are normalised")
    alike = "as for images, since a video cannot have its own"
    for key, one, other in (("image_mean", pictures.mean, frames.mean), ("image_std", pictures.std, frames.std)):
        video.require(np.allclose(one, other, rtol=1e-6), key, f"{alike} (nor its own rescale_factor or do_normalize)")
    filters = {read_resampling(processor, Resampling.BICUBIC) for processor in (image, video)}
    video.require(len(filters) == 1, "resample", alike)


def read_axial_rotary(vision: Config, width: int, heads: int, key: str) -> RotaryConfig:
    """Half of a head's channel pairs turn with the patch's row, and half with its column. `key` names the heads."""
    wanted = f"a divisor of a quarter of the width, {width}, that leaves a head at most {MOST_CHANNELS} wide"
    vision.require(width % (4 * heads) == 0 and width // heads <= MOST_CHANNELS, key, wanted)
    rope_section(vision).choice("rope_type", dict.fromkeys(("axial", "default")))
    frequencies = plain_frequencies(
        read_theta(rope_section(vision), "rope_theta", 10000.0), width // heads // 2
    ).tolist()
    return RotaryConfig(frequencies=tuple(frequencies * 2), axes=(0,) * len(frequencies) + (1,) * len(frequencies))


def read_tower(vision: Config, patch: PatchConfig, width: int, depth: int, mlp: MlpConfig) -> VisionConfig:
    heads = vision.count("num_heads", 16)
    return VisionConfig(
        patch=patch,
        layers=vision.count("depth", depth),
        width=width,
        heads=heads,
        mlp=mlp,
        eps=1e-6,
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        output="attn.proj",
        rotary=read_axial_rotary(vision, width, heads, "num_heads"),
    )


def read_vision(vision: Config, processor: Config) -> VisionConfig:
    width = vision.count("embed_dim", 1280)  # hidden_size is the width of the output
    activation = vision.choice("hidden_act", ACTIVATIONS, "quick_gelu")
    hidden = int(width * vision.number("mlp_ratio", 4))
    mlp = MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None)
    return read_tower(vision, read_patches(vision, processor, 14), width, 32, mlp)
