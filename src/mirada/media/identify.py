"""Tells an image from a video by its content, whatever its name says."""

from mirada.core.errors import RequestError
from mirada.media.image import FORMATS, ImageItem, is_image
from mirada.media.sources import Content, Source
from mirada.media.video import open_video
from mirada.media.video_container import content_of


def identify(source: Source) -> tuple[str, Content]:
    """The modality, and the content to pass on, known to open. An animation in an image's format is an image."""
    content = content_of(source)
    if is_image(content):
        ImageItem(content).decode()
        return "image", content
    try:
        open_video(content)
    except RequestError as error:
        raise RequestError(f"not an image in a known format ({', '.join(FORMATS)}); as a video: {error}") from None
    return "video", content
