"""Makes each 400 name a field of the client's body. The engine knows only a prompt, and options by their last name."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.server.errors import HttpError, respelling
from mirada.server.wire.base import Body

_PROMPTS = ("prompt", "messages", "input", "input_ids", "text", "file")  # The first that a body has is its prompt.
_OPTIONS = ("mm_processor_kwargs", "media_io_kwargs", "sampling_params", "structured_outputs", "repetition_detection")


@contextlib.contextmanager
def naming_body_fields(body: Body) -> Iterator[None]:
    try:
        with respelling(body.spellings()):
            yield
    except HttpError:
        raise
    except RequestError as error:
        field = _place(error, body)
        if field is None:
            raise
        name = _first_step(field) if field == error.field else field
        is_named = re.search(rf"\b{re.escape(name)}\b", str(error))
        raise RequestError(str(error) if is_named else f"{field}: {error}", field) from None


def _place(error: RequestError, body: Body) -> str | None:
    fields = type(body).model_fields
    known = [field.alias or name for name, field in fields.items()]
    given = body.given(*fields)
    prompt = next((name for name in _PROMPTS if name in given), error.field)
    if error.field is None or error.field == "prompt":
        return prompt
    if _first_step(error.field) in known:
        return error.field
    alike = {path: value for name in _OPTIONS for path, value in _found(error.field, given.get(name), name)}
    quoted = [path for path, value in alike.items() if str(error).endswith(show(value))]
    return next(iter([*quoted, *alike]), prompt)


def _found(key: str, value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The path and the value of each option of this name."""
    if isinstance(value, dict):
        if key in value:
            yield f"{path}.{key}", value[key]
        for name, item in value.items():
            if isinstance(item, dict):
                yield from _found(key, item, f"{path}.{name[:100]}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, dict):
                yield from _found(key, item, f"{path}[{index}]")


def _first_step(path: str) -> str:
    return re.split(r"[.\[]", path, maxsplit=1)[0]
