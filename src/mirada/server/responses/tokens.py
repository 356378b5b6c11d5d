"""Which of an answer's tokens are its thinking, and which are its text."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from mirada.core.utils.lazy import Mapped
from mirada.output.detokenizer import Detokenizer
from mirada.output.replies import Call, Content, Piece, ReplyFormat, ReplyReader
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.server.wire.chat_reply import TokenLogprob


def count_reasoning(replies: ReplyFormat, tokenizer: Tokenizer, prompt: str, tokens: Sequence[int]) -> int:
    """The tokens between the markers of the thought."""
    is_open = replies.starts_thinking(prompt)
    if replies.thinking is None or not (is_open or replies.may_think(prompt)):
        return 0
    spellings = list(map(tokenizer.token_bytes, tokens))
    text = b"".join(spellings)
    opening = replies.thinking.opening.encode()
    opens = text.lstrip().startswith(opening)
    if not opens and not is_open:
        return 0
    start = text.index(opening) + len(opening) if opens else 0
    end = start + len(text[start:].partition(replies.thinking.closing.encode())[0])
    spans = itertools.pairwise(itertools.accumulate(map(len, spellings), initial=0))
    return sum(first < end and (first >= start or last > start) for first, last in spans)


class LogprobSorter:
    """Reads the answer again token by token, so the result does not depend on how many tokens came at once."""

    def __init__(self, reader: ReplyReader, detokenizer: Detokenizer, parallel: bool) -> None:
        self._reader = reader
        self._detokenizer = detokenizer
        self._parallel = parallel
        self._logprobs: Sequence[TokenLogprob] = ()
        self._waiting: list[tuple[int, int]] = []
        """The places of the tokens that the reader keeps back, each with its number of characters."""
        self._calls = 0
        self._in_text = False
        self._found: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, tokens: Sequence[int], logprobs: Sequence[TokenLogprob], last: bool) -> None:
        """`tokens` are the new ones, and `logprobs` are those of the whole answer so far."""
        self._logprobs = logprobs
        for place, token in enumerate(tokens, len(logprobs) - len(tokens)):
            text = self._detokenizer.add(token)
            self._waiting.append((place, len(text)))
            self._sort(self._reader.feed(text))
        if last:
            self._sort(self._reader.feed(self._detokenizer.finish()) + self._reader.finish())

    def take(self, calls: int) -> list[int]:
        """The places of the new tokens of the text that follows that many calls."""
        return self._found.pop(calls, [])

    def at(self, places: Sequence[int]) -> Sequence[TokenLogprob]:
        return Mapped(self._logprobs.__getitem__, places)

    def _sort(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Content):
                start = 0 if self._in_text else self._start_of(piece.text)
                self._found[self._calls] += [place for place, _ in self._waiting[start:]]
                self._waiting = []
            elif isinstance(piece, Call) and (self._parallel or not self._calls):
                self._calls += 1
            self._in_text = isinstance(piece, Content)
        if pieces:
            self._waiting = []

    def _start_of(self, text: str) -> int:
        """The tokens before it were markers. One with no characters is the start of the next character."""
        start = len(self._waiting)
        missing = len(text)
        while start and (missing > 0 or not self._waiting[start - 1][1]):
            start -= 1
            missing -= self._waiting[start][1]
        return start
