"""One step of a model that has no decoder: a chunk is a whole prompt, and its answer is its unit's one row."""

import torch
import torch.nn.functional as F

from mirada.core.step import Step, StepResult
from mirada.runner.runner import EncoderOnly, Launch


class EmbeddingRunner(EncoderOnly):
    @torch.inference_mode()
    def run(self, step: Step) -> Launch:
        """The finished vectors go first, so that on a GPU they do not wait for the next batch."""
        vectors = None
        if units := [chunk.placements[0].unit for chunk in step.chunks]:
            outputs = [unit.encoded or self.encoder.outputs[unit.key] for unit in units]
            rows = [self.ops.upload(torch.as_tensor(output.embeddings)).float() for output in outputs]
            vectors = self.ops.download([F.normalize(torch.cat(rows))])
        launch = super().run(step)
        launch.vectors = vectors
        return launch

    def wait(self, launch: Launch) -> StepResult:
        vectors = launch.vectors()[0].numpy() if launch.vectors else ()
        for outcome, vector in zip(launch.result.chunks, vectors, strict=True):
            outcome.embedding = vector.copy()
        return launch.result
