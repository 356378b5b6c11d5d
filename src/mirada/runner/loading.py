"""Makes a family's model from a checkpoint."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping

import torch

from mirada.checkpoint.adapters.library import AdapterLibrary
from mirada.checkpoint.adapters.matching import AdapterMatcher
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.opening import open_weights
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.views import Fingerprinted, Skipped
from mirada.checkpoint.weights import RandomWeights, Weights
from mirada.core.adapters import AdapterTarget
from mirada.core.config.settings import Settings
from mirada.core.utils.machine import return_freed_memory
from mirada.layers.adapters.slots import AdapterSlots
from mirada.layers.loader import Loader
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.place import WHOLE, Place
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend

KEPT_ADAPTERS = 8


def load_model(front: Frontend, settings: Settings, ops: Ops, place: Place = WHOLE) -> tuple[Model, bytes]:
    """The model and, if there is a disk cache, a digest of all that its encoder's output depends on."""
    checkpoint = front.checkpoint
    limits = settings.most_items
    weights = _weights(checkpoint, settings)
    decoder_weights = weights
    if settings.load_format == "dummy":  # Published checkpoints quantise only the decoder.
        decoder_weights = RandomWeights(settings.seed, quantization_of(checkpoint, settings.quantization))
    decoder = Loader(ops, decoder_weights, place=place, adapters=_adapter_slots(settings, ops, in_encoder=False))
    fingerprinted = Fingerprinted(weights)
    if not front.layout.embeds and all(limits.get(modality) == 0 for modality in front.layout.placeholders):
        loader = Loader(ReferenceOps(torch.device("meta"), ops.dtype), Skipped(weights), decoder=decoder)
    else:
        loader = Loader(ops, fingerprinted if settings.cache_dir else weights, decoder=decoder)
    loader = dataclasses.replace(loader, adapters=_adapter_slots(settings, loader.ops, in_encoder=True))
    model = front.family.model_class()(loader, front.layout)
    if loader.adapters and decoder.adapters:
        model.encoder_adapters = loader.adapters
        model.adapter_targets = loader.adapters.targets | decoder.adapters.targets
    weights.check_all_read()
    return_freed_memory()  # The tensors that were read lay between the packed ones.
    processors = checkpoint.processor_settings()
    inputs = [ops.cached_arithmetic, checkpoint.config.values, processors, fingerprinted.digest.hexdigest()]
    return model, hashlib.sha256(json.dumps(inputs, sort_keys=True, default=repr).encode()).digest()


def _weights(checkpoint: Checkpoint, settings: Settings) -> Weights:
    if settings.load_format == "dummy":
        return RandomWeights(settings.seed)
    return open_weights(checkpoint, quantization_of(checkpoint, settings.quantization))


def adapter_library(checkpoint: Checkpoint, settings: Settings, targets: Mapping[str, AdapterTarget]) -> AdapterLibrary:
    """It lives in the engine's process, so that a bad adapter is refused before any step."""
    matcher = AdapterMatcher(targets, functools.partial(_weights, checkpoint, settings), settings.max_lora_rank)
    return AdapterLibrary(checkpoint.name, matcher, settings.max_cpu_loras or max(KEPT_ADAPTERS, settings.max_loras))


def _adapter_slots(settings: Settings, ops: Ops, in_encoder: bool) -> AdapterSlots | None:
    return AdapterSlots(ops, settings.max_loras, settings.max_lora_rank, in_encoder) if settings.enable_lora else None
