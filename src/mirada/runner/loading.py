"""Makes a family's model from a checkpoint."""

import hashlib
import json

import torch

from mirada.checkpoint.opening import open_weights
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.views import Fingerprinted, Skipped
from mirada.checkpoint.weights import RandomWeights, Weights
from mirada.core.config.settings import Settings
from mirada.layers.loader import Loader
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.place import WHOLE, Place
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend


def load_model(front: Frontend, settings: Settings, ops: Ops, place: Place = WHOLE) -> tuple[Model, bytes]:
    """The model and, if there is a disk cache, a digest of all that its encoder's output depends on."""
    checkpoint = front.checkpoint
    limits = settings.most_items
    quantization = quantization_of(checkpoint, settings.quantization)
    weights: Weights
    if settings.load_format == "dummy":  # Published checkpoints quantise only the decoder.
        weights = RandomWeights(settings.seed)
        decoder = Loader(ops, RandomWeights(settings.seed, quantization), place=place)
    else:
        weights = open_weights(checkpoint, quantization)
        decoder = Loader(ops, weights, place=place)
    fingerprinted = Fingerprinted(weights)
    if not front.layout.embeds and all(limits.get(modality) == 0 for modality in front.layout.placeholders):
        loader = Loader(ReferenceOps(torch.device("meta"), ops.dtype), Skipped(weights), decoder=decoder)
    else:
        loader = Loader(ops, fingerprinted if settings.cache_dir else weights, decoder=decoder)
    model = front.family.model_class()(loader, front.layout)
    weights.check_all_read()
    processors = checkpoint.processor_settings()
    inputs = [ops.cached_arithmetic, checkpoint.config.values, processors, fingerprinted.digest.hexdigest()]
    return model, hashlib.sha256(json.dumps(inputs, sort_keys=True, default=repr).encode()).digest()
