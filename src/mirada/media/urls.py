"""What is needed of URLs without loading an HTTP client."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mirada.core.checks import show


@dataclass
class Downloads:
    """What those of one request have taken so far."""

    go_on: Callable[[], None] = lambda: None
    """Called while they run, and may raise to end them."""
    nbytes: int = 0
    seconds: float = 0


def is_web_url(source: object) -> bool:
    return isinstance(source, str) and source[:8].lower().startswith(("http://", "https://"))


def show_source(name: str) -> str:
    """For a message. A URL goes without its user, password and query, which may hold a signature."""
    scheme, slashes, rest = name.partition("://")
    if not slashes:
        return show(name)
    if not re.match(r"(\[[^]@]*\]|[^:@/?#]*)([?#]|(:\d*)?(/|$))", rest):  # a password may have any character in it
        rest = rest.rpartition("@")[2]
    rest, mark, _ = rest.partition("?")
    return show(f"{scheme}://{rest}{'?...' if mark else ''}")
