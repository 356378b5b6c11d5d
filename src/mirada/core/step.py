"""What the scheduler asks of the runner, and what comes back. Neither holds a tensor."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from mirada.core.adapters import NO_SLOT, AdapterHalf
from mirada.core.media import Placement, Unit
from mirada.core.outputs import Logprobs
from mirada.core.prompt import Floats
from mirada.core.sampling import SamplingParams

Mask = npt.NDArray[np.uint8]
"""A set of tokens: token t is bit t % 8 of byte t // 8."""
Halves = npt.NDArray[np.float16]
AWAITED = -1
"""Stands for the token that the step before samples, if that step's result is not in yet."""


@dataclass(slots=True)
class SampleSpec:
    """How to sample one token. What depends on earlier tokens is complete only once they are all in."""

    params: SamplingParams
    uniform: float
    """The random number for this place in the answer, in [0, 1)."""
    seen: set[int]
    """The tokens of the prompt and the answer, if there is a repetition penalty."""
    generated: Counter[int]
    """The tokens of the answer, if there is a frequency or presence penalty."""
    banned: list[int]
    mask: Mask | None = None
    """The tokens that a constraint allows; there is at least one."""
    pooled_from: int | None = None
    """If the allowed tokens from this id on are together likelier than any other one, one of them is sampled."""
    final: bool = False
    """Whether the chunk's later samples are void, even if this one confirms the draft."""


class PromptScoring(NamedTuple):
    """Prompt tokens whose logprobs are wanted. Token i is scored from the row of token i - 1."""

    indices: range
    token_ids: list[int]
    alternatives: int
    """How many of the likeliest tokens to report beside each."""


@dataclass(slots=True)
class Chunk:
    """A run of one sequence's tokens. A prefill, a part of one, and a decode step differ only in length."""

    sequence: int
    """The sequence's id."""
    start: int
    """The index of the first token in the sequence."""
    token_ids: list[int]
    """The last may be AWAITED."""
    tables: list[list[int]]
    """The sequence's blocks in each cache group, in the order of `Budgets.caches`."""
    samples: list[SampleSpec]
    """One for each of the last rows: none in the middle of a prompt, else one, and one more for each draft."""
    position_offset: float = 0
    """Unless `positions` is given, a token's rotary position is its index plus this, on every axis."""
    positions: Floats | None = None
    """[axes, tokens], for a prefill."""
    placements: tuple[Placement, ...] = ()
    scoring: PromptScoring | None = None
    following: int | None = None
    """The prompt's next token, if a draft head needs it. The placements then cover that one too."""
    spans: tuple[range, ...] = ()
    """The runs of tokens that see each other. All end within the chunk; the first may begin in a cached prefix."""
    is_predicted: bool = False
    """Whether its drafts come from the request's prediction. A draft head then leaves them as they are."""
    adapter_slot: int = NO_SLOT
    aligns: bool = False
    """Whether its result is to have the keys and queries of the alignment heads."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_drafts(self) -> int:
        return len(self.samples) - 1 if self.samples else 0

    @property
    def drafts(self) -> list[int]:
        """The speculative tokens that the chunk ends in."""
        return self.token_ids[len(self.token_ids) - self.num_drafts :]

    def keep_drafts(self, drafts: list[int]) -> None:
        """Puts these in place of the drafts that it has, which may be more."""
        self.token_ids[len(self.token_ids) - self.num_drafts :] = drafts
        del self.samples[1 + len(drafts) :]


class Context(NamedTuple):
    """For cross-attention: the keys and values of this unit's output go to these blocks."""

    unit: Unit
    blocks: list[int]


@dataclass(slots=True)
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    """Those of streams come first, and then those of prefills."""
    contexts: list[Context] = field(default_factory=list)
    """These are written before the chunks run."""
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
    adapter_loads: list[tuple[int, AdapterHalf]] = field(default_factory=list)
    """The adapters to put into these slots of the decoder, before the chunks run."""

    def __bool__(self) -> bool:
        return bool(self.chunks or self.encode or self.evict)


@dataclass(slots=True)
class ChunkResult:
    token_ids: list[int] = field(default_factory=list)
    """The tokens that follow the chunk: none in the middle of a prompt, and several if drafts were right."""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    embedding: Floats | None = None
    """What a model without a decoder gives in place of tokens."""
    alignment_keys: Halves | None = None
    """[context rows, heads, dim], if the chunk aligns and its step stored its context."""
    alignment_queries: Halves | None = None
    """[samples, heads, dim], if the chunk aligns."""


@dataclass(slots=True)
class StepResult:
    chunks: list[ChunkResult]
    encoded: dict[bytes, int] = field(default_factory=dict)
    """The size in bytes of each unit's output that was finished."""
    failed: dict[bytes, str] = field(default_factory=dict)
    """Why a unit could not be encoded."""
    broken: dict[int, str] = field(default_factory=dict)
    """By sequence, why its token is nonsense."""
    encoder_seconds: float = 0
    decoder_seconds: float = 0
