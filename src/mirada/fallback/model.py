"""The loaded model: transformers' encoders, and Mirada's decoder where the proof allows it."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import cast

import torch
import transformers
from torch import Tensor

from mirada.checkpoint.weight_files import weight_files
from mirada.core.config.settings import Settings
from mirada.core.media import NO_PIXELS, Encoded, Unit
from mirada.fallback.builder import ProcessedUnit
from mirada.fallback.checkpoint import quietly, refusing
from mirada.fallback.kernels import NativeKernels, in_slices
from mirada.fallback.layout import FallbackLayout
from mirada.fallback.native import unusual_in
from mirada.fallback.processor import Tensors
from mirada.fallback.proof import Proof, Verdict
from mirada.fallback.stepping import TransformersModel
from mirada.fallback.weights import Weight, load_pretrained, pack_weights
from mirada.layers.model import Encoding, Model
from mirada.ops.interface import Ops, Role

logger = logging.getLogger(__name__)

_FEWEST_ROUNDED_OUTPUTS = 256  # A matrix with fewer, such as a router's, is small and sensitive.


class FallbackModel(Model):
    """It has a `decoder` only if `layout.findings.is_native`."""

    def __init__(self, layout: FallbackLayout, settings: Settings, ops: Ops) -> None:
        self._layout = layout
        self._ops = ops
        self._threads = settings.threads or torch.get_num_threads()
        modalities = [modality for modality in layout.placeholders if settings.most_items.get(modality) != 0]
        with quietly():
            module = load_pretrained(layout, ops)
            with refusing(layout.checkpoint, "its language model cannot be found"):
                self.transformers = TransformersModel(module, ops.device, ops.dtype)
            verdict = Proof(layout, self.transformers, ops).verdict(modalities)
        layout.findings = verdict.findings
        if verdict.native:
            self.decoder = verdict.native.take_over(ops)
            layout.decoder = self.decoder.config
        pack_weights(module, ops, self._role_of)
        self.examples = [self._unit_of(tensors) for tensors in verdict.examples]
        """A small unit of each modality."""
        _log_path(verdict)

    def kernels(self, pause: Callable[[], None] = lambda: None) -> NativeKernels:
        return NativeKernels(self._ops, self._threads, pause)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        rows = []
        for unit in units:
            rows.append((yield from in_slices(functools.partial(self._rows_of, cast(ProcessedUnit, unit).tensors))))
        return Encoded(torch.cat(rows))

    def identity(self) -> bytes:
        """A digest of all that the encoder's output depends on. It reads all the weights' files."""
        checkpoint = self._layout.checkpoint
        versions = [transformers.__version__, self._ops.cached_arithmetic]
        digest = hashlib.sha256(json.dumps([versions, checkpoint.config.values], sort_keys=True, default=repr).encode())
        for path in [*sorted(checkpoint.folder.glob("*processor_config.json")), *weight_files(checkpoint)]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    @torch.inference_mode()
    def _rows_of(self, tensors: Tensors, pause: Callable[[], None]) -> Tensor:
        """[media tokens, width]. It runs in a thread of its own."""
        self._ops.claim_thread()
        with self.kernels(pause):
            call = self.transformers.call_for(tensors)
        # The proof saw a few small items. Should another bring more than embeddings, it is refused.
        if self._layout.findings.is_native and (name := unusual_in(call, self.transformers.language_model)):
            raise ValueError(f"it comes with special {name}, which Mirada's decoder does not take")
        rows: Tensor = call["inputs_embeds"][0, self._layout.processor.is_media(tensors)]
        return rows

    def _unit_of(self, tensors: Tensors) -> Unit:
        return ProcessedUnit(NO_PIXELS, max(len(self._layout.processor.media_tokens(tensors)), 1), tensors=tensors)

    def _role_of(self, path: str, weight: Weight) -> Role | None:
        outputs, inputs = weight.shape[-2:]
        is_in_a_layer = any(name.isdigit() for name in path.split("."))
        if outputs < _FEWEST_ROUNDED_OUTPUTS:
            return None
        if not is_in_a_layer:
            return "vocabulary" if outputs == self._layout.text_config.vocab_size else None
        if f".{path}".startswith(f".{self.transformers.path_of_language_model}"):
            return "decoder_down" if inputs > outputs else "decoder"
        return "tower_out" if inputs == outputs else "tower"


def _log_path(verdict: Verdict) -> None:
    findings = verdict.findings
    if verdict.native:
        path = f"transformers' processor and encoders, and Mirada's own decoder for its {verdict.native.name}"
    else:
        path = f"transformers' processor, encoders and language model, since {verdict.why_not_native}"
    if not findings.takes_rows:
        path += "; the encoders' output is not cached"
    logger.info("Fallback: %s", path)
    for modality, cause in findings.refused.items():
        logger.warning("The model will take no %s, since a short prompt with it fails: %s", modality, cause)
