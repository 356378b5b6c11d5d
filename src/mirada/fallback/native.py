"""Mirada's own decoder, built from the tensors of transformers' language model."""

import copy
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from mirada.checkpoint.config import Config
from mirada.checkpoint.weights import Weights
from mirada.core.errors import CheckpointError
from mirada.fallback.layout import FallbackLayout
from mirada.fallback.rows import tensors_in
from mirada.fallback.stepping import Call, TransformersModel
from mirada.fallback.weights import Weight
from mirada.families.registry import native_family
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.ops.activation import Activation
from mirada.ops.interface import Matrix, Ops, Projection
from mirada.ops.reference import ReferenceOps
from mirada.runner.profiling import lone_prompt

_BLOCK_SIZE = 16


class NativeDecoder:
    """Making one raises a `CheckpointError` with the reason, if Mirada does not have this very language model.

    A likeness is not enough. A short proof cannot see a window, or a change of scale late in the context, so those must
    come from the family's own reading of the config, which refuses what it does not implement.
    """

    def __init__(self, layout: FallbackLayout, model: TransformersModel) -> None:
        self._model = model
        language_model = model.language_model
        model_type = language_model.config.model_type
        architecture = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")
        family = native_family([architecture])
        self.name = type(language_model).__name__
        if not family or self.name != modeling_auto.MODEL_MAPPING_NAMES.get(model_type):
            raise CheckpointError(f"Mirada has no {self.name}")
        self._family = family

        self._head = model.module.get_output_embeddings()
        if self._head is None:
            raise CheckpointError("the model names no output head")
        self._table = language_model.get_input_embeddings().weight
        self._is_tied = self._head.weight is self._table
        text = copy.copy(layout.checkpoint)
        values = language_model.config.to_dict() | {"tie_word_embeddings": self._is_tied}
        text.config = Config(values, "config.json: the language model's ")
        self.layout = family.load_layout(text)
        if self.layout.decoder.vocabulary != layout.vocabulary_size:
            raise CheckpointError("a media token lies beyond the language model's vocabulary")

    def logits(self, ops: Ops, token_ids: Tensor, is_media: Tensor, rows: Tensor | None, count: int) -> Tensor:
        """[count, vocabulary], after the last of the tokens. `rows` replace the embeddings of those that are media."""
        plain = _ProofOps(ops.device, ops.dtype)
        decoder = self._load(plain)
        batch, slots = lone_prompt(plain, decoder, len(token_ids), _BLOCK_SIZE)
        token_ids = token_ids.to(ops.device, torch.int32)
        x = decoder.embed(token_ids)
        if rows is not None:
            x[is_media, : rows.shape[1]] = rows
        caches = [plain.new_cache(kind, slots[kind]) for kind in decoder.cache_kinds]
        hidden = decoder(x, caches, dataclasses.replace(batch, token_ids=token_ids))
        return decoder.logits(hidden[-count:]).float()

    def take_over(self, ops: Ops) -> Decoder:
        """Loads the decoder, and leaves transformers' language model nothing but a view of its embeddings."""
        decoder = self._load(ops)
        config = decoder.config
        for module in (*self._model.language_model.modules(), self._head):
            for name, parameter in module._parameters.items():
                if isinstance(parameter, Weight) and parameter is not self._table:
                    module._parameters[name] = torch.empty(0, dtype=ops.dtype, device=ops.device)
        self._table.stored = None
        self._table.read_rows = lambda ids: decoder.embed(ids)[:, : config.width] / config.embedding_scale
        return decoder

    def _load(self, ops: Ops) -> Decoder:
        tensors = dict(self._model.language_model.named_parameters(prefix="model"))
        head = dict(self._head.named_parameters(prefix="lm_head"))
        if self._is_tied:
            del head["lm_head.weight"]
        weights = _InMemory(tensors | head)
        decoder: Decoder = self._family.model_class()(Loader(ops, weights), self.layout).decoder
        weights.check_all_read()
        return decoder


def unusual_in(call: Call, language_model: Any, start: int = 0) -> str | None:
    """What the call asks for besides causal attention over embeddings at consecutive positions, from `start` on."""
    named = inspect.signature(language_model.forward).parameters
    for name, value in call.items():
        for tensor in tensors_in(value):
            if name == "position_ids":
                is_usual = bool((tensor.cpu() == torch.arange(start, start + tensor.shape[-1])).all())
            elif name == "attention_mask":
                is_usual = tensor.ndim == 2 and bool(tensor.all())
            else:
                is_usual = name in ("inputs_embeds", "input_ids") or name not in named
            if not is_usual:
                return name
    return "is_causal" if call.get("is_causal") is False else None


class _InMemory(Weights):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._unread = set(tensors)
        self.names = tensors.keys()

    def shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name].shape) if name in self._tensors else None

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.shape(name) != shape:
            raise CheckpointError(f"the language model has no tensor {name} of {list(shape)}")
        self.skip(name)
        tensor = self._tensors[name]
        return cast(Tensor, tensor.stored) if isinstance(tensor, Weight) else tensor.cpu()

    def skip(self, name: str) -> None:
        self._unread.discard(name)

    def check_all_read(self) -> None:
        if self._unread:
            raise CheckpointError(f"Mirada's decoder has no use for tensor {min(self._unread)}")


class _ProofOps(ReferenceOps):
    """It widens a matrix only while it is used. So the proof is exact at any precision, and copies no weights."""

    def pack(self, projections: Sequence[Projection], gate: Projection | None = None) -> Matrix:
        return Matrix((projections, gate))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        (projection,), _ = cast(Any, table)
        return self.constant(projection.weight[ids.cpu()])

    def linear(
        self, x: Tensor, matrix: Matrix, activation: Activation | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return super().linear(x, super().pack(*cast(Any, matrix)), activation, add_to)
