"""Finds out at load how a model may be run, by trying each way on short prompts with media.

The reference is always transformers' own `generate`. The ways are, from the fastest to the most general:

1. Mirada's decoder, with the encoder's rows in place of the media tokens' embeddings.
2. transformers' language model, with those rows.
3. transformers' whole model, with the processor's tensors.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mirada.core.errors import CheckpointError
from mirada.fallback.checkpoint import cause_of, refusal
from mirada.fallback.layout import FallbackLayout, Findings
from mirada.fallback.native import NativeDecoder, unusual_in
from mirada.fallback.processor import DecodedItem, Tensors
from mirada.fallback.stepping import PLAIN_GENERATION, Call, Continuation, TransformersModel, without_media
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage

STEPS = 2  # The first shows the prefill, and the second how the positions go on.
OTHER_QUESTION = "Tell me how they differ, in a few words."
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_MASKED = -1e4  # A model may rule tokens out with any very low logit.


class Verdict(NamedTuple):
    findings: Findings
    native: NativeDecoder | None
    why_not_native: str
    examples: list[Tensors]
    """A prompt for each modality that works."""


@dataclass(frozen=True)
class _Reference:
    """What `generate` did with one prompt."""

    modality: str | None
    tensors: Tensors
    is_media: Tensor
    """[tokens] bool"""
    calls: list[Call]
    logits: Tensor
    """[STEPS, vocabulary]"""
    answer: list[int]

    @property
    def rows(self) -> Tensor:
        """[media tokens, width]"""
        if not self.is_media.any():
            if self.modality:
                raise CheckpointError("its media takes no tokens of the prompt")
            return torch.empty(0, 0)
        embeddings = self.calls[0].get("inputs_embeds") if self.calls else None
        if embeddings is None or embeddings.shape[:2] != (1, len(self.is_media)):
            raise CheckpointError("its media does not reach the language model as embeddings of the prompt's tokens")
        rows: Tensor = embeddings[0, self.is_media]
        return rows


class Proof:
    def __init__(self, layout: FallbackLayout, model: TransformersModel, ops: Ops) -> None:
        self._layout = layout
        self._processor = layout.processor
        self._model = model
        self._ops = ops

    @torch.inference_mode()
    def verdict(self, modalities: Collection[str]) -> Verdict:
        """`modalities` are those that requests may bring."""
        references: list[_Reference] = []
        refused = {}
        for modality in modalities or [None]:  # type: ignore[list-item]
            if cause := _failure(lambda: references.append(self._reference(modality))):  # noqa: B023
                refused[modality] = cause
        if not references:
            modality, cause = next(iter(refused.items()))
            raise refusal(self._layout.checkpoint, f"a short prompt with {modality or 'text'} fails: {cause}")

        natives: list[NativeDecoder] = []
        why_not_native = _failure(lambda: natives.append(self._native(references)))
        takes_rows = bool(natives) or not _failure(lambda: self._check_own(references, with_rows=True))
        if not takes_rows and (cause := _failure(lambda: self._check_own(references, with_rows=False))):
            raise refusal(self._layout.checkpoint, f"it cannot be run one token at a time: {cause}")

        separable = set()
        reading_text = set()
        with_media = [reference for reference in references if reference.modality]
        for reference in with_media if takes_rows else ():
            if not _failure(lambda: self._check_rows_stay(reference, others=1)):  # noqa: B023
                separable.add(str(reference.modality))
            elif _failure(lambda: self._check_rows_stay(reference, others=0)):  # noqa: B023
                reading_text.add(str(reference.modality))
        findings = Findings(bool(natives), takes_rows, frozenset(separable), frozenset(reading_text), refused)
        examples = [reference.tensors for reference in with_media]
        return Verdict(findings, natives[0] if natives else None, why_not_native, examples)

    def _reference(self, modality: str | None) -> _Reference:
        items = [_example(modality, 0, self._processor.sample_rate)] if modality else []
        tensors = self._processor.with_question(items, {})
        if modality and not any(
            leaf.ndim > 1 for leaf in _tensors_in(dict(tensors)) if leaf.shape != tensors["input_ids"].shape
        ):
            raise CheckpointError(f"the processor makes no tensors of {modality}")
        calls: list[Call] = []
        self._model.restore(self._model.first_state)
        with self._model.listening(lambda call: calls.append(dict(call))):
            outputs = self._model.module.generate(
                **self._model.on_device(tensors),
                **PLAIN_GENERATION,
                min_new_tokens=STEPS,
                max_new_tokens=STEPS,
                output_logits=True,
                return_dict_in_generate=True,
            )
        logits = torch.cat(outputs.logits).float()
        if len(logits) != STEPS or logits.shape[1] > self._layout.vocabulary_size:
            raise CheckpointError(
                f"its logits are {list(logits.shape)}, and not a row of its vocabulary for each token"
            )
        answer = outputs.sequences[0, -STEPS:].tolist()
        return _Reference(modality, tensors, self._processor.is_media(tensors), calls, logits, answer)

    def _native(self, references: list[_Reference]) -> NativeDecoder:
        native = NativeDecoder(self._layout, self._model)
        for reference in references:
            length = len(reference.is_media)
            for call, start in zip(reference.calls, [0, *range(length, length + STEPS - 1)], strict=True):
                if name := unusual_in(call, self._model.language_model, start):
                    raise CheckpointError(f"the model gives its language model special {name}")
            answered = torch.tensor(reference.answer[:-1])
            token_ids = torch.cat([reference.tensors["input_ids"][0], answered])
            is_media = torch.cat([reference.is_media, torch.zeros_like(answered, dtype=torch.bool)])
            rows = reference.rows.to(self._ops.device, self._ops.dtype)
            self._require_close(native.logits(self._ops, token_ids, is_media, rows, STEPS), reference.logits, "logits")
        return native

    def _check_own(self, references: list[_Reference], with_rows: bool) -> None:
        for reference in references:

            def put_rows_in(call: Call, reference: _Reference = reference) -> None:
                if reference.modality:
                    call["inputs_embeds"][0, reference.is_media] = reference.rows
                    for ours, theirs in zip(_tensors_in(call), _tensors_in(reference.calls[0]), strict=True):
                        self._require_close(ours, theirs, "inputs")

            continuation = Continuation(self._model)
            if with_rows:
                with self._model.listening(put_rows_in):
                    logits = [continuation.prefill(without_media(reference.tensors))]
            else:
                logits = [continuation.prefill(reference.tensors)]
            logits += [continuation.step(token) for token in reference.answer[:-1]]
            self._require_close(torch.cat(logits), reference.logits, "logits")

    def _check_rows_stay(self, reference: _Reference, others: int) -> None:
        """The item's rows must be the same with another question, and after so many larger items."""
        rate = self._processor.sample_rate
        items = [_example(str(reference.modality), index, rate) for index in range(others, -1, -1)]
        tensors = self._processor.with_question(items, {}, OTHER_QUESTION)
        rows = self._model.call_for(tensors)["inputs_embeds"][0, self._processor.is_media(tensors)]
        self._require_close(rows[-len(reference.rows) :], reference.rows, "rows")

    def _require_close(self, ours: Tensor, theirs: Tensor, what: str) -> None:
        if ours.shape != theirs.shape:
            raise CheckpointError(f"the {what} have another shape than transformers'")
        ours = ours.double().clamp(min=_MASKED)
        theirs = theirs.double().clamp(min=_MASKED)
        if not (ours - theirs).norm() <= _TOLERANCES[self._ops.dtype] * theirs[theirs > _MASKED].norm():
            raise CheckpointError(f"the {what} differ from transformers'")


def _failure(attempt: Callable[[], None]) -> str:
    """Why it fails, or an empty string."""
    try:
        attempt()
    except Exception as error:
        if is_shortage(error):
            raise
        return cause_of(error)
    return ""


def _tensors_in(values: Call) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(sorted(values.items())) if isinstance(leaf, Tensor)]


def _example(modality: str, index: int, sample_rate: int) -> DecodedItem:
    """Noise, of which each next one is larger. Pictures are long and low, since that makes the fewest tiles."""
    random = np.random.default_rng(index)
    if modality == "audio":
        return DecodedItem(modality, random.uniform(-0.3, 0.3, (1 + index) * sample_rate).astype(np.float32))
    frames = 2 if modality == "video" else 1
    pixels = random.integers(0, 256, (frames, 96 + 16 * index, 400 + 64 * index, 3), np.uint8)
    return DecodedItem(modality, pixels, timestamps=(0.0, 1.0), frame_rate=1, seconds=2)
