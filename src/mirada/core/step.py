"""What the scheduler asks of the runner, and what comes back. Neither holds a tensor."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mirada.core.media import Placement, Unit
from mirada.core.outputs import Logprobs
from mirada.core.prompt import Floats
from mirada.core.sampling import SamplingParams

Mask = npt.NDArray[np.uint8]
"""A set of tokens: token t is bit t % 8 of byte t // 8."""
AWAITED = -1
"""Stands for the token that the step before draws, if that step's result is not in yet."""


@dataclass(slots=True)
class Draw:
    """How to choose the token after a chunk. What depends on earlier tokens is complete only once they are all in."""

    params: SamplingParams
    uniform: float
    """The sequence's next random number, in [0, 1)."""
    seen: set[int]
    """The tokens of the prompt and the answer, if there is a repetition penalty."""
    generated: Counter[int]
    banned: list[int]
    mask: Mask | None = None
    """The tokens that a constraint allows; there is at least one."""
    pooled_from: int | None = None
    """If the allowed tokens from this id on are together likelier than any other one, one of them is drawn."""
    final: bool = False
    """Whether the chunk's later draws are void, even if this one confirms the draft."""


@dataclass(slots=True)
class Chunk:
    """A run of one sequence's tokens. A prefill, a part of one, and a decode step differ only in length."""

    sequence: int
    start: int
    token_ids: list[int]
    """The last may be AWAITED."""
    positions: Floats
    """[axes, tokens]"""
    blocks: list[int]
    placements: tuple[Placement, ...]
    draw: Draw | None
    scored: range
    """Indices of the prompt tokens whose logprobs are wanted. Token i is scored from the row of token i - 1."""
    scored_ids: list[int]
    alternatives: int
    """How many of the likeliest tokens to report beside each scored one."""
    side_blocks: list[int] = field(default_factory=list)
    """Those of the sequence's sliding layers, or of its context. No model has both."""
    later: list[Draw] = field(default_factory=list)
    """The chunk ends in as many drafted tokens. `draw` is then for the row before them, and these for theirs."""
    following: int | None = None
    """The prompt's next token, if a draft head needs it. The placements then cover that one too."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def draws(self) -> list[Draw]:
        """One for each of its last rows."""
        return [self.draw, *self.later] if self.draw else []

    @property
    def drafts(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - len(self.later) :]

    def keep_drafts(self, drafts: list[int]) -> None:
        """In place of those that it has, which may be more."""
        self.token_ids[len(self.token_ids) - len(self.later) :] = drafts
        self.positions, self.later = self.positions[:, : len(self.token_ids)], self.later[: len(drafts)]


class Context(NamedTuple):
    """For cross-attention: the keys and values of this unit's output go to these blocks."""

    unit: Unit
    blocks: list[int]


@dataclass(slots=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    contexts: list[Context] = field(default_factory=list)
    """To be written before the chunks run."""
    least_chance: float = 0
    """A draft head fills the chunks' drafts, and stops where it gives them less of a chance than this."""
    encode: list[Unit] = field(default_factory=list)
    """Units to encode together. That may take many steps, and is dropped when a step names other units."""
    waiting: dict[bytes, list[int]] = field(default_factory=dict)
    """While units are encoded: the sequences that wait for each, in order of rank."""
    evict: list[bytes] = field(default_factory=list)
    """Keys of encoder output to free before anything else."""
    halved: bool = False
    """Whether its halves take turns, while the other's tokens travel to experts on other devices."""

    def __bool__(self) -> bool:
        return bool(self.chunks or self.encode or self.evict)


@dataclass(slots=True)
class ChunkResult:
    token_ids: list[int] = field(default_factory=list)
    """The tokens that follow the chunk: none in the middle of a prompt, and several if drafts were right."""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    embedding: Floats | None = None
    """In place of tokens, from a model that has no decoder."""


@dataclass(slots=True)
class StepResult:
    chunks: list[ChunkResult]
    encoded: dict[bytes, int] = field(default_factory=dict)
    """The size in bytes of each unit's output that was finished."""
    failed: dict[bytes, str] = field(default_factory=dict)
    """Why a unit could not be encoded."""
    encoder_seconds: float = 0
    decoder_seconds: float = 0
