"""Reads the configs of Gemma 4's encoders. The 12B has no towers, and projects pixels and samples as they are."""

import dataclasses
import math
from dataclasses import dataclass

from mirada.checkpoint.config import Config
from mirada.families.gemma4.pictures import ONES, SOFT_TOKENS, ZEROS
from mirada.families.parts.limits import MOST_CHANNELS, MOST_LAYERS, MOST_WINDOW, bounded
from mirada.families.parts.vision.pixels import read_patch
from mirada.families.parts.vision.qwen_config import read_axial_rotary
from mirada.layers.config import ACTIVATIONS, MlpConfig, PatchConfig, VisionConfig
from mirada.ops.activation import Activation

_VISION_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
}


@dataclass(frozen=True, kw_only=True)
class PictureTowerConfig:
    tower: VisionConfig
    positions: int
    """The patches along a side that have a learned position."""
    clamped: bool
    standardised: bool

    @property
    def patch(self) -> PatchConfig:
        return self.tower.patch


@dataclass(frozen=True, kw_only=True)
class RawPictureConfig:
    """The 12B's. One patch is one token."""

    patch: PatchConfig
    width: int
    positions: int
    """The patches along a side that have a learned position."""
    eps: float


@dataclass(frozen=True, kw_only=True)
class SoundTowerConfig:
    layers: int
    width: int
    heads: int
    bands: int
    channels: tuple[int, ...]
    """Of the two convolutions that subsample."""
    taps: int
    window: int
    """The frames that one attends to, itself included."""
    logit_cap: float
    activation: Activation
    residual_weight: float
    limit: float
    """States are clamped to it before most norms."""
    eps: float
    clamped: bool
    outputs: int


@dataclass(frozen=True, kw_only=True)
class RawSoundConfig:
    """The 12B's."""

    samples: int
    """Of one token."""
    eps: float


def read_pixels(vision: Config, processor: Config) -> PatchConfig:
    """From the image processor or the video processor. Its patches must be the model's."""
    sizes = {"patch_size": 16, "pooling_kernel_size": 3}
    size, merge = (bounded(vision, key, MOST_CHANNELS, default) for key, default in sizes.items())
    for key, default in sizes.items():
        wanted = vision.count(key, default)
        processor.require(processor.count(key, default) == wanted, key, f"the model's {wanted}")
    processor.require(processor.flag("do_resize", True), "do_resize", "true in this family")
    return read_patch(processor, size, merge, ZEROS, ONES)


def read_picture_tower(vision: Config, pixels: PatchConfig) -> PictureTowerConfig:
    vision = vision.over(_VISION_DEFAULTS)
    width = vision.count("hidden_size")
    heads = vision.count("num_attention_heads")
    vision.require(vision.count("num_key_value_heads") == heads, "num_key_value_heads", "num_attention_heads")
    vision.require(vision.count("head_dim") * heads == width, "head_dim", "hidden_size over num_attention_heads")
    rotary = read_axial_rotary(vision, width, heads, "num_attention_heads", default_theta=100.0)
    # The model itself brings the processor's values from between 0 and 1 to between -1 and 1.
    centred = dataclasses.replace(
        pixels,
        mean=tuple(mean + std / 2 for mean, std in zip(pixels.mean, pixels.std, strict=True)),
        std=tuple(std / 2 for std in pixels.std),
    )
    activation = vision.choice("hidden_activation", ACTIVATIONS)
    tower = VisionConfig(
        patch=centred,
        layers=bounded(vision, "num_hidden_layers", MOST_LAYERS),
        width=width,
        heads=heads,
        mlp=MlpConfig(hidden=vision.count("intermediate_size"), activation=activation, bias=False),
        eps=vision.positive("rms_norm_eps", 1e-6),
        norms=("input_layernorm", "pre_feedforward_layernorm"),
        qkv=("q_proj", "k_proj", "v_proj"),
        output="o_proj",
        centred=False,
        rotary=dataclasses.replace(rotary, axes=rotary.axes[::-1]),  # The column comes first.
    )
    return PictureTowerConfig(
        tower=tower,
        positions=_read_positions(vision, "position_embedding_size", 10240, pixels.merge),
        clamped=vision.flag("use_clipped_linears", False),
        standardised=vision.flag("standardize", False),
    )


def read_raw_pictures(vision: Config, pixels: PatchConfig) -> RawPictureConfig:
    width = vision.count("mm_embed_dim", 3840)
    vision.require(vision.count("output_proj_dims", 3840) == width, "output_proj_dims", f"mm_embed_dim, {width}")
    return RawPictureConfig(
        patch=dataclasses.replace(pixels, size=pixels.size * pixels.merge, merge=1),
        width=width,
        positions=_read_positions(vision, "mm_posemb_size", 1120, merge=1),
        eps=vision.positive("rms_norm_eps", 1e-6),
    )


def read_sound_tower(audio: Config, bands: int) -> SoundTowerConfig:
    """`bands` are those of the feature extractor."""
    width = audio.count("hidden_size", 1024)
    heads = audio.count("num_attention_heads", 8)
    audio.require(width % 2 == 0 and width > 2, "hidden_size", "even, and above 2")
    audio.require(width % heads == 0, "num_attention_heads", f"a divisor of the width, {width}")
    channels = audio.integers("subsampling_conv_channels", [128, 32])
    # The reference takes the first convolution's channels for the number of bands.
    fits = len(channels) == 2 and min(channels) > 0 and channels[0] // 4 == math.ceil(bands / 4)
    audio.require(fits, "subsampling_conv_channels", f"two counts, the first of them the {bands} bands")
    window = bounded(audio, "attention_context_left", MOST_WINDOW, 13) - 1
    audio.require(window > 0, "attention_context_left", "at least 2")
    audio.require(audio.get("attention_context_right", 0) == 0, "attention_context_right", "0")
    # With any other chunk, the reference gives a distance the embedding of another.
    chunk = audio.count("attention_chunk_size", 12)
    audio.require(chunk in (window, window + 1), "attention_chunk_size", "attention_context_left, or one less")
    return SoundTowerConfig(
        layers=bounded(audio, "num_hidden_layers", MOST_LAYERS, 12),
        width=width,
        heads=heads,
        bands=bands,
        channels=channels,
        taps=audio.count("conv_kernel_size", 5),
        window=window,
        logit_cap=audio.positive("attention_logit_cap", 50.0),
        activation=audio.choice("hidden_act", ACTIVATIONS, "silu"),
        residual_weight=audio.number("residual_weight", 0.5),
        limit=audio.positive("gradient_clipping", 1e10),
        eps=audio.positive("rms_norm_eps", 1e-6),
        clamped=audio.flag("use_clipped_linears", True),
        outputs=audio.count("output_proj_dims", 1536),
    )


def read_raw_sound(audio: Config, extractor: Config) -> RawSoundConfig:
    samples = bounded(audio, "audio_embed_dim", MOST_WINDOW, 640)
    key = "audio_samples_per_token"
    extractor.require(extractor.count(key, 640) == samples, key, f"the model's audio_embed_dim, {samples}")
    extractor.require(extractor.get("sampling_rate", 16_000) == 16_000, "sampling_rate", "16000")
    return RawSoundConfig(samples=samples, eps=audio.positive("rms_norm_eps", 1e-6))


def _read_positions(vision: Config, key: str, default: int, merge: int) -> int:
    positions = vision.count(key, default)
    least = SOFT_TOKENS[0] * merge
    vision.require(positions >= least, key, f"at least {least}")
    return positions
