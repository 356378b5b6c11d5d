"""Predicted output: a text that the request brings is followed through the answer, and its next tokens are drafted.

An answer alternates between copying the prediction and writing something of its own. Both are guessed:

- While it copies, the guess is the prediction's next token. After it departs, its place is looked up again, first near
  where it left off, and then anywhere.
- What it inserts is often markup, which repeats. So the guess is what it did last time after the same tokens, and that
  may be to take the prediction up again.

Every guess is checked against the answer, drafted or not, so each kind of guess has a measured chance. A token costs
the same however long the prediction and the answer are, but for a binary search.
"""

import bisect
import zlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple, Protocol

LOOKUP_SIZES = (4, 2)  # Runs of so many tokens are found anywhere in the prediction.
NEARBY = range(5)  # A single token is found only this far after the place where the answer left off.
SURE_MATCH = 3  # A shorter match that is not nearby may be chance.
LONGEST_MATCH = 8  # A longer one says no more about the next token.
HABIT_SIZES = (16, 8, 4, 2, 1)  # The longer ones tell the last of a box's four numbers from the others.
LONGEST_STREAK = 3
SURE_HABIT = 0.6
PATIENCE = 32  # It is longer than the markup between two paragraphs.

_PLACE_BITS = 22
_HASH_MASK = (1 << 40) - 1
_SPACE = zlib.crc32(b"")

# A move is what the answer did at one token: it wrote that token of its own, or it made one of these.
_COPY = -1
_COPY_BARE = -2  # It left out the space before the word, as after a tag.
_NUMBER = -3  # Markup is the same whatever numbers are in it, and they cannot be guessed.
_NO_GUESS = (_NUMBER, 0.0)


class TextCodec(Protocol):
    def token_bytes(self, token_id: int, /) -> bytes: ...

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...


class Draft(NamedTuple):
    token: int
    chance: float
    """That it is accepted, which includes that all the drafts before it are."""


class PredictedText:
    """A prediction's tokens, and an index of them. The answers of a request share it."""

    def __init__(self, text: str, codec: TextCodec, vocabulary_size: int) -> None:
        self._codec = codec
        self._vocabulary_size = vocabulary_size
        self.tokens = self._encode(text.encode(errors="replace"))
        words = {token: self.word_of(token) for token in set(self.tokens)}
        self.words = [words[token] for token in self.tokens]
        self._runs = {size: self._index(size) for size in LOOKUP_SIZES}

    def word_of(self, token: int) -> int:
        """A number that is the same for a token with a space before it and without."""
        return zlib.crc32(self._codec.token_bytes(token).lstrip(b" "))

    def is_number(self, token: int) -> bool:
        return self._codec.token_bytes(token).isdigit()

    def word_start(self, place: int) -> int:
        """Some tokenizers make the space before a number a token of its own. This is the place after that."""
        return place + 1 if self.words[place : place + 1] == [_SPACE] else place

    def bare(self, place: int) -> int | None:
        """The token at this place without its space, if that is one token too."""
        tokens = self._encode(self._codec.token_bytes(self.tokens[place]).lstrip(b" "))
        return tokens[0] if len(tokens) == 1 else None

    def places_after(self, words: list[int], near: int) -> Iterator[int]:
        """The places that follow these words: the first from `near` on, and the last before it."""
        entries = self._runs[len(words)]
        run = hash(tuple(words)) & _HASH_MASK
        first = bisect.bisect_left(entries, run << _PLACE_BITS | near)
        for entry in reversed(entries[max(first - 1, 0) : first + 1]):
            if entry >> _PLACE_BITS == run:
                yield entry - (run << _PLACE_BITS)

    def _index(self, size: int) -> "array[int]":
        """For each run of so many words, its hash and the place after it, in one number and in order."""
        runs = zip(*(self.words[start:] for start in range(size)), strict=False)
        entries = ((hash(run) & _HASH_MASK) << _PLACE_BITS | place for place, run in enumerate(runs, size))
        return array("q", sorted(entries))

    def _encode(self, text: bytes) -> list[int]:
        """A tokenizer may have tokens that its model lacks."""
        tokens = self._codec.encode(text.decode(errors="replace"), add_special_tokens=False)
        return [token for token in tokens if token < self._vocabulary_size]


class _Rate:
    """How often a kind of guess is right. It starts from a prior, and soon follows the answer."""

    __slots__ = ("_weight", "chance")

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._weight = 1

    def update(self, was_right: bool) -> None:
        self._weight = min(self._weight + 1, 128)
        self.chance += (was_right - self.chance) / self._weight


class _Habits:
    """The move that last followed each run of moves, and how many times in a row it has."""

    def __init__(self) -> None:
        self._after: dict[int, tuple[int, int]] = {}
        self._rates = {
            (size, streak): _Rate((streak + size / 4) / (streak + size / 4 + 2))
            for size in HABIT_SIZES
            for streak in range(LONGEST_STREAK + 1)
        }

    def guess(self, moves: list[int]) -> tuple[int, float]:
        """The likeliest next move, and its chance."""
        best = _NO_GUESS
        for size in HABIT_SIZES:
            if habit := self._after.get(hash((size, *moves[-size:]))):
                move, streak = habit
                chance = self._rates[size, streak].chance
                if chance > best[1]:
                    best = (move, chance)
        return best

    def learn(self, moves: list[int], move: int) -> None:
        for size in HABIT_SIZES:
            key = hash((size, *moves[-size:]))
            streak = 0
            if habit := self._after.get(key):
                usual, earlier = habit
                self._rates[size, earlier].update(usual == move)
                if usual == move:
                    streak = min(earlier + 1, LONGEST_STREAK)
            self._after[key] = (move, streak)


