"""What every family with a vision tower does in the same way: it reads a processor's settings, and cuts tiles."""

import itertools

import numpy as np
from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.layers.config import PatchConfig
from mirada.media.image.item import Picture

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
HALVES = [0.5, 0.5, 0.5]
"""As both mean and standard deviation, it brings pixels to the range from -1 to 1."""


def image_processor(checkpoint: Checkpoint) -> Config:
    return checkpoint.processor("image_processor", "preprocessor_config.json")


def read_processors(
    checkpoint: Checkpoint, video_mean: list[float] = CLIP_MEAN, video_std: list[float] = CLIP_STD
) -> tuple[Config, Config]:
    """For images and for videos, checked against each other. Older checkpoints have one file for both."""
    image = image_processor(checkpoint)
    video = checkpoint.processor("video_processor", "video_preprocessor_config.json", "preprocessor_config.json")
    check_video_processor(image, video, video_mean, video_std)
    return image, video


def read_patch(processor: Config, size: int, merge: int, mean: list[float], std: list[float]) -> PatchConfig:
    """`mean` and `std` are the family's defaults."""
    scale = processor.positive("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0
    if processor.flag("do_normalize", True):
        means = processor.per_channel("image_mean", mean)
        stds = processor.per_channel("image_std", std)
    else:
        means = (0.0, 0.0, 0.0)
        stds = (1.0, 1.0, 1.0)
    processor.require(all(stds), "image_std", "without zeros")
    return PatchConfig(
        size=size,
        merge=merge,
        mean=tuple(value / scale for value in means),
        std=tuple(value / scale for value in stds),
    )


def token_side(patch: PatchConfig) -> int:
    """The side of the square of pixels that becomes one token."""
    return patch.size * patch.merge


def read_resampling(processor: Config, default: Resampling) -> Resampling:
    value = processor.get("resample", default)
    processor.require(value in list(Resampling), "resample", "the number of one of Pillow's filters")
    return Resampling(value)


def crop_tiles(picture: Picture, tile: int) -> list[Picture]:
    """Squares of that side, row by row."""
    corners = itertools.product(range(0, picture.height, tile), range(0, picture.width, tile))
    return [picture.crop((left, top, left + tile, top + tile)) for top, left in corners]


def check_video_processor(image: Config, video: Config, mean: list[float], std: list[float]) -> None:
    """Frames take the same way to the tower as images. `mean` and `std` are the video processor's defaults."""
    for_images = read_patch(image, 1, 1, CLIP_MEAN, CLIP_STD)
    for_frames = read_patch(video, 1, 1, mean, std)
    if not video.values and for_images != for_frames:
        raise CheckpointError("the checkpoint has no preprocessor_config.json, which says how pixels are normalised")
    alike = "as for images, since a video cannot have its own"
    normalised_alike = f"{alike} (nor its own rescale_factor or do_normalize)"
    video.require(np.allclose(for_images.mean, for_frames.mean, rtol=1e-6), "image_mean", normalised_alike)
    video.require(np.allclose(for_images.std, for_frames.std, rtol=1e-6), "image_std", normalised_alike)
    same_filter = read_resampling(image, Resampling.BICUBIC) == read_resampling(video, Resampling.BICUBIC)
    video.require(same_filter, "resample", alike)
