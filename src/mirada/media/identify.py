"""Tells images, documents, videos and recordings apart by their content, whatever their names say."""

from mirada.core.config.limits import DEFAULT_LIMITS, Limits
from mirada.core.errors import RequestError
from mirada.media.audio.opening import open_audio
from mirada.media.document.item import is_document, page_count
from mirada.media.fetch.sources import Content, Source, content_of
from mirada.media.image.file import FORMATS, is_image
from mirada.media.image.item import ImageItem
from mirada.media.memory import within_memory
from mirada.media.video.opening import open_video

_ANY_RATE = 16_000


@within_memory()
def identify(source: Source, limits: Limits = DEFAULT_LIMITS, check: bool = True) -> tuple[str, Content]:
    """The modality, or "file" for a document, and the content to pass on. An animated GIF or the like is an image.

    With `check`, an image is known to decode and the others to open. Without, what is unknown passes for a video.
    """
    content = content_of(source, limits)
    if is_document(content, limits):
        if check:
            page_count(content, limits)
        return "file", content
    if is_image(content, limits):
        if check:
            ImageItem(content, limits).decode()
        return "image", content
    from mirada.media.audio.file import is_audio  # This imports av, which is slow.

    if is_audio(content, limits):
        if check:
            open_audio(content, _ANY_RATE, limits)
        return "audio", content
    try:
        if check:
            open_video(content, limits)
    except RequestError as error:
        raise RequestError(f"not an image in a known format ({', '.join(FORMATS)}); as a video: {error}") from None
    return "video", content
