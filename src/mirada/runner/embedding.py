"""One step of a model that has no decoder: a chunk is a whole prompt, and its answer is its unit's one row."""

import torch
import torch.nn.functional as F

from mirada.core.step import Step, StepResult
from mirada.runner.executor import Launch, LocalExecutor


class EmbeddingRunner(LocalExecutor):
    def run(self, step: Step) -> Launch:
        """The finished vectors go first, so that on a GPU they do not wait for the next batch."""
        launch = Launch.of(step)
        self.compute(launch)
        self.encode(launch)
        return launch

    @torch.inference_mode()
    def compute(self, launch: Launch) -> None:
        if units := [chunk.placements[0].unit for chunk in launch.step.chunks]:
            outputs = [unit.encoded or self.encoder.outputs[unit.key] for unit in units]
            rows = [self.ops.upload(torch.as_tensor(output.embeddings)).float() for output in outputs]
            launch.vectors = self.ops.download([F.normalize(torch.cat(rows))])

    def sample(self, launch: Launch) -> None:
        pass

    def wait(self, launch: Launch) -> StepResult:
        vectors = launch.vectors()[0].numpy() if launch.vectors else ()
        for outcome, vector in zip(launch.result.chunks, vectors, strict=True):
            outcome.embedding = vector.copy()
        return launch.result
