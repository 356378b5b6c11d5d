"""Turns tokens into text as they arrive, at a cost that does not grow with the answer."""

import codecs

from mirada.prompt.tokenizer import Tokenizer


class Detokenizer:
    """An answer continues its prompt, so a first word keeps its space.

    Bytes that form no character become U+FFFD. The tokenizers library, with byte fallback, also replaces the
    characters spelt in bytes next to them; a stream cannot take back what it has sent, so these stay.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = tokenizer.skipped_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The text that is now certain. The start of a character is held back until its end arrives."""
        return "" if token in self._skipped else self._utf8.decode(self._token_bytes(token))

    def finish(self) -> str:
        """What was held back."""
        return self._utf8.decode(b"", final=True)
