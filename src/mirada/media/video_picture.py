"""Makes a decoded frame look as a player shows it: upright, over white, with square pixels and true colours."""

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import Size
from mirada.media.image import Picture, to_rgb
from mirada.media.memory import rule_out_memory
from mirada.media.video_decoder import Decoded
from mirada.media.video_hdr import BT_709, HLG, PQ, tone_map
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


class Display:
    """A screen that is as wide and as high as any frame that it was fitted to."""

    def __init__(self, first: Decoded, limits: Limits, spare_alpha: bool) -> None:
        """With `spare_alpha`, the format does not say whether a pixel's fourth byte is in use. If not, it is 0."""
        self._limits = limits
        self._spare_alpha = spare_alpha
        self._orientation = _orientation(first.frame)
        self._flat = self._stretched(first)
        hdr = first.frame.color_trc in (PQ, HLG)
        self.warnings = ("the video is HDR, and is tone-mapped to the colours of an ordinary screen",) * hdr

    @property
    def size(self) -> Size:
        return Size(*self._flat[::-1]) if self._orientation[0] else self._flat

    def grow_to(self, decoded: Decoded) -> bool:
        """Whether it had to grow. The size of a damaged frame may be part of its damage."""
        if decoded.frame.is_corrupt:
            return False
        before = self._flat
        grown = Size(*map(max, before, self._stretched(decoded)))
        check_size(grown, self._limits)
        self._flat = grown
        return grown != before

    def picture(self, decoded: Decoded, converter: VideoReformatter) -> Picture:
        picture = _coloured(decoded, converter)
        if self._spare_alpha and picture.getbbox(alpha_only=True) is None:
            picture = picture.convert("RGB")
        picture = to_rgb(picture).resize(self._stretched(decoded), Image.Resampling.BICUBIC)
        if picture.size != self._flat:  # the size changed in mid-stream
            picture = _fitted(picture, self._flat)
        turn = _UPRIGHT.get(self._orientation)
        return picture if turn is None else picture.transpose(turn)

    def _stretched(self, decoded: Decoded) -> Size:
        size = Size(max(1, round(decoded.frame.width * decoded.pixel_aspect)), decoded.frame.height)
        check_size(size, self._limits)
        return size


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """To the nearest quarter turn. PyAV's `rotation` would lose a mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def _coloured(decoded: Decoded, converter: VideoReformatter) -> Picture:
    frame = decoded.frame
    picture = _converted(frame, converter)
    if frame.color_trc in (PQ, HLG):
        picture = picture.filter(tone_map(frame.color_trc, frame.color_primaries != BT_709))
    if decoded.alpha is not None:
        # Its values run over the whole range, whatever its tags say.
        full = ColorRange.JPEG
        alpha = decoded.alpha.reformat(format="gray", src_color_range=full, dst_color_range=full, threads=1)
        picture.putalpha(Image.fromarray(alpha.to_ndarray()).resize(picture.size))
    return picture


def _converted(frame: av.VideoFrame, converter: VideoReformatter) -> Picture:
    see_through = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    layout = "rgba" if see_through else "rgb24"
    for colours in (None, Colorspace.ITU709):  # FFmpeg refuses some rare or invalid colour tags
        try:
            converted = converter.reformat(frame, format=layout, src_colorspace=colours, threads=1)
        except av.FFmpegError:
            rule_out_memory(8 * frame.width * frame.height)
            continue
        return Image.fromarray(converted.to_ndarray())
    raise RequestError(f"the video's pixel format, {frame.format.name}, is not supported")


def _fitted(picture: Picture, size: Size) -> Picture:
    """Keeps its shape, between black bars."""
    scale = min(size.width / picture.width, size.height / picture.height)
    inner = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    canvas = Image.new("RGB", size)
    canvas.paste(inner, ((size.width - inner.width) // 2, (size.height - inner.height) // 2))
    return canvas
