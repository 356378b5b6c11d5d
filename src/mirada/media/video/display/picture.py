"""Makes a decoded frame look as a player shows it: upright, over white, with square pixels and true colours."""

import functools
import threading
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import Size
from mirada.media.image.deferred import DeferredPicture
from mirada.media.image.item import Picture, to_rgb
from mirada.media.memory import rule_out_memory
from mirada.media.video.decoder import DecodedFrame
from mirada.media.video.display.hdr import BT_709, HLG, PQ, tone_map
from mirada.media.video.item import check_size

_HDR_WARNING = "the video is HDR, and is tone-mapped to the colours of an ordinary screen"


class _Orientation(NamedTuple):
    """What a frame's display matrix does."""

    swaps_axes: bool = False
    reverses_x: bool = False
    reverses_y: bool = False


_UPRIGHT = {
    _Orientation(reverses_x=True): Image.Transpose.FLIP_LEFT_RIGHT,
    _Orientation(reverses_y=True): Image.Transpose.FLIP_TOP_BOTTOM,
    _Orientation(reverses_x=True, reverses_y=True): Image.Transpose.ROTATE_180,
    _Orientation(swaps_axes=True): Image.Transpose.TRANSPOSE,
    _Orientation(swaps_axes=True, reverses_x=True): Image.Transpose.ROTATE_90,
    _Orientation(swaps_axes=True, reverses_y=True): Image.Transpose.ROTATE_270,
    _Orientation(swaps_axes=True, reverses_x=True, reverses_y=True): Image.Transpose.TRANSVERSE,
}


class Converters(threading.local):
    """A converter for each thread. One is slow to set up, and cannot be shared."""

    def __init__(self) -> None:
        self.own = VideoReformatter()


class Display:
    """A screen that is as wide and as high as any frame that it was fitted to."""

    def __init__(self, first: DecodedFrame, limits: Limits, alpha_may_be_unused: bool) -> None:
        """`alpha_may_be_unused` is for a format that leaves a pixel's fourth byte at 0 where it means nothing."""
        self._limits = limits
        self._alpha_may_be_unused = alpha_may_be_unused
        self._orientation = _orientation(first.frame)
        self._stored_size = self._stretched(first)
        """Before the frames are turned upright."""
        self.warnings: tuple[str, ...] = (_HDR_WARNING,) if first.frame.color_trc in (PQ, HLG) else ()

    @property
    def size(self) -> Size:
        width, height = self._stored_size
        return Size(height, width) if self._orientation.swaps_axes else Size(width, height)

    def grow_to(self, decoded: DecodedFrame) -> bool:
        """Makes the screen large enough for the frame, and says whether it had to grow.

        The size of a damaged frame may be part of its damage, so such a frame does not count.
        """
        if decoded.frame.is_corrupt:
            return False
        before = self._stored_size
        needed = self._stretched(decoded)
        grown = Size(max(before.width, needed.width), max(before.height, needed.height))
        check_size(grown, self._limits)
        self._stored_size = grown
        return grown != before

    def picture(self, decoded: DecodedFrame, converters: Converters) -> Picture:
        """The frame is converted by the thread that first uses the picture."""
        make = functools.partial(self._shown, decoded, self._stretched(decoded), self._stored_size, converters)
        return DeferredPicture(self.size, make)

    def _shown(self, decoded: DecodedFrame, stretched: Size, screen: Size, converters: Converters) -> Picture:
        picture = _coloured(decoded, converters.own)
        if self._alpha_may_be_unused and picture.getbbox(alpha_only=True) is None:
            picture = picture.convert("RGB")
        picture = to_rgb(picture)
        if picture.size != stretched:
            picture = picture.resize(stretched, Image.Resampling.BICUBIC)
        if picture.size != screen:  # The size has changed in mid-stream.
            picture = _fitted(picture, screen)
        turn = _UPRIGHT.get(self._orientation)
        return picture if turn is None else picture.transpose(turn)

    def _stretched(self, decoded: DecodedFrame) -> Size:
        size = Size(max(1, round(decoded.frame.width * decoded.pixel_aspect)), decoded.frame.height)
        check_size(size, self._limits)
        return size


def _orientation(frame: av.VideoFrame) -> _Orientation:
    """To the nearest quarter turn. PyAV's `rotation` would lose a mirroring."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return _Orientation(swaps_axes=True, reverses_x=b < 0, reverses_y=c < 0)
    return _Orientation(swaps_axes=False, reverses_x=a < 0, reverses_y=d < 0)


def _coloured(decoded: DecodedFrame, converter: VideoReformatter) -> Picture:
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
    for colours in (None, Colorspace.ITU709):  # FFmpeg refuses some rare or invalid colour tags.
        try:
            converted = converter.reformat(frame, format=layout, src_colorspace=colours, threads=1)
        except av.FFmpegError:
            rule_out_memory(8 * frame.width * frame.height)
            continue
        return Image.fromarray(converted.to_ndarray())
    raise RequestError(f"the video's pixel format, {frame.format.name}, is not supported")


def _fitted(picture: Picture, size: Size) -> Picture:
    """The picture keeps its shape, between black bars."""
    scale = min(size.width / picture.width, size.height / picture.height)
    inner = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    canvas = Image.new("RGB", size)
    canvas.paste(inner, ((size.width - inner.width) // 2, (size.height - inner.height) // 2))
    return canvas
