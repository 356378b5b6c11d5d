"""Turns tokens into text as they arrive, at a cost that does not grow with the answer."""

import codecs
from collections.abc import Iterable

from mirada.output.tokenizer import TokenSpeller


class Detokenizer:
    """An answer continues its prompt, so a first word keeps its space.

    Bytes that form no character become U+FFFD. The tokenizers library, with byte fallback, also replaces the
    characters spelt in bytes next to them; a stream cannot take back what it has sent, so these stay.
    """

    def __init__(self, tokenizer: TokenSpeller, skip_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.skipped_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """Returns the text that is now certain. The start of a character is held back until its end arrives."""
        if token in self._skipped:
            return ""
        return self._utf8.decode(self._token_bytes(token))

    def add_all(self, tokens: Iterable[int]) -> str:
        """Gives the same text as `add` would for each, in less time."""
        spellings = [self._token_bytes(token) for token in tokens if token not in self._skipped]
        return self._utf8.decode(b"".join(spellings))

    def finish(self) -> str:
        """Returns what was held back."""
        return self._utf8.decode(b"", final=True)
