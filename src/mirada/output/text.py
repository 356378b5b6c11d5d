"""The text of an answer, and the stop strings that end it."""

from mirada.core.sampling import SamplingParams
from mirada.output.detokenizer import Detokenizer
from mirada.output.tokenizer import TokenSpeller


class AnswerText:
    """Without stop strings nothing depends on the text, so tokens are decoded only when it is read."""

    def __init__(self, tokenizer: TokenSpeller, params: SamplingParams) -> None:
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._stop_strings = list(params.stop or ())
        self._keeps_stop_string = params.include_stop_str_in_output
        self._held_back = 0
        """So many characters at the end may yet turn out to begin a stop string, which would be cut off."""
        if self._stop_strings and not self._keeps_stop_string:
            self._held_back = max(map(len, self._stop_strings)) - 1
        self._text = ""
        self._undecoded: list[int] = []

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if there is one."""
        if not self._stop_strings:
            self._undecoded.append(token)
            return None
        return self._append(self._detokenizer.add(token), may_stop)

    def finish(self, may_stop: bool) -> str | None:
        """As `add`, for the bytes of a last character that was never completed."""
        self._decode()
        return self._append(self._detokenizer.finish(), may_stop)

    def whole(self) -> str:
        self._decode()
        return self._text

    def settled(self) -> str:
        """The part of the text that no later token can take back."""
        self._decode()
        if not self._held_back:
            return self._text
        return self._text[: -self._held_back]

    def _decode(self) -> None:
        if self._undecoded:
            self._text += self._detokenizer.add_all(self._undecoded)
            self._undecoded.clear()

    def _append(self, piece: str, may_stop: bool) -> str | None:
        """Cuts the text at the stop string that is completed first, and returns that string."""
        searched = len(self._text)
        self._text += piece
        if not (piece and may_stop):
            return None
        matches = []
        for stop in self._stop_strings:
            start = self._text.find(stop, max(0, searched - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        end, start, stop = min(matches)
        self._text = self._text[: end if self._keeps_stop_string else start]
        return stop
