"""What the step loop asks of whatever runs its steps."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.media import Encoded
from mirada.core.step import ChunkResult, Step, StepResult
from mirada.layers.model import Model
from mirada.ops.interface import Batch, Ops
from mirada.ops.place import PoolId
from mirada.runner import sampler
from mirada.runner.encoder import EncoderRunner


@dataclass(slots=True)
class Launch:
    """A step that the device has been given."""

    step: Step
    result: StepResult
    """The encoder's part is there at once, the decoder's after `wait`."""
    started: float = 0
    batch: Batch | None = None
    to_sample: tuple[Tensor, sampler.Samples] | None = None
    tokens_and_peaks: Callable[[], Sequence[Tensor]] | None = None
    """For each sample, its token and its highest logit."""
    vectors: Callable[[], Sequence[Tensor]] | None = None
    logprobs: list[tuple[list[int], sampler.Scores]] = field(default_factory=list)
    prompt_logprobs: list[tuple[ChunkResult, sampler.Scores]] = field(default_factory=list)
    deliveries: list[Callable[[], None]] = field(default_factory=list)
    """Each waits for a download, and puts it into the result."""
    short_of_memory: bool = False
    """If so, its chunks count as never computed."""

    @classmethod
    def of(cls, step: Step) -> "Launch":
        return cls(step, StepResult([ChunkResult([], [], []) for _ in step.chunks]))


class Executor(ABC):
    """Runs the step loop's steps: on the device of this process, or on those of its workers."""

    outputs: dict[bytes, Encoded]
    """Those of the encoder that this process holds."""

    @abstractmethod
    def run(self, step: Step) -> Launch:
        """Encodes, and fills the places for drafts. It may start on the chunks."""

    @abstractmethod
    def sample(self, launch: Launch) -> None:
        """Before the next `run`, and once the step's samples are complete."""

    @abstractmethod
    def wait(self, launch: Launch) -> StepResult | None:
        """None if the step ran out of memory in a worker, and can be taken back."""

    @abstractmethod
    def export(self, key: bytes) -> npt.NDArray[np.float32]:
        """A unit's output as [parts, tokens, width], in main memory."""

    def count_experts(self, counting: bool) -> None:  # noqa: B027
        """While it is on, no step is replayed."""

    def take_expert_loads(self) -> dict[PoolId, list[int]]:
        """The tokens that chose each expert since the last call."""
        return {}


class LocalExecutor(Executor):
    """On the device of this process. This is the part that every model has."""

    def __init__(self, ops: Ops, model: Model) -> None:
        self.ops = ops
        self.encoder = EncoderRunner(ops, model)
        self.outputs = self.encoder.outputs

    def warm_up(self, additions: int) -> None:
        """Before the first step."""

    @abstractmethod
    def compute(self, launch: Launch) -> None:
        """Starts on the step's chunks."""

    @torch.inference_mode()
    def encode(self, launch: Launch) -> None:
        started = time.perf_counter()
        self.encoder.run(launch.step, launch.result)
        launch.result.encoder_seconds = time.perf_counter() - started

    def export(self, key: bytes) -> npt.NDArray[np.float32]:
        return torch.stack(self.encoder.outputs[key].parts).float().cpu().numpy()
