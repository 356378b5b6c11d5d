"""Makes a decoded frame look as a player shows it: upright, with square pixels and true colours."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import Size
from mirada.media.image import Picture, to_rgb
from mirada.media.memory import rule_out_memory
from mirada.media.video_item import check_size

_T = Image.Transpose
# By whether the display matrix swaps the axes, then whether it reverses the stored x, and the stored y.
_UPRIGHT = {
    (False, True, False): _T.FLIP_LEFT_RIGHT,
    (False, False, True): _T.FLIP_TOP_BOTTOM,
    (False, True, True): _T.ROTATE_180,
    (True, False, False): _T.TRANSPOSE,
    (True, True, False): _T.ROTATE_90,
    (True, False, True): _T.ROTATE_270,
    (True, True, True): _T.TRANSVERSE,
}
_HDR_CURVES = (16, 18)  # PQ and HLG


class Display:
    def __init__(self, first: av.VideoFrame, pixel_aspect: Fraction | None, limits: Limits) -> None:
        self._aspect, self._limits = pixel_aspect or Fraction(1), limits
        orientation = _orientation(first)
        self._turn = _UPRIGHT.get(orientation)
        self._flat = self._stretched(first)
        self.size = Size(*self._flat[::-1]) if orientation[0] else self._flat
        hdr = first.color_trc in _HDR_CURVES
        self.warnings = ("the video is HDR and is not tone-mapped, so its colours look pale",) * hdr

    def picture(self, frame: av.VideoFrame, converter: VideoReformatter) -> Picture:
        picture = _rgb(frame, converter).resize(self._stretched(frame), Image.Resampling.BICUBIC)
        if picture.size != self._flat:  # the size changed in mid-stream
            picture = _fitted(picture, self._flat)
        return picture if self._turn is None else picture.transpose(self._turn)

    def _stretched(self, frame: av.VideoFrame) -> Size:
        size = Size(max(1, round(frame.width * self._aspect)), frame.height)
        check_size(size, self._limits)
        return size


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """To the nearest quarter turn. PyAV's `rotation` would lose a mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _rgb(frame: av.VideoFrame, converter: VideoReformatter) -> Picture:
    see_through = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    layout = "rgba" if see_through else "rgb24"
    for colours in (None, Colorspace.ITU709):  # FFmpeg refuses some rare or invalid colour tags
        try:
            converted = converter.reformat(frame, format=layout, src_colorspace=colours, threads=1)
        except av.FFmpegError:
            rule_out_memory(8 * frame.width * frame.height)
            continue
        return to_rgb(Image.fromarray(converted.to_ndarray()))
    raise RequestError(f"the video's pixel format, {frame.format.name}, is not supported")


def _fitted(picture: Picture, size: Size) -> Picture:
    """Keeps its shape, between black bars."""
    scale = min(size.width / picture.width, size.height / picture.height)
    inner = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    canvas = Image.new("RGB", size)
    canvas.paste(inner, ((size.width - inner.width) // 2, (size.height - inner.height) // 2))
    return canvas
