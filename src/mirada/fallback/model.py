"""The loaded model: transformers' encoders, and Mirada's decoder where the proof allows it."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
import transformers
from torch import Tensor, nn

from mirada.checkpoint.weight_files import weight_files
from mirada.core.config.settings import Settings
from mirada.core.media import NO_PIXELS, Encoded, Unit
from mirada.core.step import Chunk
from mirada.fallback.builder import ProcessedUnit
from mirada.fallback.checkpoint import quietly, refusing
from mirada.fallback.kernels import NativeKernels, in_slices
from mirada.fallback.layout import FallbackLayout
from mirada.fallback.native import unusual_in
from mirada.fallback.processor import Tensors
from mirada.fallback.proof import Proof, Verdict
from mirada.fallback.rows import MediaRows
from mirada.fallback.stepping import Call, TransformersModel
from mirada.fallback.weights import Weight, load_pretrained, pack_weights
from mirada.layers.model import Encoding, Model
from mirada.ops.cpu import CpuOps
from mirada.ops.interface import Ops, Role
from mirada.runner.forward import with_media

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
            # The encoders take most of the proof's time, and it does not depend on how exact they are.
            pack_weights(self._encoder_modules(), ops, self._role_of)
            is_rounded = isinstance(ops, CpuOps) and settings.dtype not in ("float32", "float")
            with NativeKernels(ops):
                verdict = Proof(layout, self.transformers, ops, is_rounded).verdict(modalities)
        layout.findings = verdict.findings
        self._rows = verdict.rows
        if verdict.native:
            self.decoder = verdict.native.take_over(ops)
            layout.decoder = self.decoder.config
        pack_weights(module.named_modules(), ops, self._role_of)
        self.examples = [self._unit_of(tensors) for tensors in verdict.examples]
        """A small unit of each modality."""
        _log_path(verdict)

    def kernels(self, pause: Callable[[], None] = lambda: None) -> NativeKernels:
        return NativeKernels(self._ops, self._threads, pause)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        outputs = []
        for unit in units:
            work = functools.partial(self._encode_prompt, cast(ProcessedUnit, unit).tensors)
            outputs.append((yield from in_slices(work)))
        embeddings, *additions = map(torch.cat, zip(*outputs, strict=True))
        return Encoded(embeddings, tuple(additions))

    def put_media(self, call: Call, chunk: Chunk, outputs: Mapping[bytes, Encoded]) -> None:
        """Puts the encoder's output into a call of transformers' language model, whose prompt begins the chunk."""
        if self._rows and chunk.placements:
            embeddings = call["inputs_embeds"][0]
            is_media = torch.zeros(len(embeddings), dtype=torch.bool)
            for placement in chunk.placements:
                is_media[placement.start : placement.end] = True
            parts = with_media(self._ops, embeddings, [chunk], outputs)
            self._rows.put([part[is_media] for part in parts], call, is_media)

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
    def _encode_prompt(self, tensors: Tensors, pause: Callable[[], None]) -> list[Tensor]:
        """The parts of its media, [media tokens, width] each. It runs in a thread of its own."""
        self._ops.claim_thread()
        with self.kernels(pause):
            call = self.transformers.call_for(tensors)
        # The proof saw a few small items. Should another bring more than embeddings, it is refused.
        if self._layout.findings.is_native and (name := unusual_in(call, self.transformers.language_model)):
            raise ValueError(f"it comes with special {name}, which Mirada's decoder does not take")
        return cast(MediaRows, self._rows).take(call, self._layout.processor.is_media(tensors))

    def _encoder_modules(self) -> list[tuple[str, nn.Module]]:
        """Those outside the language model that share no weight with it or with the head."""
        model = self.transformers
        head = model.module.get_output_embeddings()
        others = {*model.language_model.parameters(), *(head.parameters() if head else ())}
        return [(path, one) for path, one in model.module.named_modules() if others.isdisjoint(one.parameters(False))]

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
    if verdict.examples and not findings.takes_rows:
        path += "; the encoders' output is not cached"
    logger.info("Fallback: %s", path)
    for modality, cause in findings.refused.items():
        logger.warning("The model will take no %s, since a short prompt with it fails: %s", modality, cause)
