"""Opens an image from its header, and decodes it to the RGB picture that a viewer shows."""

import contextlib
import io
from typing import Any

import numpy as np
from PIL import Image

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.core.media import WHITE, Colour, ImageProbe
from mirada.media.fetch.sources import is_source, read_source
from mirada.media.image.file import check_pixels, guarded_pillow, load_image, open_image
from mirada.media.image.levels import Warn, array_levels, in_eight_bits
from mirada.media.image.profile import in_srgb
from mirada.media.image.shape import shape_of
from mirada.media.image.tiff import TiffFile

Picture = Image.Image

_PREMULTIPLIED = {"La": "LA", "RGBa": "RGBA"}


def ignore_warning(warning: str) -> None:
    """For a caller that has no place for warnings."""


class ImageItem:
    def __init__(self, item: Any, limits: Limits = DEFAULT_LIMITS, background: Colour = WHITE) -> None:
        """From a path, URL, bytes, PIL image or array."""
        self._limits = limits
        self._background = background
        warnings: list[str] = []
        if is_source(item):
            item = read_source(item, limits)
        elif not isinstance(item, Picture):
            item = picture_of(item, warnings.append)
        self._held: Picture | bytes = item
        image = self._open()
        if not image.width or not image.height:
            raise RequestError(f"the image is {image.width}x{image.height}, and has no pixels")
        self._shape = shape_of(image)
        check_pixels(self._shape.stretched, limits)
        if isinstance(image, TiffFile) and not image.is_page:
            warnings.append("only the file's thumbnail can be read")
        with contextlib.suppress(RequestError), guarded_pillow(limits):  # Damage shows when it is decoded.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                warnings.append("the file has several frames or pages, and only one is used")
        self.probe = ImageProbe(self._shape.size, (*warnings, *self._shape.warnings))

    def decode(self, warn: Warn = ignore_warning) -> Picture:
        """`warn` is told what only the pixels show."""
        picture = self._open()
        with guarded_pillow(self._limits, picture.width * picture.height):
            picture = to_rgb(load_image(picture, self._limits, warn), self._background, warn)
        picture = self._shape.apply(picture)
        if picture is not self._held:
            # The metadata has been applied, and must not be applied again if this picture is read once more.
            picture.info = {}
        return picture

    def _open(self) -> Picture:
        """A file is opened anew each time, so that the item keeps no decoded pixels alive."""
        if isinstance(self._held, bytes):
            return open_image(io.BytesIO(self._held), self._limits)
        return self._held


def picture_of(item: Any, warn: Warn) -> Picture:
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
    has_image_shape = array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
    if not array.size or array.dtype.kind not in "buif" or not has_image_shape:
        raise RequestError(
            f"an image array is [height, width, channels] numbers, not {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(array_levels(array, warn))


def to_rgb(image: Picture, background: Colour = WHITE, warn: Warn = ignore_warning) -> Picture:
    """In 8 bits and in sRGB, with any transparency laid over `background`."""
    image = in_eight_bits(image, warn)
    if image.mode in _PREMULTIPLIED:
        image = image.convert(_PREMULTIPLIED[image.mode])
    if not image.has_transparency_data:
        image = in_srgb(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
    picture = Image.new("RGB", image.size, background)
    picture.paste(in_srgb(layer), mask=layer)
    is_blank = picture.getcolors(1) == [(image.width * image.height, background)]
    if is_blank:
        clearest, densest = layer.getchannel("A").getextrema()
        if clearest != densest:
            warn("all that the image shows has the colour of the background; set another rgba_background_color")
    return picture
