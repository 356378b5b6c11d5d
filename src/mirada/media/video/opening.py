"""Opens a video: a file, or frames that come with their metadata."""

from collections.abc import Mapping
from typing import Any

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.media.cancelling import CheckCancelled, never_cancelled
from mirada.media.fetch.sources import content_of, is_base64, is_source, read_source
from mirada.media.fetch.urls import Downloads
from mirada.media.image.item import Picture
from mirada.media.video.animation import Animation, needs_pillow
from mirada.media.video.given import HOW_TO_PASS, GivenFrames
from mirada.media.video.item import ProbeChanged, VideoItem, check_count


def open_video(
    item: Any, limits: Limits = DEFAULT_LIMITS, check_cancelled: CheckCancelled = never_cancelled
) -> VideoItem:
    """Opens and probes a path, URL, bytes or (frames, metadata)."""
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Mapping):
        return GivenFrames(item[0], item[1], limits)
    if _is_bare_frames(item):
        raise RequestError(f"video frames need metadata, since there is no default frame rate; {HOW_TO_PASS}")
    if not is_source(item):
        raise RequestError(f"a video is a path, URL, bytes or (frames, metadata), not {type(item).__name__}")
    content = content_of(item, limits, Downloads(check_cancelled))
    if needs_pillow(content, limits, check_cancelled):
        return Animation(content, limits, check_cancelled)
    from mirada.media.video.file import VideoFile  # This imports av, which is slow.

    return VideoFile(content, limits, check_cancelled)


def first_frame(data: bytes, limits: Limits) -> Picture:
    """The first picture of an animation, marked as Pillow would mark it."""
    video = open_video(data, limits)
    try:
        [picture] = video.frames([0.0])
    except ProbeChanged:
        raise RequestError("the animation's first frame does not decode") from None
    picture = picture.copy()  # This converts the frame now, so that a refusal comes from here.
    vars(picture)["is_animated"] = len(video.probe.times) > 1
    return picture


def is_jpeg_frames(item: Any) -> bool:
    """vLLM's data URL for frames: JPEG files in base64, with commas between them."""
    return isinstance(item, str) and item[:16].lower() in ("data:video/jpeg;", "data:video/jpeg,")


def timed_jpeg_frames(url: str, fps: Any, limits: Limits = DEFAULT_LIMITS) -> tuple[list[bytes], dict[str, Any]]:
    """Turns such a URL into (frames, metadata)."""
    if fps is None:
        raise RequestError('data:video/jpeg has no default frame rate; state it in the video part, as in "fps": 2')
    check_count(url.count(","), limits)
    header, *frames = url.split(",")
    # A long header would be read again for each frame.
    header = "data:;base64" if is_base64(header) else "data:"
    files = [read_source(f"{header},{frame}", limits) for frame in frames]
    size = sum(map(len, files))
    limits.check("bytes", size, f"the video's frames have {size} bytes")
    return files, {"fps": fps}


def _is_bare_frames(item: Any) -> bool:
    return is_jpeg_frames(item) or isinstance(item, tuple | list | Picture) or hasattr(item, "__array__")
