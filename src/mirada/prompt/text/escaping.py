"""Keeps the text of a message from spelling the tokens that frame turns and media."""

import itertools
import re
from collections.abc import Collection, Sequence

from mirada.output.replies import ReplyFormat
from mirada.prompt.text.tokenizer import JOINER


class Spellings:
    """Makes the spellings of some tokens ordinary text, by putting a `JOINER` inside each."""

    def __init__(self, tokens: Collection[str]) -> None:
        tokens = sorted(token for token in tokens if len(token) > 1)
        self._starts = re.compile(f"(?={_any_of(tokens)})." if tokens else "(?!)", re.DOTALL)
        self._beginnings = {token[:length] for token in tokens for length in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def escape(self, text: str) -> str:
        """The result spells none of them, even joined to the next text."""
        text = self._starts.sub(rf"\g<0>{JOINER}", text)
        bare = text.rstrip()  # A template may trim what follows.
        if any(bare[-length:] in self._beginnings for length in range(1, self._longest)):
            return bare + JOINER + text[len(bare) :]
        return text


class Escaper:
    """The markup of a reply keeps its tokens where the model wrote it, and where a system message teaches it."""

    def __init__(self, reserved: Collection[str], replies: ReplyFormat) -> None:
        thinking = replies.thinking
        thought = thinking.markers if thinking else ()
        self.escape = Spellings(reserved).escape
        markers = set(replies.markers)
        self._in_thought = Spellings(set(reserved) - markers).escape
        self._in_answer = Spellings(set(reserved) - (markers - set(thought))).escape
        self._thought = re.compile("")
        if thinking:
            opening, closing = map(re.escape, (thinking.opening, thinking.closing))
            # Where the prompt opened the thought, only a line of its own tells its closing from a quoted one.
            self._thought = re.compile(rf"\s*{opening}.*?(?:{closing}|\Z)|(?:.*?\n)??{closing}(?=\n|\Z)|", re.DOTALL)

    def escape_content(self, role: str, text: str) -> str:
        if role == "system":
            return self._in_thought(text)
        if role != "assistant":
            return self.escape(text)
        # Templates drop all before the last closing of a thought, so one that stands in the answer must not count.
        thought = self._thought.match(text)
        end = thought.end() if thought else 0
        return self._in_thought(text[:end]) + self._in_answer(text[end:])


def _any_of(tokens: Sequence[str]) -> str:
    """A pattern for sorted tokens. It is a tree, so that its cost does not grow with their number."""
    if not tokens[0]:
        return ""
    if len(tokens) == 1:
        return re.escape(tokens[0])
    branches = []
    for first, group in itertools.groupby(tokens, lambda token: token[0]):
        branches.append(re.escape(first) + _any_of([token[1:] for token in group]))
    return f"(?:{'|'.join(branches)})"
