"""Brings samples of any depth to the 8 bits that a model takes."""

from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image

from mirada.core.errors import RequestError

Warn = Callable[[str], None]

_USUAL_WHITES = (2**8 - 1, 2**16 - 1, 2**32 - 1)
_DARK = 1 / 16  # Data of 12 bits that is stored in 16 stays below this share of white.
_WHITE_IS_ZERO = 0


def array_levels(array: np.ndarray, warn: Warn) -> np.ndarray:
    """An array outside the usual ranges is refused, since it has probably been normalised for a model."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.name == "uint16":
        return levels(array, 2**16 - 1, warn)
    low = array.min()
    high = array.max()
    if not 0 <= low <= high <= 255:
        raise RequestError(f"pixel values must be from 0 to 255, or from 0 to 1, not from {low} to {high}")
    return scaled(array, 0, 1 if array.dtype.kind in "bf" and high <= 1 else 255)


def in_eight_bits(image: Image.Image, warn: Warn) -> Image.Image:
    """Pillow holds only grey at a greater depth, and its own conversion clips that."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    white = None
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    grey = Image.fromarray(levels(values, white, warn, inverted))
    clear = image.info.get("transparency")
    if isinstance(clear, int):
        grey.putalpha(Image.fromarray(values != clear))
    grey.info["icc_profile"] = image.info.get("icc_profile")
    return grey


def levels(values: np.ndarray, white: int | None, warn: Warn, inverted: bool = False) -> np.ndarray:
    """Scales `values`, which is [height, width] or [height, width, channels], to bytes.

    `white` is the largest value that the format can hold, or None where it states no range.
    """
    low, high = _extremes(values)
    start, end = (0, white) if white else _likely_range(low, high, values.dtype.kind == "f")
    if not white and (start, end) not in ((0, 1), (0, 255)):
        ends = "white to black" if inverted else "black to white"
        warn(f"the image has values from {low:g} to {high:g}, and {start:g} to {end:g} was scaled from {ends}")
    elif 0 < high < end * _DARK:
        look = "white" if inverted else "black"
        warn(f"the image has values up to only {high:g} of {end:g}, so it is nearly {look}; scale them to show more")
    return scaled(values, end, start) if inverted else scaled(values, start, end)


def scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """What lies beyond the two is clipped, and what is not a number is black."""
    with np.errstate(all="ignore"):
        result: np.ndarray = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
        result -= black
        result *= 255 / (white - black)
        np.fmax(result, 0, out=result)
        np.fmin(result, 255, out=result)
        np.rint(result, out=result)
    return result.astype(np.uint8)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)


def _likely_range(low: float, high: float, is_float: bool) -> tuple[float, float]:
    """A usual range if the values fill much of it. Otherwise they are measurements, and their own range is shown."""
    if is_float and 0 <= low <= high <= 1:
        return 0, 1
    for white in _USUAL_WHITES:
        if 0 <= low <= high <= white and (low == high or high - low >= white / 2):
            return 0, white
    return (low, high) if low < high else (min(low, 0), max(high, 0))
