"""What is needed of URLs without loading an HTTP client."""

import re
from dataclasses import dataclass

from mirada.core.checks import show
from mirada.media.cancelling import CheckCancelled, never_cancelled

_PLAIN_HOST = re.compile(r"(\[[^]@]*\]|[^:@/?#]*)([?#]|(:\d*)?(/|$))")


@dataclass
class Downloads:
    """What the downloads of one request have taken so far. The limits may hold for all of them together."""

    check_cancelled: CheckCancelled = never_cancelled
    nbytes: int = 0
    seconds: float = 0

    def reset(self) -> None:
        """For a request that has let go of its files, and will download them again."""
        self.nbytes = 0
        self.seconds = 0


def is_data_url(source: str) -> bool:
    return source[:5].lower() == "data:"


def is_web_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def show_source(name: str) -> str:
    """For a message. A URL goes without its user, password and query, which may hold a signature."""
    scheme, slashes, rest = name.partition("://")
    if not slashes:
        return show(name)
    # A password may have any character in it, so all is dropped up to the last @ unless a plain host comes first.
    if not _PLAIN_HOST.match(rest):
        rest = rest.rpartition("@")[2]
    rest, mark, _ = rest.partition("?")
    return show(f"{scheme}://{rest}{'?...' if mark else ''}")
