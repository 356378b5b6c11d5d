"""Opens an image from its header, and decodes it to upright RGB."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.core.media import WHITE, Colour, ImageProbe, Size
from mirada.media.image_file import check_pixels, open_image, reading
from mirada.media.sources import is_source, read_source

Picture = Image.Image

_T = Image.Transpose
_UPRIGHT = {
    2: _T.FLIP_LEFT_RIGHT,
    3: _T.ROTATE_180,
    4: _T.FLIP_TOP_BOTTOM,
    5: _T.TRANSPOSE,
    6: _T.ROTATE_270,
    7: _T.TRANSVERSE,
    8: _T.ROTATE_90,
}
_SIDEWAYS = (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)


class ImageItem:
    def __init__(self, item: Any, limits: Limits = DEFAULT_LIMITS, background: Colour = WHITE) -> None:
        """From a path, URL, bytes, PIL image or array."""
        self._limits, self._background = limits, background
        self._held = (
            item if isinstance(item, Picture) else read_source(item, limits) if is_source(item) else picture_of(item)
        )
        image = self._open()
        width, height = image.size
        if not width * height:
            raise RequestError(f"the image is {width}x{height}, and has no pixels")
        check_pixels(image.size, limits)
        several = False
        with contextlib.suppress(RequestError), reading(limits):  # damage shows when the image is decoded
            self._turn = _turn_of(image)
            several = image.format != "MPO" and getattr(image, "is_animated", False)
        size = Size(height, width) if self._turn in _SIDEWAYS else Size(width, height)
        self.probe = ImageProbe(size, ("the file has several frames or pages, and only one is used",) * several)

    def decode(self, warn: Callable[[str], None] = lambda warning: None) -> Picture:
        """`warn` is told what only the pixels show."""
        picture = self._open()
        with reading(self._limits, picture.width * picture.height):
            picture.load()
            picture = to_rgb(picture, self._background)
        return picture if self._turn is None else picture.transpose(self._turn)

    def _open(self) -> Picture:
        """Anew each time, so that the item keeps no decoded pixels alive."""
        if isinstance(self._held, bytes):
            return open_image(io.BytesIO(self._held), self._limits)
        return self._held


def _turn_of(image: Picture) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    with contextlib.suppress(Exception):  # damaged metadata is ignored
        return _UPRIGHT.get(Picture.getexif(image).get(ExifTags.Base.Orientation, 1))  # PNG's own would decode it all
    return None


def picture_of(item: Any) -> Picture:
    """From [height, width], [height, width, channels] or [channels, height, width]: 0 to 255, or floats to 1."""
    if not hasattr(item, "__array__"):
        raise RequestError(f"an image is a path, URL, bytes, PIL image or array, not {type(item).__name__}")
    try:
        array = np.asarray(item)
    except (TypeError, RuntimeError) as error:
        raise RequestError(f"the image array cannot be read: {error}") from None
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or array.dtype.kind not in "buif" or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise RequestError(
            f"an image array is [height, width, channels] numbers, not {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(_to_bytes(array))


def _to_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    white = 65535 if array.dtype.name == "uint16" else 1 if array.dtype.kind in "bf" and high <= 1 else 255
    if not 0 <= low <= high <= white:
        raise RequestError(f"pixel values must be from 0 to 255, or from 0 to 1, not from {low} to {high}")
    scaled: np.ndarray = np.rint(array.astype(np.float32) * (255 / white))
    return scaled.astype(np.uint8)


def to_rgb(image: Picture, background: Colour = WHITE) -> Picture:
    """Transparency is laid over `background`, and deep greys are scaled, not clipped."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        # Mode I has 32 bits and no stated range, except from a PPM file, where it is always 16 bits.
        deep = image.mode == "I" and (image.format == "PPM" or (values.min() >= 0 and 255 < values.max() <= 65535))
        image = Image.fromarray(_to_bytes(values.astype(np.uint16) if deep else values))
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, background)
        image.paste(layer, mask=layer)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _as_printed(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_printed(image: Picture) -> Picture:
    """What colours the inks give is known only from the profile."""
    from PIL import ImageCms

    with contextlib.suppress(ImageCms.PyCMSError):  # damaged metadata is ignored
        inks, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    return image
