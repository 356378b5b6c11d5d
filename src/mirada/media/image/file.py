"""Opens and loads an image file by its content, under our limit on pixels in place of Pillow's.

Two headers are read by hand. Pillow allocates a WebP's canvas before it tells the size, and a HEIC must be recognised
where pillow-heif is not installed, so that the refusal can name the extra.
"""

import contextlib
import struct
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, Any, BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.utils.extras import missing_extra
from mirada.media.fetch.sources import Content, open_file
from mirada.media.image import jpeg, jpeg2000, png, tiff
from mirada.media.image.levels import Warn
from mirada.media.memory import rule_out_memory

# Pillow knows more, but some of those run other programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
FORMATS = (*_PILLOW_FORMATS, "HEIC", "PDF")
HEIF_BRANDS = ("heic", "heix", "heim", "heis", "hevc", "hevx", "hevm", "hevs", "mif1", "msf1")

_PIXEL_BYTES = 16  # A decoder takes at most this, if it holds the picture beside Pillow's copy.
_PILLOW_FAULTS = (OSError, ValueError, SyntaxError, IndexError, struct.error)

_limits: ContextVar[Limits | None] = ContextVar("limits", default=None)
_pillows_check = Image._decompression_bomb_check


class UnknownFormat(RequestError):
    """The file is no image at all, as opposed to a damaged one."""


def check_pixels(size: tuple[int, int], limits: Limits) -> None:
    limits.check("pixels", size[0] * size[1], f"the image is {size[0]}x{size[1]}")


def _check_for_pillow(size: tuple[int, int], *more: Any, **options: Any) -> None:
    limits = _limits.get()
    if limits is None:
        _pillows_check(size, *more, **options)
    else:
        check_pixels(size, limits)


# Pillow calls this before it allocates, also for a picture that is larger than its file's header says. Its own limit
# is one global, below a phone's 200 megapixels: raising that would leave the rest of the process unguarded.
Image._decompression_bomb_check = _check_for_pillow


@contextlib.contextmanager
def guarded_pillow(limits: Limits, pixels: int = 0) -> Iterator[None]:
    """Within it, and in this thread alone, Pillow keeps to `limits` and its faults are refusals.

    `pixels` says how many are being decoded.
    """
    token = _limits.set(limits)
    try:
        yield
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnknownFormat(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        rule_out_memory(_PIXEL_BYTES * pixels)
        raise RequestError(f"the image is damaged or cut off: {' '.join(str(error).split())[:300]}") from None
    finally:
        _limits.reset(token)


def open_image(file: BinaryIO, limits: Limits) -> Image.Image:
    canvas = _webp_canvas(file)
    check_pixels(canvas, limits)
    with guarded_pillow(limits, canvas[0] * canvas[1]):
        image = _open(file, limits)
        check_pixels(image.size, limits)
        tags = getattr(image, "tag_v2", None)
        if tags:
            # A TIFF's tiles are decoded whole, however small the image is.
            width = tags.get(ExifTags.Base.TileWidth, 0)
            height = tags.get(ExifTags.Base.TileLength, 0)
            limits.check("pixels", width * height, f"the image has tiles of {width}x{height}")
        return image


def _open(file: BinaryIO, limits: Limits) -> Image.Image:
    head = file.read(8)
    file.seek(0)
    if _is_heif(file):
        return _open_heif(file, limits)
    if head.startswith(tiff.MARKS):
        return tiff.TiffFile(file)
    try:
        return Image.open(file, formats=_PILLOW_FORMATS)
    except RequestError:
        raise
    except _PILLOW_FAULTS:  # The fault may lie in the metadata alone.
        if head.startswith(png.MARK):
            return png.open_plainly(_whole(file))
        if head.startswith(jpeg.MARK):
            return jpeg.open_plainly(_whole(file))
        raise


def load_image(image: Image.Image, limits: Limits, warn: Warn) -> Image.Image:
    """Gives the image itself, or another with its pixels. For use within `guarded_pillow`."""
    file = getattr(image, "fp", None)  # It is None once the image is loaded.
    if isinstance(image, jpeg.DeepJpeg):
        return image.decoded()
    if file and isinstance(image, tiff.TiffFile) and not image.by_pillow:
        return image.decoded(_whole(file), limits, warn)
    if file and isinstance(image, PngImageFile) and not image.tell():
        return _load_png(image, file)
    if file and isinstance(image, JpegImageFile) and not image.tell():
        return _load_jpeg(image, file, warn)
    if file and image.format == "JPEG2000":
        return jpeg2000.load(image, _whole(file))
    image.load()
    return image


def _load_png(image: PngImageFile, file: IO[bytes]) -> Image.Image:
    try:
        png.load(image)
    except _PILLOW_FAULTS:  # Metadata may follow the pixels too.
        image = png.open_plainly(_whole(file))
        png.load(image)
    return image


def _load_jpeg(image: JpegImageFile, file: IO[bytes], warn: Warn) -> Image.Image:
    try:
        image.load()
    except OSError:
        whole = jpeg.load_if_whole(_whole(file))
        if whole:
            return whole
        raise
    if not file.closed and jpeg.ends_in_filler(image) and not jpeg.load_if_whole(_whole(file)):
        warn("the image's data ends early, and the rest of it is grey")
    return image


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def is_image(content: Content, limits: Limits) -> bool:
    """By its header alone."""
    try:
        with open_file(content, limits) as file:
            if not _is_heif(file):
                open_image(file, limits)
    except (RequestError, OSError) as error:  # Any other fault is an image's, which `ImageItem` names.
        return not isinstance(error, UnknownFormat)
    return True


def _webp_canvas(file: BinaryIO) -> tuple[int, int]:
    """Its width and height, or zeros for another format."""
    head = file.read(30)
    file.seek(0)

    def bits(start: int, count: int) -> int:
        return (int.from_bytes(head, "little") >> start) % (1 << count)

    kind = head[8:16]
    if kind == b"WEBPVP8X":  # The extended form.
        return bits(192, 24) + 1, bits(216, 24) + 1
    if kind == b"WEBPVP8L":  # The lossless form.
        return bits(168, 14) + 1, bits(182, 14) + 1
    if kind == b"WEBPVP8 ":
        return bits(208, 14), bits(224, 14)
    return 0, 0


def _is_heif(file: BinaryIO) -> bool:
    head = file.read(64)
    file.seek(0)
    brands = head[8 : int.from_bytes(head[:4])].decode("latin-1")
    return head[4:8] == b"ftyp" and brands[:4] in HEIF_BRANDS and "avif" not in brands and "avis" not in brands


def _open_heif(file: BinaryIO, limits: Limits) -> Image.Image:
    """The plug-in turns the picture upright. It is not registered, which would change `Image.open` for all."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise RequestError(missing_extra("heif", "a HEIC image")) from None
    try:
        return HeifImageFile(file)
    except _PILLOW_FAULTS:
        from mirada.media.video.opening import first_frame  # That module imports this one.

        with contextlib.suppress(RequestError):  # A sequence need not have a still picture beside its frames.
            return first_frame(_whole(file), limits)
        raise
