"""One answer in the making: its tokens, how many of them are computed, and the blocks that hold them."""

import hashlib
import itertools
import random
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol, Self

from mirada.core.media import Unit
from mirada.core.prompt import Floats, Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.step import AWAITED, Chunk, ChunkResult, Draw, Mask

POSITIONS_AHEAD = 256  # worked out at once, since one costs as much as many


class Constraint(Protocol):
    """Which tokens may come next. It hears each token of the answer once, even across a pre-emption."""

    complete: bool
    """Nothing more can follow."""
    failure: str | None
    """Why the answer can neither go on nor end."""
    pooled_from: int | None
    """See `Draw`."""

    def mask(self) -> Mask: ...

    def advance(self, token: int) -> None: ...

    def fork(self) -> Self:
        """A copy that may hear drafted tokens."""


@dataclass(eq=False)
class Sequence:
    id: int
    """Rises with arrival."""
    prompt: Prompt
    params: SamplingParams
    random: random.Random
    priority: int = 0
    """Lower goes first."""
    end_tokens: frozenset[int] = frozenset()
    """Banned until the answer has `min_tokens`."""
    bad_words: tuple[list[int], ...] = ()
    constraint: Constraint | None = None
    longest: int = sys.maxsize
    """The most tokens that it may reach. The last of them is never computed."""

    tokens: list[int] = field(init=False)
    length: int = field(init=False)
    """Those, and the tokens that steps in flight are drawing."""
    computed: int = 0
    """Tokens whose KV is stored, or will be once the steps in flight end."""
    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    window_start: int = 0
    """Entries before this one are stale."""
    context_blocks: list[int] = field(default_factory=list)
    has_context: bool = False
    """Whether those are written, or will be."""
    cached_tokens: int = 0
    """Prompt tokens that were never computed, thanks to the prefix cache."""
    was_preempted: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.length = self._prompt_length = len(self.tokens)
        self._generated: Counter[int] = Counter()
        self._seen = set(self.tokens) if self.params.repetition_penalty != 1 else set()
        self._unscored = range(0) if self.params.prompt_logprobs is None else range(1, len(self.tokens))
        self._uniforms: list[float] = []  # by place in the answer
        self._block_keys: list[bytes] = []
        self._positions = 0, self.prompt.positions.prompt  # from that token on

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.id

    @property
    def is_decoding(self) -> bool:
        return self.computed == self.length - 1 >= self._prompt_length and not self.awaited_context

    @property
    def awaits_token(self) -> bool:
        return self.length > len(self.tokens)

    @property
    def awaited_context(self) -> Unit | None:
        return None if self.has_context else self.prompt.context

    @property
    def skippable(self) -> int:
        """The tokens before the first one whose logits are needed; only those can come from the prefix cache."""
        return (self._unscored.start if self._unscored else self.length) - 1

    def block_key(self, index: int, size: int) -> bytes:
        """Covers all that the block's KV depends on: tokens, positions and media, in it and before it."""
        while len(self._block_keys) <= index:
            start, end = len(self._block_keys) * size, (len(self._block_keys) + 1) * size
            media = [(p.unit.key, p.start - p.offset) for p in self.prompt.placed_between(start, end)]
            root = self.prompt.cache_salt, self.prompt.context and self.prompt.context.key
            parent = self._block_keys[-1] if self._block_keys else root
            digest = hashlib.sha256(repr((parent, self.tokens[start:end], media)).encode())
            digest.update(self.prompt.positions.between(start, end).tobytes())
            self._block_keys.append(digest.digest())
        return self._block_keys[index]

    def take(self, most: int, peek: bool = False) -> Chunk:
        """Up to `most` of the next tokens, which count as computed from now on. With `peek`, it shows one more."""
        start, length = self.computed, self.length
        end = self.computed = min(start + most, length)
        token_ids = self.tokens[start:end]
        if end > len(self.tokens):
            token_ids.append(AWAITED)
        draw = None
        if end == length:
            draw = self._draw(length)
            self.length += 1
        scored, scored_ids = self._unscored, []
        if scored:
            scored = range(max(self._unscored.start, start + 1), min(self._unscored.stop, end + 1))
            scored_ids, self._unscored = self.tokens[scored.start : scored.stop], self._unscored[len(scored) :]
        placements = self.prompt.placed_between(start, end + peek) if start < self._prompt_length else ()
        positions, alternatives = self._positions_between(start, end), self.params.prompt_logprobs or 0
        scoring, side = (scored, scored_ids, alternatives), self.context_blocks or self.window_blocks
        chunk = Chunk(self.id, start, token_ids, positions, self.blocks, placements, draw, *scoring, side)
        chunk.following = self.tokens[end] if peek and not draw else None
        return chunk

    def put_back(self, chunk: Chunk) -> None:
        """Undoes the latest `take`. A constraint has heard nothing of it yet."""
        self.computed = chunk.start
        if chunk.draw:
            self.length -= 1
        if chunk.scored:
            self._unscored = range(chunk.scored.start, self._prompt_length)

    def start_over(self, scored: int) -> None:
        """For another scheduler. It keeps its tokens, and forgets its blocks and the steps in flight.

        The logprobs of the first `scored` tokens of the prompt are known.
        """
        self.was_preempted = True
        self.length = len(self.tokens)
        self.computed = 0
        self.blocks = []
        self.window_blocks = []
        self.window_start = 0
        self.context_blocks = []
        self.has_context = False
        if self.params.prompt_logprobs is not None:
            self._unscored = range(scored, self._prompt_length)

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """They count as computed only once they are accepted."""
        chunk.token_ids += drafts
        chunk.positions = self._positions_between(chunk.start, chunk.end)
        chunk.later = [self._draw(self.length + index) for index in range(len(drafts))]

    def advance(self, result: ChunkResult) -> None:
        self.tokens += result.token_ids
        for _ in result.token_ids[1:]:
            self.computed += 1
            self.length += 1
        for token in result.token_ids:
            self._generated[token] += 1
            self._seen.add(token)
            if self.constraint:
                self.constraint.advance(token)

    def restrict(self, chunk: Chunk) -> None:
        """Completes its draws, once all tokens before it are in. Each supposes that the drafts before it are right."""
        draws, drafts = chunk.draws, chunk.drafts
        self._restrict(draws[0], [], self.constraint)
        constraint = self.constraint.fork() if self.constraint and drafts else None
        for count, (before, draw) in enumerate(itertools.pairwise(draws), 1):
            if constraint and not self._goes_on(constraint, before, drafts[count - 1]):
                before.final = True
                return
            if self.params.repetition_penalty != 1:
                draw.seen = self._seen.union(drafts[:count])
            if self.params.frequency_penalty or self.params.presence_penalty:
                draw.generated = self._generated + Counter(drafts[:count])
            self._restrict(draw, drafts[:count], constraint)

    def _goes_on(self, constraint: Constraint, draw: Draw, token: int) -> bool:
        if draw.mask is None or not draw.mask[token // 8] >> token % 8 & 1 or token in self.end_tokens:
            return False
        constraint.advance(token)
        return not (constraint.complete or constraint.failure)

    def _restrict(self, draw: Draw, drafts: list[int], constraint: Constraint | None) -> None:
        generated = len(self.tokens) + len(drafts) - self._prompt_length
        for *start, last in self.bad_words:
            if not start or (len(start) <= generated and (self.tokens[-len(start) :] + drafts)[-len(start) :] == start):
                draw.banned.append(last)
        if generated < self.params.min_tokens:
            draw.banned += self.end_tokens
        if constraint:
            draw.mask, draw.pooled_from = constraint.mask(), constraint.pooled_from

    def _draw(self, index: int) -> Draw:
        """For the token at that index. The nth token of the answer gets the nth random number, so a seed gives the
        same answer whether a token was drafted, or drawn again after a step was lost."""
        place = index - self._prompt_length
        while len(self._uniforms) <= place:
            self._uniforms.append(self.random.random())
        return Draw(self.params, self._uniforms[place], self._seen, self._generated, [])

    def _positions_between(self, start: int, end: int) -> Floats:
        first, known = self._positions
        if start < first or end > first + known.shape[1]:
            first, known = self._positions = start, self.prompt.positions.between(start, end + POSITIONS_AHEAD)
        return known[:, start - first : end - first]
