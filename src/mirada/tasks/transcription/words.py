"""Groups tokens into words, and places each word in the recording."""

import codecs
import dataclasses
import math
import re
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mirada.tasks.transcription.records import Word
from mirada.tasks.transcription.stretch import RATE, Stretch

# Thai, Lao, Tibetan, Burmese, Khmer, then Chinese and Japanese with their punctuation.
UNSPACED = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31c0-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff]"
)
OPENING_MARKS = ("Ps", "Pi")
"""Unicode's categories of the brackets and quotation marks that belong to the next word."""
LONGEST_HESITATION = 0.2
"""No word holds a longer pause, in seconds."""


class TimedToken(NamedTuple):
    id: int
    start: float
    """In seconds from the start of the window."""
    end: float
    logprob: float


@dataclass
class _Characters:
    """Some tokens that together are whole characters."""

    text: str
    tokens: list[TimedToken]

    @property
    def is_spoken(self) -> bool:
        return any(map(str.isalnum, self.text))


class PlacedWord(NamedTuple):
    word: Word
    tokens: list[TimedToken]
    sound: Stretch


def place_words(window: Stretch, tokens: Sequence[TimedToken], spell: Callable[[int], bytes]) -> list[PlacedWord]:
    """The words of one phrase. Their texts join into that of the tokens."""
    groups = _grouped(_spellings(tokens, spell))
    words = []
    begins_clause = True
    for group in groups:
        spoken = [spelling for spelling in group if spelling.is_spoken] or group
        span = window.part(spoken[0].tokens[0].start, spoken[-1].tokens[-1].end)
        sound = _sound_of(span, window, begins_clause)
        # The time of its punctuation is the word's for as long as the speech goes on.
        with_marks = sound.through(window.part(0, group[-1].tokens[-1].end))
        following = with_marks.speech() if with_marks.stop > span.stop else []
        sound = next((sound.through(run) for run in following if run.start <= sound.stop < run.stop), sound)
        own = [token for spelling in group for token in spelling.tokens]
        probability = statistics.fmean(math.exp(token.logprob) for token in own)
        start, end = sound.times
        word = Word(round(start, 3), round(end, 3), "".join(spelling.text for spelling in group), probability)
        words.append(PlacedWord(word, own, sound))
        begins_clause = not group[-1].is_spoken
    return words


def _spellings(tokens: Sequence[TimedToken], spell: Callable[[int], bytes]) -> list[_Characters]:
    """A token may end within a character."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    spellings: list[_Characters] = []
    for index, token in enumerate(tokens):
        unfinished, _ = decoder.getstate()
        if not unfinished:
            spellings.append(_Characters("", []))
        spellings[-1].text += decoder.decode(spell(token.id), final=index == len(tokens) - 1)
        spellings[-1].tokens.append(token)
    return spellings


def _grouped(spellings: Sequence[_Characters]) -> list[list[_Characters]]:
    """A word begins after a space, or with any letter of a script that has none. Punctuation alone is no word."""
    groups: list[list[_Characters]] = []
    for spelling in spellings:
        is_complete = groups and any(one.is_spoken for one in groups[-1])
        if not groups or (is_complete and _begins_word(groups[-1][-1].text, spelling.text)):
            groups.append([])
        groups[-1].append(spelling)
    if len(groups) > 1 and not any(one.is_spoken for one in groups[-1]):
        groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def _begins_word(before: str, text: str) -> bool:
    if not text:
        return False
    if text[0].isspace():
        # French, for one, has a space before some marks that end a clause.
        return text.strip() not in ("!", "?", ":", ";", "»", "%")
    is_unspaced = UNSPACED.search(before[-1:] + text[0])
    return bool(is_unspaced) and (text[0].isalnum() or unicodedata.category(text[0]) in OPENING_MARKS)


def _sound_of(span: Stretch, window: Stretch, begins_clause: bool) -> Stretch:
    """The alignment gives every moment to some token, so a word's span may take in a pause, or even a join."""
    runs: list[Stretch] = []
    for run in span.speech():
        if runs and run.times[0] - runs[-1].times[1] <= LONGEST_HESITATION:
            runs[-1] = runs[-1].through(run)
        else:
            runs.append(run)
    if runs:
        return runs[-1] if begins_clause else max(runs, key=lambda run: run.seconds)

    # The word lies in a pause, so it moves to the speech that it belongs with.
    before = dataclasses.replace(window, stop=span.start).speech()
    after = dataclasses.replace(window, start=span.stop).speech()
    if after and (begins_clause or not before):
        return after[0].part(0, 1 / RATE)
    return before[-1].part(before[-1].seconds - 1 / RATE) if before else span.pieces()[0]
