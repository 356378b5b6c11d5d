"""Turns tokens into text as they arrive, at a cost that does not grow with the answer."""

from collections.abc import Sequence

from mirada.prompt.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CONTEXT = 8  # tokens; more than any character spans
_LONGEST_WINDOW = 64


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a short window of those before it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = set(tokenizer.all_special_ids if skip_special_tokens else ())
        # The prompt's end decides whether a first word keeps its space. Some decoders garble a whole run of
        # bytes that starts inside a character, so the window starts on a clean one.
        tails = (list(prompt[-count:]) for count in range(1, _CONTEXT + 1))
        self._window = next((tail for tail in tails if _UNFINISHED not in self._decode(tail)), [])
        self._given = len(self._decode(self._window))  # characters of the window's text that are already out
        self._new = len(self._window)  # where the tokens after the last whole character begin

    def add(self, token: int) -> str:
        """The text that is now certain. The start of a character is held back until its end arrives."""
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        held = min(3, len(text) - len(text.rstrip(_UNFINISHED)), max(0, len(text) - self._given))
        if held and len(self._window) < _LONGEST_WINDOW:
            return ""
        fresh = text[self._given : len(text) - held]
        if fresh:
            self._window = self._window[-_CONTEXT:] if held else self._window[self._new :]
            self._given, self._new = len(self._decode(self._window)) - held, len(self._window)
        elif len(self._window) > _LONGEST_WINDOW and not self._decode([token]):
            self._window.pop()  # a run of tokens without text
        return fresh

    def finish(self) -> str:
        """What was held back."""
        return self._decode(self._window)[self._given :]