class Prediction:
    """Follows one answer through a predicted text."""

    def __init__(self, text: PredictedText) -> None:
        self._text = text
        self._words: list[int] = []
        self._moves: list[int] = []
        """Both have an entry for each token of the answer."""
        self._place = 0
        self._matched = 0
        """So many words before `_place` equal the answer's latest. With none, the answer is not copying."""
        self._left_off = 0
        """The place after the latest match that can be trusted."""
        self._habits = _Habits()
        self._rates = [_Rate(length / (length + 1)) for length in range(LONGEST_MATCH + 1)]
        """By the length of a match, the chance that it goes on."""
        self._used: set[int] = set()
        self._uncredited = 0

    @property
    def accepted(self) -> int:
        """The tokens of the prediction that the answer has repeated, however many of them were drafted."""
        return len(self._used)

    @property
    def rejected(self) -> int:
        return len(self._text.tokens) - self.accepted

    @property
    def is_of_use(self) -> bool:
        """Whether the answer has lately repeated any of it, or has only just begun."""
        return self._uncredited < PATIENCE

    def hear(self, token: int) -> None:
        """Takes the answer's next token."""
        self._words.append(self._text.word_of(token))
        self._uncredited += 1
        move = _NUMBER if self._text.is_number(token) else token
        self._follow(token)
        if self._matched == 1 and self._is_habit(move):
            self._matched = 0  # A piece of markup happens to be in the prediction too.
        if self._is_trusted():
            move = self._take_match(token)
        if not _is_copying(self._moves):
            self._habits.learn(self._moves, move)
        elif move == _COPY:
            return  # A passage is one move, so that the markup around it looks the same whatever its length.
        self._moves.append(move)

    def drafts(self) -> Iterator[Draft]:
        """The tokens that may follow, ever less likely. There may be no end to them."""
        text = self._text
        moves = self._moves[-max(HABIT_SIZES) :]
        place = self._place if self._matched else self._left_off
        matched = self._matched
        chance = 1.0
        while True:
            move, own_chance = _NO_GUESS if _is_copying(moves) else self._habits.guess(moves)
            if matched and self._rates[matched].chance > own_chance:
                move = _COPY
                own_chance = self._rates[matched].chance
            token: int | None = move
            if move == _COPY_BARE:
                place = text.word_start(place)
            if move >= 0:
                matched = 0
            elif move == _NUMBER or place >= len(text.tokens):
                return
            else:
                token = text.tokens[place] if move == _COPY else text.bare(place)
                place += 1
                matched = min(matched + 1, LONGEST_MATCH)
            if token is None:
                return
            chance *= own_chance
            yield Draft(token, chance)
            if not (move == _COPY and _is_copying(moves)):
                moves.append(move)

    def _follow(self, token: int) -> None:
        text = self._text
        if self._matched and self._place < len(text.tokens):
            self._rates[self._matched].update(text.tokens[self._place] == token)
            if text.words[self._place] == self._words[-1]:
                self._place += 1
                self._matched = min(self._matched + 1, LONGEST_MATCH)
                return
        self._find_place()

    def _find_place(self) -> None:
        """Takes the longest match of the answer's latest words, and of equal ones the likeliest to be meant."""
        text = self._text
        places = [self._left_off + 1 + distance for distance in NEARBY]
        for size in LOOKUP_SIZES:
            if size <= len(self._words):
                places += text.places_after(self._words[-size:], self._left_off)
        self._matched = 0
        for place in places:
            matched = self._match_before(place)
            if matched > self._matched:
                self._place = place
                self._matched = matched

    def _match_before(self, place: int) -> int:
        predicted = self._text.words
        if place > len(predicted):
            return 0
        most = min(place, len(self._words), LONGEST_MATCH)
        matched = 0
        while matched < most and predicted[place - 1 - matched] == self._words[-1 - matched]:
            matched += 1
        return matched

    def _is_habit(self, move: int) -> bool:
        usual, chance = self._habits.guess(self._moves)
        return usual == move and chance > SURE_HABIT

    def _is_trusted(self) -> bool:
        """Whether the match shows where the answer is. What it has copied once, it is unlikely to copy again."""
        latest = self._place - 1
        if not self._matched or latest in self._used:
            return False
        return self._matched >= SURE_MATCH or latest - self._left_off in NEARBY

    def _take_match(self, token: int) -> int:
        """Counts the match as accepted, and returns the move that its latest token was."""
        text = self._text
        latest = self._place - 1
        due = text.word_start(self._left_off)
        # One token alone proves nothing, unless it is the very one that was due.
        if self._matched > 1 or latest <= due:
            # Each token of the answer stands for at most one of the prediction.
            self._used.update(range(self._place - min(self._matched, self._uncredited), self._place))
            self._uncredited = 0
        is_bare = text.tokens[latest] != token or self._left_off < latest == due
        self._left_off = self._place
        return _COPY_BARE if is_bare else _COPY


def _is_copying(moves: list[int]) -> bool:
    return bool(moves) and moves[-1] == _COPY
