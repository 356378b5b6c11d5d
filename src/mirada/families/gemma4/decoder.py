"""Puts Gemma 4's decoder together."""

import functools

from torch import Tensor

from mirada.families.gemma4.layer import Gemma4Layer
from mirada.families.gemma4.text import Gemma4DecoderConfig, Gemma4TextLayout
from mirada.families.parts.gemma.config import PerLayerConfig
from mirada.families.parts.gemma.per_layer import PER_LAYER_TENSORS, PerLayerEmbeddings
from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Model
from mirada.layers.stream import ResidualStream
from mirada.ops.interface import Batch

_BODY = ("model.language_model", "model")


class Gemma4Text(Model):
    def __init__(self, loader: Loader, layout: Gemma4TextLayout) -> None:
        self.decoder = load_decoder(loader, layout.text)


def load_decoder(loader: Loader, text: Gemma4DecoderConfig) -> Decoder:
    # The stream holds the largest tensor, so it is read first, while little else takes memory.
    stream = None
    if text.per_layer:
        stream = StreamWithEmbeddings(loader.for_decoder().at(*_BODY), text.decoder, text.per_layer)
    return Decoder(loader, text.decoder, *_BODY, layer=functools.partial(Gemma4Layer, text=text), stream=stream)


class StreamWithEmbeddings(ResidualStream):
    """A row holds a token's state, and then its embedding for each layer."""

    def __init__(self, body: Loader, decoder: DecoderConfig, config: PerLayerConfig) -> None:
        super().__init__(decoder.width + len(decoder.layers) * config.width)
        self._ops = body.ops
        self._state_width = decoder.width
        self._embedding_width = config.width
        if body.place.is_first:
            self._per_layer = PerLayerEmbeddings(body, decoder, config)
        else:
            body.skip(*PER_LAYER_TENSORS)

    def from_embeddings(self, embedded: Tensor, token_ids: Tensor) -> Tensor:
        return self._ops.join(embedded, self._per_layer.look_up(token_ids))

    def before_layers(self, x: Tensor, batch: Batch) -> None:
        embeddings = x[:, self._state_width :].unflatten(1, (-1, self._embedding_width))
        self._per_layer.add_projection(x[:, : self._state_width], embeddings)

    def after_layers(self, x: Tensor) -> Tensor:
        return x[:, : self._state_width]
