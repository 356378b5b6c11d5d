"""Tokenises a long text in pieces, since the library needs some 450 bytes for each token that it works on."""

import itertools
import re
from collections.abc import Callable, Iterator

PIECE = 100_000
"""The characters that are tokenised at a time."""
CONTEXT = 256
"""The characters that are looked at on each side of a cut."""

_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?=<)")

Encode = Callable[[str], list[int]]


def encode_in_pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    """Joined, they are the ids of the whole text, unless a cut has to fall inside a word of hundreds of letters."""
    start = 0
    while start < len(text):
        is_last = len(text) - start <= PIECE + 2 * CONTEXT
        end = len(text) if is_last else _cut_near(encode, text, start + PIECE)
        ids = _continuation(encode, text, start, end)
        yield encode(text[start:end]) if ids is None else ids
        start = end


def _cut_near(encode: Encode, text: str, at: int) -> int:
    """A place between two tokens, at the end of a word if there is one."""
    word_ends = (match.start() for match in _WORD_END.finditer(text, at, at + CONTEXT))
    for cut in itertools.chain(word_ends, range(at, at + CONTEXT)):
        if _continuation(encode, text, cut, cut + CONTEXT):
            return cut
    return at


def _continuation(encode: Encode, text: str, start: int, end: int) -> list[int] | None:
    """The ids that a span adds to the text before it, or None if a token lies across its start.

    The span is not tokenised alone, since a tokenizer may treat the start of a text in its own way.
    """
    first = max(0, start - CONTEXT)
    before = encode(text[first:start]) if start else []
    ids = encode(text[first:end])
    return ids[len(before) :] if ids[: len(before)] == before else None
