"""Gives a picture the colours that its ICC profile states."""

import functools
import io
import itertools
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

# Models are trained and checked with profiles ignored, and most photos have one that is close to sRGB. Those are left
# alone: Display P3 and Adobe RGB move the colours below by about 6 levels on average, and ProPhoto RGB by over 20.
_MUTED_COLOURS = np.array([list(itertools.product((64, 112, 160), repeat=3))], np.uint8)
_CLOSE_LEVELS = 10


def in_srgb(image: Image.Image) -> Image.Image:
    """The image itself where its profile is missing, damaged or close to sRGB. Otherwise RGB, without transparency."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes):
        return image
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    transform = _transform(profile, mode)
    return transform.apply(image if image.mode == mode else image.convert(mode)) if transform else image


@functools.lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":  # What colours the inks give is known only from the profile.
        return transform
    sample = Image.fromarray(_MUTED_COLOURS).convert(mode)
    moved = np.asarray(transform.apply(sample), int) - np.asarray(sample.convert("RGB"))
    return transform if np.abs(moved).mean() > _CLOSE_LEVELS else None
