"""Opens an image from its header, and decodes it to upright RGB."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe, Size
from mirada.media.sources import Content, is_source, read_source

Picture = Image.Image

MAX_PIXELS = 178_000_000
# Pillow knows more, but some of those run other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")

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

# MAX_PIXELS decides, and gives a refusal instead of a warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageItem:
    def __init__(self, item: Any) -> None:
        """From a path, URL, bytes, PIL image or array."""
        self._image = item if isinstance(item, Picture) else _open(item) if is_source(item) else picture_of(item)
        width, height = self._image.size
        if not 0 < width * height <= MAX_PIXELS:
            raise RequestError(f"the image is {width}x{height}; it must have from 1 to {MAX_PIXELS} pixels")
        self._turn = _turn_of(self._image)
        size = Size(height, width) if self._turn in _SIDEWAYS else Size(width, height)
        several = False
        with contextlib.suppress(Exception):  # damage shows when the image is decoded
            several = self._image.format != "MPO" and getattr(self._image, "is_animated", False)
        self.probe = ImageProbe(size, ("the file has several frames or pages, and only one is used",) * several)

    def decode(self) -> Picture:
        try:
            self._image.load()
            picture = to_rgb(self._image)
        except Exception as error:  # Pillow's decoders raise many kinds
            raise RequestError(f"the image is damaged or cut off: {error}") from None
        return picture if self._turn is None else picture.transpose(self._turn)


def is_image(content: Content) -> bool:
    """By its header alone."""
    try:
        Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=FORMATS).close()
    except Exception as error:  # any other fault is an image's, which `ImageItem` names
        return not isinstance(error, UnidentifiedImageError)
    return True


def _open(source: Any) -> Picture:
    data = read_source(source)
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise RequestError(f"the image has more than the limit of {MAX_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise RequestError(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:
        raise RequestError(f"the image is damaged or cut off: {error}") from None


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


def to_rgb(image: Picture) -> Picture:
    """Transparency is laid over white, and deep greys are scaled, not clipped."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        # Mode I has 32 bits and no stated range, except from a PPM file, where it is always 16 bits.
        deep = image.mode == "I" and (image.format == "PPM" or (values.min() >= 0 and 255 < values.max() <= 65535))
        image = Image.fromarray(_to_bytes(values.astype(np.uint16) if deep else values))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
