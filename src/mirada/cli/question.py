"""A question and its files from the command line, as chat messages."""

from collections.abc import Sequence
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.settings import Settings


def messages_for(
    question: str, files: Sequence[str], system: str | None, settings: Settings, check: bool = True
) -> list[dict[str, Any]]:
    """The files go first. With `check`, a bad one is refused here, before the wait for the model."""
    limits = Limits.from_setting(settings.media_limits)
    content = [*(_part(file, limits, check) for file in files), {"type": "text", "text": question}]
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": content}]


def _part(file: str, limits: Limits, check: bool) -> dict[str, Any]:
    from mirada.media.identify import identify

    try:
        modality, data = identify(file, limits, check)
    except RequestError as error:
        raise RequestError(str(error) if show(file) in str(error) else f"{show(file)}: {error}") from None
    return {"type": modality, modality: data}
