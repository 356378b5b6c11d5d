"""Which words of an unfinished utterance are safe to send: those that the model has written twice in a row."""

import difflib
from collections.abc import Callable, Sequence

from mirada.tasks.transcription.words import UNSPACED

SHORTEST_MATCH = 3
"""Fewer characters that two texts share may be chance."""


class Agreement:
    """One serves one utterance. Every answer begins with `forced`, so none can contradict the text that was sent."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self.forced: list[int] = []
        """The answer as far as it has been sent, with any timestamps."""
        self.sent = ""
        self._sent_tokens = 0
        self._last_letters = ""
        """Those of the last answer."""

    def settle(self, answer: Sequence[int], text_tokens: Sequence[int], is_paused: bool = False) -> str:
        """The text that this answer confirms.

        The last word of an answer counts for nothing, since the sound may end within it. At a pause, all is certain.
        """
        before = self._last_letters[:-1]
        self._last_letters = _letters(self._decode(text_tokens))
        for count in range(len(text_tokens), self._sent_tokens, -1):
            text = self._decode(text_tokens[:count])
            is_confirmed = before.startswith(_letters(text)) and _is_between_words(
                text, self._decode(text_tokens[count:])
            )
            if is_confirmed or is_paused:
                # The tokens of the text are some of the answer's, in the same order.
                places = iter(range(len(answer)))
                found = [next(place for place in places if answer[place] == token) for token in text_tokens[:count]]
                self.forced = list(answer[: found[-1] + 1])
                new = text[len(self.sent) :]
                self.sent = text
                self._sent_tokens = count
                return new
        return ""

    def rest(self, text: str) -> str:
        """What follows the sent text in that of the whole utterance, which may have other words for it."""
        if text.startswith(self.sent):
            return text[len(self.sent) :]
        blocks = difflib.SequenceMatcher(None, self.sent, text, autojunk=False).get_matching_blocks()
        shift = next((block.b - block.a for block in reversed(blocks) if block.size >= SHORTEST_MATCH), 0)
        starts = [place for place in range(len(text)) if _is_between_words(text[:place], text[place:])]
        return text[min([*starts, len(text)], key=lambda place: abs(place - len(self.sent) - shift)) :]


def _is_between_words(before: str, after: str) -> bool:
    # A token may end within a character.
    if before.endswith("\ufffd") or not _letters(after):
        return False
    return after[0].isspace() or (after[0].isalnum() and bool(UNSPACED.match(after)))


def _letters(text: str) -> str:
    """Case and punctuation change as more is heard, so they are not compared."""
    return "".join(filter(str.isalnum, text)).casefold()
