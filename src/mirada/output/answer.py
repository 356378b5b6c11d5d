"""What the step loop hands a sequence's results to."""

from abc import ABC, abstractmethod

from mirada.core.outputs import FinishReason
from mirada.core.step import ChunkResult
from mirada.scheduler.sequence import Sequence


class AnswerBuilder(ABC):
    """Builds one of a request's answers from the results of one sequence, and says when that answer has ended."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.token_ids: list[int] = []
        """The tokens of the answer so far."""
        self.finish_reason: FinishReason | None = None

    @abstractmethod
    def add(self, result: ChunkResult) -> int:
        """Returns how many of the result's tokens came before the answer's end."""

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason

    def start_over(self) -> None:
        """Readies the sequence for another scheduler, where the answer goes on from what it has."""
        self.sequence.start_over(scored=0)
