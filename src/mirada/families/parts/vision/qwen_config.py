"""Reads the configs of Qwen's vision towers and processors, which the families of other makers have taken over too."""

import dataclasses
from dataclasses import dataclass

from mirada.checkpoint.config import Config
from mirada.families.parts.limits import MOST_CHANNELS, MOST_FRAMES_IN_A_PATCH, bounded
from mirada.families.parts.text.rope import plain_frequencies, read_theta, rope_section
from mirada.families.parts.video.frames import FrameOptions
from mirada.families.parts.vision.budget import (
    CONTEXT_TOKENS,
    FRAME_TOKENS,
    FrameBudget,
    FrameCap,
    PixelBounds,
    VideoBudget,
)
from mirada.families.parts.vision.options import VisionOptions
from mirada.families.parts.vision.pixels import CLIP_MEAN, CLIP_STD, read_patch, token_side
from mirada.layers.config import ACTIVATIONS, MlpConfig, PatchConfig, RotaryConfig, VisionConfig


@dataclass(frozen=True)
class DeepStackConfig:
    """What Qwen3-VL adds to the tower."""

    table_size: int
    """The learned positions, of a square of patches."""
    layers: tuple[int, ...]
    """The tower's layers whose outputs are added after the decoder's first ones."""

    @classmethod
    def read(cls, vision: Config) -> "DeepStackConfig":
        layers = vision.integers("deepstack_visual_indexes", [8, 16, 24])
        valid = len(set(layers)) == len(layers) and all(layer >= 0 for layer in layers)
        vision.require(valid, "deepstack_visual_indexes", "layers from 0 on, without repeats")
        return cls(vision.count("num_position_embeddings", 2304), layers)


def read_qwen_patch(vision: Config, processor: Config, default_size: int) -> PatchConfig:
    size = vision.count("patch_size", default_size)
    merge = vision.count("spatial_merge_size", 2)
    frames = bounded(vision, "temporal_patch_size", MOST_FRAMES_IN_A_PATCH, 2)
    return dataclasses.replace(read_patch(processor, size, merge, CLIP_MEAN, CLIP_STD), frames=frames)


def read_axial_rotary(
    vision: Config, width: int, heads: int, heads_key: str, default_theta: float = 10000.0
) -> RotaryConfig:
    """Half of a head's channel pairs turn with the patch's row, and half with its column."""
    wanted = f"a divisor of a quarter of the width, {width}, that leaves a head at most {MOST_CHANNELS} wide"
    vision.require(width % (4 * heads) == 0 and width // heads <= MOST_CHANNELS, heads_key, wanted)
    rope = rope_section(vision)
    rope.choice("rope_type", dict.fromkeys(("axial", "default")))
    theta = read_theta(rope, "rope_theta", default_theta)
    frequencies = tuple(plain_frequencies(theta, width // heads // 2).tolist())
    return RotaryConfig(frequencies=frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies))


def read_qwen_tower(vision: Config, patch: PatchConfig, width: int, mlp: MlpConfig, default_depth: int) -> VisionConfig:
    """What all generations share: layer norms, one matrix for queries, keys and values, and an axial rotary."""
    heads = vision.count("num_heads", 16)
    return VisionConfig(
        patch=patch,
        layers=vision.count("depth", default_depth),
        width=width,
        heads=heads,
        mlp=mlp,
        eps=1e-6,
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        output="attn.proj",
        rotary=read_axial_rotary(vision, width, heads, "num_heads"),
    )


def read_qwen2_5_tower(vision: Config, processor: Config) -> VisionConfig:
    """It has RMS norms and a gated MLP, and most of its layers attend within windows."""
    patch = read_qwen_patch(vision, processor, default_size=14)
    activation = vision.choice("hidden_act", ACTIVATIONS, "silu")
    mlp = MlpConfig(hidden=vision.count("intermediate_size", 3420), activation=activation, bias=True)
    tower = read_qwen_tower(vision, patch, vision.count("hidden_size", 3584), mlp, default_depth=32)
    window = vision.count("window_size", 112) // token_side(patch)
    vision.require(window > 0, "window_size", "at least one token wide")
    full_layers = frozenset(vision.integers("fullatt_block_indexes", [7, 15, 23, 31]))
    return dataclasses.replace(tower, centred=False, window=window, full_layers=full_layers)


def read_qwen3_tower(vision: Config, processor: Config) -> VisionConfig:
    patch = read_qwen_patch(vision, processor, default_size=16)
    mlp = MlpConfig(
        hidden=vision.count("intermediate_size", 4304),
        activation=vision.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        bias=True,
        up="linear_fc1",
        down="linear_fc2",
        gate=None,
    )
    return read_qwen_tower(vision, patch, vision.count("hidden_size", 1152), mlp, default_depth=27)


def read_qwen_image_budget(image: Config) -> FrameBudget:
    return FrameBudget(PixelBounds.read(image, 56 * 56, 1280 * 28 * 28))


def read_qwen_frames(video: Config) -> FrameOptions:
    return FrameOptions.read(video, fps=2, min_frames=4, max_frames=768)


def read_qwen2_cap(video: Config, context: int) -> FrameCap:
    """It is on, since the published checkpoints give each frame the budget of an image."""
    return FrameCap.read(video, capped=True, tokens=CONTEXT_TOKENS, context=context)


def read_qwen2_options(image: Config, video: Config, context: int) -> VisionOptions:
    each_frame = PixelBounds.read(video, 128 * 28 * 28, FRAME_TOKENS * 28 * 28)
    return VisionOptions(
        image=read_qwen_image_budget(image),
        video=FrameBudget(each_frame, read_qwen2_cap(video, context)),
        frames=read_qwen_frames(video),
    )


def read_qwen3_options(image: Config, video: Config, context: int) -> VisionOptions:
    whole_video = PixelBounds.read_size(video, 128 * 32 * 32, FRAME_TOKENS * 32 * 32)
    # The cap is off as in the reference, since the checkpoint's own bound is for the whole video.
    cap = FrameCap.read(video, capped=False, tokens=FRAME_TOKENS, context=context)
    return VisionOptions(
        image=read_qwen_image_budget(image),
        video=VideoBudget(whole_video, cap),
        frames=read_qwen_frames(video),
    )
