"""A uuid that is sent with an item stands for that content in later requests, which then need not send it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.media.fetch.stamp import Stamp
from mirada.prompt.media.context import MediaContext
from mirada.prompt.media.items import MediaInput

MAX_UUID_LENGTH = 1024


@dataclass(frozen=True)
class UuidBinding:
    """It is stored only once its prompt is known to be good, so a refused request leaves a uuid's meaning alone."""

    given: MediaInput
    context: MediaContext
    snapshot: Callable[[], tuple[Any, int]]
    """Gives the content to keep, and its size in bytes."""

    def store(self) -> None:
        if self.given.uuid is None or self.given.data is None:
            return
        content, nbytes = self.snapshot()
        self.context.cache.uuids.put(_key(self.given, self.context.salt), content, nbytes)


def data_of(given: MediaInput, context: MediaContext) -> Any:
    """The input's own data, or else what its uuid stands for."""
    context.check_cancelled()
    if given.data is not None:
        return given.data
    if given.uuid is None:
        raise RequestError("it is None, and has no uuid to stand for it")
    data = context.cache.uuids.get(_key(given, context.salt))
    if data is None or (isinstance(data, Stamp) and not data.holds()):
        raise RequestError(f"the uuid {show(given.uuid)} is not cached; send the data with it")
    return data


def with_earlier_data(media: Sequence[MediaInput], salt: str | None, sent: dict[Any, Any]) -> list[MediaInput]:
    """A uuid may refer to data earlier in the same call, which is not cached yet. `sent` keeps track of that."""
    resolved = []
    for given in media:
        if given.uuid is not None:
            valid = isinstance(given.uuid, str) and len(given.uuid) <= MAX_UUID_LENGTH
            check.that(valid, f"{given.name}: uuid", f"a string of at most {MAX_UUID_LENGTH} characters", given.uuid)
            key = _key(given, salt)
            if given.data is not None:
                sent[key] = given.data
            elif key in sent:
                given = dataclasses.replace(given, data=sent[key], uuid=None)
        resolved.append(given)
    return resolved


def _key(given: MediaInput, salt: str | None) -> tuple[str, Any, str | None]:
    return given.modality, given.uuid, salt
