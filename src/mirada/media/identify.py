"""Tells an image from a video by its content, whatever its name says."""

from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.media.image import ImageItem
from mirada.media.image_file import FORMATS, is_image
from mirada.media.sources import Content, Source, content_of
from mirada.media.video import open_video


def identify(source: Source, limits: Limits = DEFAULT_LIMITS, check: bool = True) -> tuple[str, Content]:
    """The modality, and the content to pass on. An animation in an image's format is an image.

    With `check`, an image is known to decode and a video to open. Without, what is no image passes for a video.
    """
    content = content_of(source, limits)
    if is_image(content, limits):
        if check:
            ImageItem(content, limits).decode()
        return "image", content
    try:
        if check:
            open_video(content, limits)
    except RequestError as error:
        raise RequestError(f"not an image in a known format ({', '.join(FORMATS)}); as a video: {error}") from None
    return "video", content
