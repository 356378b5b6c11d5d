"""Finds out at load how a model may be run, by trying each way on short prompts with media.

The reference is always transformers' own `generate`. The ways are, from the fastest to the most general:

1. Mirada's decoder, with the encoder's rows in place of the media tokens' embeddings.
2. transformers' language model, with those rows.
3. transformers' whole model, with the processor's tensors.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mirada.core.errors import CheckpointError
from mirada.fallback.checkpoint import cause_of, refusal
from mirada.fallback.layout import FallbackLayout, Findings
from mirada.fallback.native import NativeDecoder, unusual_in
from mirada.fallback.processor import Tensors
from mirada.fallback.rows import MediaRows, padded_in, tensors_in
from mirada.fallback.stepping import PLAIN_GENERATION, Call, Continuation, TransformersModel, without_media
from mirada.ops.interface import Ops
from mirada.ops.memory import is_shortage

T = TypeVar("T")

STEPS = 2  # The first shows the prefill, and the second how the positions go on.
OTHER_QUESTION = "Tell me how they differ, in a few words."
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_MASKED = -1e4  # A model may rule tokens out with any very low logit.


class Verdict(NamedTuple):
    findings: Findings
    native: NativeDecoder | None
    why_not_native: str
    rows: MediaRows | None
    """None if the model takes no media, or not as rows."""
    examples: list[Tensors]
    """A prompt for each modality that works."""


class _Reference(NamedTuple):
    """What `generate` did with one prompt."""

    modality: str | None
    tensors: Tensors
    is_media: Tensor
    """[tokens] bool"""
    calls: list[Call]
    logits: Tensor
    """[STEPS, vocabulary]"""
    answer: list[int]


class Proof:
    """Each check raises an error with the reason if it fails."""

    def __init__(self, layout: FallbackLayout, model: TransformersModel, ops: Ops, is_rounded: bool) -> None:
        """`is_rounded` tells that the encoders compute in less than their type. The language model never does."""
        self._layout = layout
        self._processor = layout.processor
        self._model = model
        self._ops = ops
        self._tolerance = _TOLERANCES[ops.dtype]
        self._encoder_tolerance = max(self._tolerance, _TOLERANCES[torch.float16] if is_rounded else 0)

    @torch.inference_mode()
    def verdict(self, modalities: Sequence[str]) -> Verdict:
        """`modalities` are those that requests may bring."""
        references = []
        refused = {}
        tried: list[str | None] = [*modalities] or [None]
        for modality in tried:
            reference, cause = _attempt(self._reference, modality)
            if "mm_token_type_ids" in cause and not self._processor.adds_token_types:
                self._processor.adds_token_types = True
                reference, cause = _attempt(self._reference, modality)
            if reference:
                references.append(reference)
            else:
                refused[modality or "text"] = cause
        if not references:
            name, cause = next(iter(refused.items()))
            raise refusal(self._layout.checkpoint, f"a short prompt with {name} fails: {cause}")

        native, why_not_native = _attempt(self._native, references)
        rows = None
        if modalities:
            rows, _ = _attempt(self._media_rows, references, native)
        if not (native or rows):
            _, cause = _attempt(self._check_continuation, references, None)
            if cause:
                raise refusal(self._layout.checkpoint, f"it cannot be run one token at a time: {cause}")

        separable = set()
        reading_text = set()
        safely_padded: set[str] = set()
        for reference in references:
            if not rows:
                break
            padded, _ = _attempt(self._check_rows_stay, reference, rows, 1)
            if padded is not None:
                separable.add(str(reference.modality))
                # Padding can change a clip's last frames at some lengths only, so one example shows nothing.
                safely_padded |= set() if reference.modality == "audio" else padded
            elif not _holds(self._check_rows_stay, reference, rows, 0):
                self._check_repeatable(reference, rows)
                reading_text.add(str(reference.modality))
        findings = Findings(
            is_native=bool(native),
            takes_rows=bool(rows),
            separable=frozenset(separable),
            reading_text=frozenset(reading_text),
            safely_padded=frozenset(safely_padded),
            refused=refused,
        )
        examples = [reference.tensors for reference in references if reference.modality]
        return Verdict(findings, native, why_not_native, rows, examples)

    def _reference(self, modality: str | None) -> _Reference:
        items = [self._processor.example(modality)] if modality else []
        tensors = self._processor.with_question(items, {})
        shapes = {tensor.shape for tensor in tensors_in(dict(tensors))}
        if modality and len(shapes) == 1:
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
            raise CheckpointError(f"its logits are {list(logits.shape)}, and not one for each token of its vocabulary")
        answer = outputs.sequences[0, -STEPS:].tolist()
        return _Reference(modality, tensors, self._processor.is_media(tensors), calls, logits, answer)

    def _native(self, references: list[_Reference]) -> NativeDecoder:
        native = NativeDecoder(self._layout, self._model)
        for reference in references:
            length = len(reference.is_media)
            for call, start in zip(reference.calls, [0, *range(length, length + STEPS - 1)], strict=True):
                if name := unusual_in(call, self._model.language_model, start):
                    raise CheckpointError(f"the model gives its language model special {name}")
            rows = None
            if reference.modality:
                first = reference.calls[0]
                (rows,) = MediaRows(first, reference.is_media).take(first, reference.is_media)
            answered = torch.tensor(reference.answer[:-1])
            token_ids = torch.cat([reference.tensors["input_ids"][0], answered])
            is_media = torch.cat([reference.is_media, torch.zeros_like(answered, dtype=torch.bool)])
            logits = native.logits(self._ops, token_ids, is_media, rows, STEPS)
            _require_close(logits, reference.logits, "logits", self._tolerance)
        return native

    def _media_rows(self, references: list[_Reference], native: NativeDecoder | None) -> MediaRows:
        rows = MediaRows(references[0].calls[0], references[0].is_media)
        if not native:
            self._check_continuation(references, rows)
        return rows

    def _check_continuation(self, references: list[_Reference], rows: MediaRows | None) -> None:
        """With `rows`, the model gets those in place of pixels, and must call its language model just as before."""

        def put_rows_in(rows: MediaRows, reference: _Reference, call: Call) -> None:
            expected = reference.calls[0]
            rows.put(rows.take(expected, reference.is_media), call, reference.is_media)
            for name in call.keys() | expected.keys():
                for ours, theirs in zip(tensors_in(call.get(name)), tensors_in(expected.get(name)), strict=True):
                    _require_close(ours, theirs, name, self._tolerance)

        for reference in references:
            continuation = Continuation(self._model)
            if rows:
                with self._model.listening(functools.partial(put_rows_in, rows, reference)):
                    logits = [continuation.prefill(without_media(reference.tensors))]
            else:
                logits = [continuation.prefill(reference.tensors)]
            logits += [continuation.step(token) for token in reference.answer[:-1]]
            _require_close(torch.cat(logits), reference.logits, "logits", self._tolerance)

    def _check_repeatable(self, reference: _Reference, rows: MediaRows) -> None:
        first = rows.take(reference.calls[0], reference.is_media)[0]
        again = rows.take(self._model.call_for(reference.tensors), reference.is_media)[0]
        if not _holds(_require_close, again, first, "rows", self._encoder_tolerance):
            problem = f"its encoder adds noise to {reference.modality}, so no answer could be repeated or checked"
            raise refusal(self._layout.checkpoint, problem)

    def _check_rows_stay(self, reference: _Reference, rows: MediaRows, others: int) -> set[str]:
        """The item's rows must be the same with another question, and after so many larger items.

        It gives the names of the tensors in which the item was padded.
        """
        items = [self._processor.example(str(reference.modality), index) for index in range(others, -1, -1)]
        tensors = self._processor.with_question(items, {}, OTHER_QUESTION)
        parts = rows.take(self._model.call_for(tensors), self._processor.is_media(tensors))
        for part, alone in zip(parts, rows.take(reference.calls[0], reference.is_media), strict=True):
            _require_close(part[-len(alone) :], alone, "rows", self._encoder_tolerance)
        return padded_in(tensors, reference.tensors)


def _require_close(ours: Tensor, theirs: Tensor, what: str, tolerance: float) -> None:
    """`tolerance` is a share of the length of `theirs`."""
    if ours.shape != theirs.shape:
        raise CheckpointError(f"the {what} have another shape than transformers'")
    ours = ours.float().clamp(min=_MASKED)
    theirs = theirs.float().clamp(min=_MASKED)
    if not (ours - theirs).norm() <= tolerance * theirs[theirs > _MASKED].norm():
        raise CheckpointError(f"the {what} differ from transformers'")


def _attempt(function: Callable[..., T], *arguments: Any) -> tuple[T | None, str]:
    """Its result, or why there is none."""
    try:
        return function(*arguments), ""
    except Exception as error:
        if is_shortage(error):
            raise
        return None, cause_of(error)


def _holds(check: Callable[..., object], *arguments: Any) -> bool:
    return not _attempt(check, *arguments)[1]
