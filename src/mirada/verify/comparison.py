"""Holds an answer of Mirada's against the reference, which is teacher-forced along it: both see the same tokens."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from mirada.verify.answer import Answer
from mirada.verify.plain import PlainProcessor
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference

TOLERANCE = 1e-3
MEAN_RESIZING_ERROR = 0.5  # This is in levels of a byte. At sharp edges, single pixels are many levels apart.


@dataclass(frozen=True)
class Scores:
    """Logprobs of the tokens that Mirada reports at each position: the one that stands there, and the likeliest."""

    ours: list[Tensor]
    theirs: list[Tensor]
    """On both sides, a tensor [reported tokens] for each position."""
    same_top_token: Tensor
    """[positions]"""

    @property
    def largest_error(self) -> float:
        return (torch.cat(self.ours) - torch.cat(self.theirs)).abs().max().item()

    @property
    def kl(self) -> Tensor:
        """The divergence [positions] of Mirada's distribution from the reference's, among the reported tokens."""
        divergences = []
        for our_row, their_row in zip(self.ours, self.theirs, strict=True):
            ours = our_row.double().log_softmax(dim=0)
            theirs = their_row.double().log_softmax(dim=0)
            divergences.append((theirs.exp() * (theirs - ours)).sum())
        return torch.stack(divergences)


@dataclass(frozen=True)
class Comparison:
    tokens: int
    faults: dict[str, str]
    """What differs, for each of ids, positions and resizing that does."""
    has_positions: bool = False
    scores: Scores | None = None
    """It is None where the ids differ."""
    resizing_error: float | None = None
    """The largest, in levels of a byte, if the resizers of a video were compared."""

    def mismatches(self, tolerance: float = TOLERANCE) -> dict[str, str]:
        if self.scores is None or self.scores.largest_error <= tolerance:  # NaN fails this comparison, as it should.
            return self.faults
        error = self.scores.largest_error
        return self.faults | {"logprobs": f"the largest error is {error:.1e}, more than {tolerance:g}"}


def compare(answer: Answer, processor: Processor | PlainProcessor, reference: Reference) -> Comparison:
    tokens = len(answer.prompt_ids)
    inputs = processor.inputs(answer.case, answer.plans)
    for index, (ours, theirs) in enumerate(itertools.zip_longest(answer.prompt_ids, inputs["input_ids"][0].tolist())):
        if ours != theirs:
            return Comparison(tokens, {"ids": f"token {index} is {ours}, but the reference's is {theirs}"})
    logits, positions = reference.run(inputs, answer.token_ids[:-1])
    faults = {}
    fault = None if positions is None else _misplaced(torch.from_numpy(answer.positions), positions)
    if fault:
        faults["positions"] = fault
    largest = None
    for errors in processor.resizing_errors(answer.case, answer.plans):
        if errors is None:
            faults["resizing"] = "the reference resizes the frames to another size"
            break
        largest = max(largest or 0, errors.max().item())
        if errors.mean() > MEAN_RESIZING_ERROR:
            faults["resizing"] = f"the frames differ by {errors.mean():.1f} levels on average"
    return Comparison(tokens, faults, positions is not None, _scores(answer, logits), largest)


def _misplaced(ours: Tensor, theirs: Tensor) -> str | None:
    """Both are positions [axes, tokens]. A single axis stands for all."""
    wrong = (ours != theirs).any(dim=0).nonzero()
    if not len(wrong):
        return None
    index = int(wrong[0])
    return f"token {index} is at {ours[:, index].tolist()}, but the reference's is at {theirs[:, index].tolist()}"


def _scores(answer: Answer, logits: Tensor) -> Scores:
    """`logits` [tokens, vocabulary] are the reference's."""
    ours = []
    theirs = []
    same = []
    for entry, row in zip(answer.logprobs, logits[-len(answer.logprobs) :], strict=True):
        ids = torch.tensor(list(entry))
        ours.append(torch.tensor([value.logprob for value in entry.values()]))
        theirs.append(row.log_softmax(dim=0)[ids])
        same.append(ids[ours[-1].argmax()] == row.argmax())
    return Scores(ours, theirs, torch.stack(same))
