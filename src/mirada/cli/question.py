"""A question and its files from the command line, as chat messages."""

from collections.abc import Sequence
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.limits import DEFAULT_LIMITS, Limits
from mirada.core.settings import Settings
from mirada.media.urls import show_source


def messages_for(
    question: str, files: Sequence[str], system: str | None, settings: Settings, check: bool = True
) -> list[dict[str, Any]]:
    """The files go first. With `check`, a bad one is refused here, before the wait for the model."""
    media = (read_file(file, settings.limits, check) for file in files)
    content = [*({"type": kind, kind: data} for kind, data in media), {"type": "text", "text": question}]
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": content}]


def read_file(file: str, limits: Limits = DEFAULT_LIMITS, check: bool = True) -> tuple[str, Any]:
    """Its modality and content. A refusal names the file."""
    from mirada.media.identify import identify

    try:
        return identify(file, limits, check)
    except RequestError as error:
        name = show_source(file)
        raise RequestError(str(error) if name in str(error) else f"{name}: {error}") from None
