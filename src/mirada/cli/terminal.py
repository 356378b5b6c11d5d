"""Writing text that came from a model, a file's name or a server."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Without the characters that a terminal would obey, apart from tab and newline."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def note(message: str) -> None:
    """One line on stderr."""
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)
