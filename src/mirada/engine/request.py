"""A request in the engine: its answers, and who hears about them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from mirada.core.errors import MiradaError
from mirada.core.outputs import RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.timings import Timings
from mirada.engine.completion import Completion

Listener = Callable[[RequestOutput | MiradaError], None]
"""Called on the step loop's thread, so it must be quick. A finished output or an error is the last call."""


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    completions: list[Completion]
    listener: Listener
    streamed: bool
    """Whether the listener hears of every token, or only of the end."""
    timings: Timings
    units_encoded: Counter[int] = field(default_factory=Counter)
    """By item."""
    abandoned: bool = False
    replicas_lost: int = 0
    """Those that stopped while they were computing it."""

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    @property
    def unfinished(self) -> list[Completion]:
        return [completion for completion in self.completions if not completion.finish_reason]

    def output(self) -> RequestOutput:
        first = self.completions[0]
        return RequestOutput(
            request_id=self.id,
            prompt=self.prompt.text,
            prompt_token_ids=self.prompt.token_ids,
            prompt_logprobs=None if first.sequence.params.prompt_logprobs is None else first.prompt_logprobs,
            outputs=[completion.output() for completion in self.completions],
            finished=self.finished,
            num_cached_tokens=first.sequence.cached_tokens,
            media=[
                plan.report() | {"units_encoded": self.units_encoded[i]} for i, plan in enumerate(self.prompt.media)
            ],
            timings=self.timings.report() if self.finished else {},
        )
