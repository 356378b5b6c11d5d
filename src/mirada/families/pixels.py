"""The processor settings that every family with a vision tower reads in the same way."""

from PIL.Image import Resampling

from mirada.checkpoint.config import Config
from mirada.layers.config import PatchConfig

CLIP_MEAN, CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


def read_patch(processor: Config, size: int, merge: int, mean: list[float], std: list[float]) -> PatchConfig:
    """`mean` and `std` are the family's defaults."""
    scale = processor.positive("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1.0
    normalise = processor.flag("do_normalize", True)
    means = processor.per_channel("image_mean", mean) if normalise else (0.0,) * 3
    stds = processor.per_channel("image_std", std) if normalise else (1.0,) * 3
    processor.require(all(stds), "image_std", "without zeros")
    return PatchConfig(size=size, merge=merge, mean=tuple(m / scale for m in means), std=tuple(s / scale for s in stds))


def read_resampling(processor: Config, default: Resampling) -> Resampling:
    value = processor.get("resample", default)
    processor.require(value in list(Resampling), "resample", "the number of one of Pillow's filters")
    return Resampling(value)
