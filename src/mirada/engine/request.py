"""A request in the engine: its prompt, its task, and who hears of its outputs."""

import functools
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from mirada.core.errors import MiradaError
from mirada.core.outputs import EmbeddingRequestOutput, RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.timings import Timings
from mirada.output.answer import AnswerBuilder

OutputT = TypeVar("OutputT", bound=RequestOutput | EmbeddingRequestOutput)

Listener: TypeAlias = Callable[[OutputT | MiradaError], None]
"""It is called on the step loop's thread, so it must be quick. A finished output or an error is the last call."""


class EngineTask(ABC, Generic[OutputT]):
    """What the model is to do with a prompt, such as to generate or to embed. Many requests may share one."""

    compiling: Future[Any] | None = None
    """The task's grammar, if it has one. A client waits for it before `Engine.prepare`, and so hears of a bad one."""

    @abstractmethod
    def new_answers(
        self, request: "Request[OutputT]", sequence_ids: Iterator[int], seeds: random.Random
    ) -> list[AnswerBuilder]:
        """One for each sequence that the request needs. `seeds` serves a request that has no seed of its own."""

    @abstractmethod
    def output(self, request: "Request[OutputT]") -> OutputT | MiradaError:
        """What the request's listener gets, given its answers so far."""

    @abstractmethod
    def aborted_output(self, request_id: str) -> OutputT | MiradaError:
        """What stands for the output of a request that was aborted before its prompt was ready."""


@dataclass(eq=False)
class Request(Generic[OutputT]):
    """`Engine.prepare` makes it. Once it is submitted, only the step loop changes its answers."""

    id: str
    task: EngineTask[OutputT]
    prompt: Prompt
    timings: Timings
    listener: Listener[OutputT]
    priority: int = 0
    """Lower goes first."""
    streamed: bool = False
    """Whether the listener hears of every token, or only of the end."""

    answers: list[AnswerBuilder] = field(default_factory=list)
    """There are none before `Engine.submit`."""
    units_encoded: Counter[int] = field(default_factory=Counter)
    """For each media item, how many of its units were encoded for this request."""
    aborted: bool = False
    replicas_lost: int = 0
    """How many replicas stopped while they were computing it."""

    @property
    def finished(self) -> bool:
        return not self.unfinished

    @property
    def unfinished(self) -> list[AnswerBuilder]:
        return [answer for answer in self.answers if not answer.finish_reason]

    @property
    def cached_tokens(self) -> int:
        """The tokens of the prompt that came from the prefix cache."""
        return self.answers[0].sequence.cached_tokens

    @functools.cached_property
    def final_timings(self) -> dict[str, float]:
        """The first reading stops the clock, so read it only once the request has ended."""
        return self.timings.report()

    def media_report(self) -> list[dict[str, Any]]:
        """The `media` of an output."""
        return [plan | {"units_encoded": self.units_encoded[item]} for item, plan in enumerate(self._plan_reports)]

    def encoder_progress(self) -> tuple[int, int]:
        """How many of the prompt's new units are encoded, and how many it has."""
        new_units = {placement.unit.key for placement in self.prompt.placements if not placement.unit.encoded}
        return self.units_encoded.total(), len(new_units)

    @functools.cached_property
    def _plan_reports(self) -> list[dict[str, Any]]:
        return [plan.report() for plan in self.prompt.media]
