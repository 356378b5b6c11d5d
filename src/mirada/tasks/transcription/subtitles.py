"""Cuts a transcript's words into subtitles, at the ends of sentences and at pauses where it can."""

import bisect
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mirada.tasks.transcription.records import Segment

LINE_WIDTH = 42
LONGEST_SECONDS = 7.0
SHORTEST_SECONDS = 1.0  # A shorter cue stays up so long, unless the next one begins.
LONG_PAUSE = 1.0  # No cue goes on across one, or its last words would show long before they are said.
SHORT_PAUSE = 0.3
_FLASH = 0.1  # A player shows nothing of a cue that has no length.

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_CLOSERS = "\"'\u201d\u2019»)\\]」』\uff09"
_SENTENCE_END = re.compile(f"[.!?…。\uff01\uff1f؟\u06d4।][{_CLOSERS}]*$")
_CLAUSE_END = re.compile(f"[,;:\u2014、\uff0c\uff1b\uff1a،][{_CLOSERS}]*$")
_ABBREVIATION = re.compile(r"(Mrs?|Ms|Dr|Prof|St|[A-Z]|(\w\.)+\w)\.")
# Japanese's small kana and marks of length belong to the letter before them, as do some vowels of Thai and Lao.
_NEVER_FIRST = "ぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮー々ะาำๆະາຳ\u200d"
_NEVER_LAST = "เแโใไເແໂໃໄ\u200d"


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


class _TimedText(NamedTuple):
    """Text that is never divided. It begins with a space if there is one before it."""

    start: float
    end: float
    text: str


def cues(segments: Sequence[Segment], duration: float) -> list[Cue]:
    """They hold all the text, in order, and do not overlap."""
    groups = list(_groups(_pieces(segments)))
    found: list[Cue] = []
    for group, following in itertools.zip_longest(groups, groups[1:]):
        start = max(group[0].start, found[-1].end if found else 0)
        wanted = min(max(group[-1].end, start + SHORTEST_SECONDS), start + LONGEST_SECONDS)
        end = min(wanted, following[0].start if following else duration)
        found.append(Cue(start, max(end, start + _FLASH), _lines(group)))
    return found


def _pieces(segments: Sequence[Segment]) -> list[_TimedText]:
    """Words, and in a script without spaces single letters. A segment without word times is spread evenly."""
    pieces: list[_TimedText] = []
    spaced = False
    for segment in segments:
        timed = [_TimedText(word.start, word.end, word.word) for word in segment.words or ()]
        for whole in timed or [_TimedText(segment.start, segment.end, segment.text)]:
            for piece in _divided(whole):
                if piece.text == " ":
                    spaced = True
                    continue
                last = pieces[-1] if pieces else None
                if last and not spaced and _belongs_together(last, piece):
                    pieces[-1] = last._replace(end=piece.end, text=last.text + piece.text)
                else:
                    pieces.append(piece._replace(text=" " + piece.text) if spaced else piece)
                spaced = False
    return pieces


def _divided(whole: _TimedText) -> Iterator[_TimedText]:
    """Into its spaces and its words. A word that is wider than a line is divided into its characters."""
    texts: list[str] = []
    for word in re.findall(r" |[^ ]+", _BLANKS.sub(" ", whole.text)):
        texts += [word] if _width(word) <= LINE_WIDTH else word
    seconds_a_character = (whole.end - whole.start) / max(1, len("".join(texts).strip()))
    start = whole.start
    for index, text in enumerate(texts):
        end = start if index == 0 and text == " " else start + len(text) * seconds_a_character
        yield _TimedText(start, end, text)
        start = end


def _belongs_together(last: _TimedText, piece: _TimedText) -> bool:
    """No line may begin with an accent or a comma, nor end with an opening bracket."""
    kind = unicodedata.category(piece.text[0])
    clings = kind in ("Mn", "Mc", "Me", "Pd", "Pe", "Pf", "Po") or piece.text[0] in _NEVER_FIRST
    opens = unicodedata.category(last.text[-1]) in ("Ps", "Pi") or last.text[-1] in _NEVER_LAST
    return (clings or opens) and _width(last.text.lstrip() + piece.text) <= LINE_WIDTH


