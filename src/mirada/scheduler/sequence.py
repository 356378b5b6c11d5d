"""One answer in the making: its tokens, how many of them are computed, and the blocks that hold them."""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.step import Chunk, ChunkResult, Draw, Mask


class Constraint(Protocol):
    """Which tokens may come next. It hears each token of the answer once, even across a pre-emption."""

    complete: bool
    """Nothing more can follow."""
    failure: str | None
    """Why the answer can neither go on nor end."""

    def mask(self) -> Mask: ...

    def advance(self, token: int) -> None: ...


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

    tokens: list[int] = field(init=False)
    computed: int = 0
    """Tokens whose KV is stored, or will be once the step in flight ends."""
    blocks: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    """Prompt tokens that were never computed, thanks to the prefix cache."""
    was_preempted: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self._generated: Counter[int] = Counter()
        self._seen = set(self.tokens) if self.params.repetition_penalty != 1 else set()
        self._unscored = range(0) if self.params.prompt_logprobs is None else range(1, len(self.tokens))
        self._block_keys: list[bytes] = []

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.id

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1 >= len(self.prompt.token_ids)

    @property
    def skippable(self) -> int:
        """The tokens before the first one whose logits are needed; only those can come from the prefix cache."""
        return (self._unscored.start if self._unscored else len(self.tokens)) - 1

    def block_key(self, index: int, size: int) -> bytes:
        """Covers all that the block's KV depends on: tokens, positions and media, in it and before it."""
        while len(self._block_keys) <= index:
            start, end = len(self._block_keys) * size, (len(self._block_keys) + 1) * size
            media = [(p.unit.key, p.start - p.offset) for p in self.prompt.placed_between(start, end)]
            parent = self._block_keys[-1] if self._block_keys else self.prompt.cache_salt
            digest = hashlib.sha256(repr((parent, self.tokens[start:end], media)).encode())
            digest.update(self.prompt.positions.between(start, end).tobytes())
            self._block_keys.append(digest.digest())
        return self._block_keys[index]

    def chunk(self, count: int) -> Chunk:
        """The next `count` pending tokens."""
        start, end = self.computed, self.computed + count
        scored = range(max(self._unscored.start, start + 1), min(self._unscored.stop, end + 1))
        return Chunk(
            sequence=self.id,
            start=start,
            token_ids=self.tokens[start:end],
            positions=self.prompt.positions.between(start, end),
            blocks=self.blocks,
            placements=self.prompt.placed_between(start, end),
            draw=self._draw() if end == len(self.tokens) else None,
            scored=scored,
            scored_ids=self.tokens[scored.start : scored.stop],
            alternatives=self.params.prompt_logprobs or 0,
        )

    def advance(self, result: ChunkResult) -> None:
        self._unscored = self._unscored[len(result.prompt_logprobs) :]
        self.tokens += result.token_ids
        for token in result.token_ids:
            self._generated[token] += 1
            self._seen.add(token)
            if self.constraint:
                self.constraint.advance(token)

    def _draw(self) -> Draw:
        generated = len(self.tokens) - len(self.prompt.token_ids)
        banned = [
            word[-1]
            for word in self.bad_words
            if len(word) - 1 <= generated and self.tokens[len(self.tokens) - len(word) + 1 :] == word[:-1]
        ]
        if generated < self.params.min_tokens:
            banned += self.end_tokens
        mask = self.constraint.mask() if self.constraint else None
        return Draw(self.params, self.random.random(), banned, self._seen, self._generated, mask)
