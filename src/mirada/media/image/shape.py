"""What makes a picture upright and its pixels square, from its header alone."""

import contextlib
from dataclasses import dataclass
from typing import Any

from PIL import ExifTags, Image

from mirada.core.media import Size
from mirada.media.image.tiff import TiffFile

# By the value of the EXIF tag.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (
    Image.Transpose.TRANSPOSE,
    Image.Transpose.ROTATE_270,
    Image.Transpose.TRANSVERSE,
    Image.Transpose.ROTATE_90,
)
# Less than the first is rounding. No scanner or fax goes past the second, but a field that was left at 1 does.
_LEAST_STRETCH = 1.02
_MOST_STRETCH = 8
_LEAST_TO_MENTION = 1.1  # A screen's own resolution often differs a little across and down.
_FAX_DPI = {98, 100, 196, 200, 203, 204, 391, 400, 406, 408}


@dataclass(frozen=True)
class ImageShape:
    stretched: Size
    """With square pixels, but not yet turned."""
    turn: Image.Transpose | None
    warnings: tuple[str, ...]

    @property
    def size(self) -> Size:
        return Size(*self.stretched[::-1]) if self.turn in _SIDEWAYS else self.stretched

    def apply(self, picture: Image.Image) -> Image.Image:
        if picture.size != self.stretched:
            picture = picture.resize(self.stretched, Image.Resampling.BICUBIC)
        return picture if self.turn is None else picture.transpose(self.turn)


def shape_of(image: Image.Image) -> ImageShape:
    """Damaged metadata is ignored."""
    turn = None
    with contextlib.suppress(Exception):
        turn = _UPRIGHT.get(_orientation(image))
    # A picture that was derived from a file keeps its metadata, although it may have been resized since.
    if image.format:
        with contextlib.suppress(Exception):
            return _with_square_pixels(image, turn)
    return ImageShape(Size(*image.size), turn, ())


def _orientation(image: Image.Image) -> Any:
    if isinstance(image, TiffFile):
        return image.tag_v2.get(ExifTags.Base.Orientation)
    if image.format == "TIFF":  # The user opened it, and Pillow turns it.
        return None
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own method would decode it all.


def _with_square_pixels(image: Image.Image, turn: Image.Transpose | None) -> ImageShape:
    """The coarser axis is enlarged, so that no detail is lost."""
    width, height = image.size
    aspect = _pixel_aspect(image)
    if _is_oblong(aspect):
        stretched = Size(round(width * max(1, aspect)), round(height * max(1, 1 / aspect)))
        warning = f"the image's pixels are not square, so its {width}x{height} were stretched to the true shape"
        return ImageShape(stretched, turn, (warning,))
    stated = image.info.get("dpi") or image.info.get("aspect") or image.info.get("jfif_density")
    across, down = stated or (1, 1)
    warning = f"the image states a resolution of {across:.0f} by {down:.0f}, but its pixels are shown square"
    warnings = (warning,) if _is_oblong(across / down, _LEAST_TO_MENTION) else ()
    return ImageShape(Size(width, height), turn, warnings)


def _pixel_aspect(image: Image.Image) -> float:
    """A pixel's width over its height."""
    tags = getattr(image, "tag_v2", None)
    if tags:
        aspect = float(tags[ExifTags.Base.YResolution]) / float(tags[ExifTags.Base.XResolution])
        turned = (image.width > image.height) != (tags[ExifTags.Base.ImageWidth] > tags[ExifTags.Base.ImageLength])
        return 1 / aspect if turned else aspect
    sides = image.info.get("pixel_aspect_ratio")  # A HEIC may have this.
    if sides:
        return float(sides[0] / sides[1])
    # In other formats browsers ignore the resolution, and it is mostly a leftover. A converted fax is the exception.
    across, down = image.info.get("dpi", (1, 1))
    is_fax = image.mode in ("1", "L", "P") and {round(across), round(down)} <= _FAX_DPI
    return float(down / across) if is_fax else 1


def _is_oblong(aspect: float, least: float = _LEAST_STRETCH) -> bool:
    return least <= max(aspect, 1 / aspect) <= _MOST_STRETCH