def _width(text: str) -> int:
    """Chinese, Japanese and Korean characters take two columns."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def _break_cost(before: _TimedText, after: _TimedText) -> float:
    """How much it disturbs a reader if a cue or a line ends between them."""
    if _SENTENCE_END.search(before.text) and not _ABBREVIATION.fullmatch(before.text.strip()):
        return 0
    if _CLAUSE_END.search(before.text):
        return 1
    if after.start - before.end >= SHORT_PAUSE:
        return 2
    if not after.text.startswith(" "):
        return 16  # In a script without spaces, the break may fall inside a word.
    # The shortest words are mostly articles and prepositions, which belong with what follows.
    return 5 if len(before.text.strip()) <= 3 else 4


def _groups(pieces: Sequence[_TimedText]) -> Iterator[Sequence[_TimedText]]:
    """The pieces of each cue. Of all the ways to cut them that keep to the limits, this is the one of least cost."""
    breaks = [0, *itertools.starmap(_break_cost, itertools.pairwise(pieces)), 0]
    columns = [0, *itertools.accumulate(_width(piece.text) for piece in pieces)]
    line_ends = [
        bisect.bisect_right(columns, column + LINE_WIDTH + piece.text.startswith(" ")) - 1
        for column, piece in zip(columns, pieces, strict=False)
    ]
    best = [(0.0, 0)] + [(math.inf, 0)] * len(pieces)  # The cost up to each place, and where its last cue begins.
    for first in range(len(pieces)):
        sentences_within = 0
        for end in _ends_in_time(pieces, first):
            cost = best[first][0] + 1 + breaks[end] + 3 * sentences_within
            if end > line_ends[first]:
                second_lines = range(bisect.bisect_left(line_ends, end), line_ends[first] + 1)
                if not second_lines:
                    break
                cost += min(breaks[second_lines.start : second_lines.stop]) / 2
            too_brief = max(0, SHORTEST_SECONDS - (pieces[end - 1].end - pieces[first].start))
            emptiness = (1 - (columns[end] - columns[first]) / (2 * LINE_WIDTH)) ** 2
            best[end] = min(best[end], (cost + 4 * too_brief + emptiness, first))
            sentences_within += breaks[end] == 0
    bounds = [len(pieces)]
    while bounds[-1]:
        bounds.append(best[bounds[-1]][1])
    return (pieces[first:end] for first, end in itertools.pairwise(reversed(bounds)))


def _ends_in_time(pieces: Sequence[_TimedText], first: int) -> Iterator[int]:
    """Where a cue that begins at `first` may end, as far as its length and the pauses go."""
    yield first + 1
    for index in range(first + 1, len(pieces)):
        piece = pieces[index]
        if piece.start - pieces[index - 1].end >= LONG_PAUSE or piece.end - pieces[first].start > LONGEST_SECONDS:
            return
        yield index + 1


def _lines(pieces: Sequence[_TimedText]) -> list[str]:
    """One line if that holds them, or else two of about the same length, parted at punctuation if it is near."""

    def joined(some: Sequence[_TimedText]) -> str:
        return "".join(piece.text for piece in some).lstrip()

    def cost(place: int) -> float:
        upper = _width(joined(pieces[:place]))
        lower = _width(joined(pieces[place:]))
        if max(upper, lower) > LINE_WIDTH:
            return math.inf
        return _break_cost(pieces[place - 1], pieces[place]) + abs(upper - lower) / 8

    if _width(joined(pieces)) <= LINE_WIDTH:
        return [joined(pieces)]
    place = min(range(1, len(pieces)), key=cost)
    return [joined(pieces[:place]), joined(pieces[place:])]
