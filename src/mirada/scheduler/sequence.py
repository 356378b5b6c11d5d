"""One answer in the making: its tokens, how many of them are computed, and the blocks that hold them."""

import random
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Protocol, Self

from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.step import AWAITED, Chunk, Mask, PromptScoring, SampleSpec
from mirada.scheduler.caches.keys import extend_keys
from mirada.scheduler.ngram_ban import NgramBan
from mirada.scheduler.prediction import Prediction


class Constraint(Protocol):
    """Which tokens may come next. It hears each token of the answer once, even across a pre-emption."""

    complete: bool
    """Nothing more can follow."""
    failure: str | None
    """Why the answer can neither go on nor end."""
    pooled_from: int | None
    """See `SampleSpec`."""

    def mask(self) -> Mask: ...

    def advance(self, token: int) -> None: ...

    def fork(self) -> Self:
        """A copy that may hear drafted tokens."""


@dataclass(eq=False)
class Sequence:
    id: int
    """It rises with arrival."""
    prompt: Prompt
    params: SamplingParams
    random: random.Random
    priority: int = 0
    """Lower goes first."""
    end_tokens: frozenset[int] = frozenset()
    """These are banned until the answer has `min_tokens`."""
    bad_words: tuple[list[int], ...] = ()
    constraint: Constraint | None = None
    max_length: int = sys.maxsize
    """The most tokens that it may reach. The last of them is never computed."""
    prediction: Prediction | None = None
    """Whoever builds the answer tells it of each token."""
    ngram_ban: NgramBan | None = None
    aligns: bool = False
    """See `Chunk`."""

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.token_ids)
        self.prompt_length = len(self.tokens)
        self.length = len(self.tokens)
        """The tokens, and the one that a step in flight is sampling."""
        self.computed = 0
        """The tokens whose KV is stored, or will be once the steps in flight end."""
        self.is_decoding = False
        """Whether its prefill is over. After a pre-emption it has another, which includes the answer so far."""
        self.has_open_drafts = False
        """Whether a step in flight is checking drafts. Until it ends, nobody knows which blocks the sequence needs."""
        self.tables: list[list[int]] = []
        """While it runs: its blocks in each cache group."""
        self.committed_blocks = 0
        """So many of its first blocks have been offered to the prefix cache, or came from there."""
        self.cached_tokens = 0
        """The prompt tokens that were never computed, thanks to the prefix cache."""
        self.seen: set[int] = set(self.tokens) if self.params.repetition_penalty != 1 else set()
        self.generated: Counter[int] = Counter()
        """`SampleSpec` explains these two."""

        params = self.params
        self._has_penalties = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        self._unscored = range(0) if params.prompt_logprobs is None else range(1, self.prompt_length)
        self._was_preempted = False
        self._uniforms: list[float] = []
        self._block_keys: list[bytes] = []

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.id

    @property
    def awaits_token(self) -> bool:
        return self.length > len(self.tokens)

    # ---- The prefix cache

    @property
    def skippable(self) -> int:
        """The tokens before the first one whose logits are needed. Only those can come from the prefix cache."""
        return (self._unscored.start if self._unscored else self.length) - 1

    def block_keys(self, count: int, block_size: int) -> list[bytes]:
        """The keys of its first blocks, whose tokens must be known."""
        if len(self._block_keys) < count:
            extend_keys(self._block_keys, count, self.prompt, self.tokens, block_size)
        return self._block_keys[:count]

    def skip_to(self, end: int) -> None:
        """The tokens before `end` were found in the prefix cache."""
        if not self._was_preempted:
            self.cached_tokens += end - self.computed
        self.computed = end

    # ---- Chunks. Their tokens count as computed from the moment that they are made.

    def prefill_chunk(self, end: int, lookahead: int) -> Chunk:
        """The tokens up to `end`. With a `lookahead` of 1, the chunk also shows the token after them."""
        start = self.computed
        token_ids = self.tokens[start:end]
        if end > len(self.tokens):
            token_ids.append(AWAITED)
        chunk = Chunk(
            self.id,
            start,
            token_ids,
            self.tables,
            samples=[],
            positions=self.prompt.positions.between(start, end),
            placements=self.prompt.placed_between(start, end + lookahead),
            scoring=self._take_scoring(start, end),
            spans=self.prompt.spans_between(start, end),
            aligns=self.aligns,
        )
        self.computed = end
        if end == self.length:
            chunk.samples.append(self._sample_spec(end))
            self.length += 1
            self.is_decoding = True
        elif lookahead:
            chunk.following = self.tokens[end]
        return chunk

    def decode_chunk(self) -> Chunk:
        """The latest token."""
        start = self.computed
        token = self.tokens[start] if start < len(self.tokens) else AWAITED
        self.computed += 1
        self.length += 1
        samples = [self._sample_spec(start + 1)]
        return Chunk(self.id, start, [token], self.tables, samples, self.prompt.positions.offset, aligns=self.aligns)

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> None:
        """Unlike other tokens, drafts count as computed only once they are accepted."""
        self.has_open_drafts = bool(drafts)
        chunk.token_ids += drafts
        chunk.samples += [self._sample_spec(self.length + index) for index in range(len(drafts))]

    def append(self, token_ids: list[int]) -> None:
        """Takes in what a chunk gave: its accepted drafts, and the token that was sampled after them."""
        self.tokens += token_ids
        accepted = len(token_ids) - 1
        self.has_open_drafts = False
        self.length += accepted
        if self.is_decoding:  # Otherwise it was pre-empted meanwhile.
            self.computed += accepted
        if self.ngram_ban:
            self.ngram_ban.hear(token_ids)
        if self._has_penalties:
            self.seen.update(token_ids)
            self.generated.update(token_ids)
        if self.constraint:
            for token in token_ids:
                self.constraint.advance(token)

    # ---- Going back

    def put_back(self, chunk: Chunk) -> None:
        """Undoes its latest chunk. A constraint has heard nothing of it yet."""
        self.computed = chunk.start
        self.has_open_drafts = False
        if chunk.samples:
            self.length -= 1
        if chunk.scoring:
            self._unscored = range(chunk.scoring.indices.start, self.prompt_length)

    def preempt(self) -> None:
        """It has lost its blocks. If it has computed nothing yet, its cached tokens are counted afresh."""
        if self.computed > self.cached_tokens:
            self._was_preempted = True
        if not self._was_preempted:
            self.cached_tokens = 0
        self.computed = 0
        self.committed_blocks = 0
        self.is_decoding = False

    def start_over(self, scored: int) -> None:
        """Readies it for another scheduler. It keeps its tokens, and forgets its blocks and the steps in flight.

        The logprobs of the first `scored` tokens of the prompt are known.
        """
        self._was_preempted = True
        self.preempt()
        self.tables = []
        self.has_open_drafts = False
        self.length = len(self.tokens)
        if self.params.prompt_logprobs is not None:
            self._unscored = range(scored, self.prompt_length)

    def _take_scoring(self, start: int, end: int) -> PromptScoring | None:
        """The unscored prompt tokens that follow the rows from `start` to `end`."""
        indices = range(max(self._unscored.start, start + 1), min(self._unscored.stop, end + 1))
        if not indices:
            return None
        self._unscored = self._unscored[len(indices) :]
        return PromptScoring(indices, self.tokens[indices.start : indices.stop], self.params.prompt_logprobs or 0)

    def _sample_spec(self, index: int) -> SampleSpec:
        """For the token at this index. The nth token of the answer gets the nth random number, so a seed gives the
        same answer whether a token was drafted, or sampled again after a step was lost."""
        place = index - self.prompt_length
        while len(self._uniforms) <= place:
            self._uniforms.append(self.random.random())
        return SampleSpec(self.params, self._uniforms[place], self.seen, self.generated, [])
