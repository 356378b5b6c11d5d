"""What a video's header and first frames tell of how all its frames are stored and timed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from mirada.core.errors import RequestError
from mirada.media.video.clock import NO_RATE
from mirada.media.video.container import VideoTrack
from mirada.media.video.decoder import DecodedFrame

_TIMED_FRAMES = 16  # So many are decoded at the start of a file whose packets do not tell how its frames are timed.
_SLOWEST_INTERLACED_FPS = 24


@dataclass(frozen=True)
class StreamInfo:
    time_base: Fraction
    """The seconds in one tick of the stream's clock."""
    first_pts: int | None
    """Of the first frame that decodes."""
    rates: Sequence[Fraction]
    """The frame rates that the headers state, the likeliest first. A bare stream has exactly one."""
    is_bare: bool
    """Whether it is a codec's stream without a container."""
    by_order: bool
    """Whether the frames have no pts that can be trusted, and are known only by their number."""
    frame_ticks: int | None
    """For interlaced H.264, whose fields may each have a packet: how long a whole frame lasts."""
    has_palette: bool
    has_sound: bool
    alpha_track: int | None
    """The index of a second track that holds the transparency."""


def read_stream_info(
    track: VideoTrack, time_base: Fraction, first: DecodedFrame, later: Iterator[DecodedFrame]
) -> StreamInfo:
    """`later` has the frames after `first`. It is read only where one frame does not tell enough."""
    stream = track.stream
    is_bare = track.is_format("h264", "hevc", "mpegvideo")
    # For a bare stream, the container's rates are only FFmpeg's default.
    stated = [stream.codec_context.framerate] if is_bare else [stream.average_rate, stream.guessed_rate]
    rates = [Fraction(rate) for rate in stated if rate and rate > 0]
    if is_bare and not rates:
        raise RequestError(NO_RATE)

    has_fields = stream.codec_context.name == "h264" and first.frame.interlaced_frame
    decoded_pts = [first.frame.pts]
    if has_fields or _may_guess_pts(track):
        decoded_pts += [decoded.frame.pts for decoded in itertools.islice(later, _TIMED_FRAMES)]
    frame_ticks = None
    if has_fields:
        frame_ticks = round(1 / (rates[0] * time_base)) if is_bare else _measured_frame_ticks(decoded_pts, time_base)
    return StreamInfo(
        time_base=time_base,
        first_pts=first.frame.pts,
        rates=rates,
        is_bare=is_bare,
        by_order=is_bare or _lacks_true_pts(track, decoded_pts),
        frame_ticks=frame_ticks,
        has_palette=first.frame.format.has_palette,
        has_sound=bool(track.container.streams.audio),
        alpha_track=track.alpha_track(),
    )


def _measured_frame_ticks(decoded_pts: Sequence[int | None], time_base: Fraction) -> int | None:
    """It is measured, since the header of a stream of fields may give the rate of the fields."""
    steps: list[int] = np.diff(np.unique([pts for pts in decoded_pts if pts is not None])).tolist()
    if not steps:
        return None
    # At a variable rate, these first frames may all be slow ones, and later frames would then pass for fields.
    return min(*steps, round(1 / (_SLOWEST_INTERLACED_FPS * time_base)))


def _may_guess_pts(track: VideoTrack) -> bool:
    """These containers may not say when a reordered frame is shown, and FFmpeg then makes that up."""
    return track.is_format("avi", "asf", "mxf") and track.stream.codec_context.has_b_frames


def _lacks_true_pts(track: VideoTrack, decoded_pts: Sequence[int | None]) -> bool:
    """`decoded_pts` are those of the first frames, in the order in which they came out of the codec."""
    if decoded_pts[0] is None:
        return True
    if not _may_guess_pts(track):
        return False
    if not track.is_format("mxf") and track.stream.codec_context.name in ("h264", "hevc"):
        return True  # These never have any, even if the first frames happen to be in order.
    return list(decoded_pts) != sorted(pts or 0 for pts in decoded_pts)
