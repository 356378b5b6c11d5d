"""Opens a video: a file, or frames that come with their metadata."""

from collections.abc import Callable, Mapping
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.media.image import Picture
from mirada.media.sources import content_of, is_base64, is_source, read_source
from mirada.media.urls import Downloads
from mirada.media.video_animation import Animation, needs_pillow
from mirada.media.video_given import HOW_TO_PASS, GivenFrames
from mirada.media.video_item import ProbeChanged, VideoItem, check_count

__all__ = ["ProbeChanged", "VideoItem", "first_frame", "is_jpeg_frames", "open_video", "timed_jpeg_frames"]


def open_video(item: Any, limits: Limits = DEFAULT_LIMITS, go_on: Callable[[], None] = lambda: None) -> VideoItem:
    """From a path, URL, bytes or (frames, metadata). `go_on` is called during long work, and may raise to end it."""
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Mapping):
        return GivenFrames(item[0], item[1], limits)
    if _is_bare_frames(item):
        raise RequestError(f"video frames need metadata, since there is no default frame rate; {HOW_TO_PASS}")
    if not is_source(item):
        raise RequestError(f"a video is a path, URL, bytes or (frames, metadata), not {type(item).__name__}")
    content = content_of(item, limits, Downloads(go_on))
    if needs_pillow(content, limits, go_on):
        return Animation(content, limits, go_on)
    from mirada.media.video_file import VideoFile  # imports av, which is slow

    return VideoFile(content, limits, go_on)


def first_frame(data: bytes, limits: Limits) -> Picture:
    """As Pillow would open an animation."""
    video = open_video(data, limits)
    try:
        [picture] = video.frames([0.0])
    except ProbeChanged:
        raise RequestError("the animation's first frame does not decode") from None
    vars(picture)["is_animated"] = len(video.probe.times) > 1
    return picture


def is_jpeg_frames(item: Any) -> bool:
    """vLLM's data URL for frames: JPEG files in base64, with commas between them."""
    return isinstance(item, str) and item[:16].lower() in ("data:video/jpeg;", "data:video/jpeg,")


def timed_jpeg_frames(url: str, fps: Any, limits: Limits = DEFAULT_LIMITS) -> tuple[list[bytes], dict[str, Any]]:
    """As (frames, metadata)."""
    if fps is None:
        raise RequestError('data:video/jpeg has no default frame rate; state it in the video part, as in "fps": 2')
    check_count(url.count(","), limits)
    header, *frames = url.split(",")
    header = "data:;base64" if is_base64(header) else "data:"  # a long one would be read again for each frame
    files = [read_source(f"{header},{frame}", limits) for frame in frames]
    size = sum(map(len, files))
    limits.check("bytes", size, f"the video's frames have {size} bytes")
    return files, {"fps": fps}


def _is_bare_frames(item: Any) -> bool:
    return is_jpeg_frames(item) or isinstance(item, tuple | list | Picture) or hasattr(item, "__array__")
