from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.parts.towers import whole_units
from mirada.families.whisper.layout import WhisperLayout
from mirada.layers.basic import Linear, Norm
from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.stream import ResidualStream
from mirada.layers.towers.audio import Conv1d
from mirada.layers.towers.tower import Tower
from mirada.ops.interface import Batch


class Whisper(Model):
    def __init__(self, loader: Loader, layout: WhisperLayout) -> None:
        positions = LearnedPositions(loader.for_decoder().at("model.decoder"), layout.decoder)
        self.decoder = Decoder(loader, layout.decoder, "model.decoder", stream=positions)
        encoder = loader.at("model.encoder")
        width = layout.tower.width
        self._ops = loader.ops
        self._first = Conv1d(encoder, "conv1", width, layout.bands)
        self._second = Conv1d(encoder, "conv2", width, width, stride=2)
        self._positions = encoder.constant("embed_positions.weight", layout.rows, width)
        self._tower = Tower(encoder.at("layers"), layout.tower)
        self._norm = Norm(encoder.at("layer_norm"), width, layout.tower.eps, centred=True)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        windows = []
        for unit in units:
            features = self._ops.constant(torch.tensor(unit.data))
            windows.append(self._second(self._first(features), add_to=self._positions.clone()))
        patches = whole_units(self._ops, [len(self._positions)] * len(units))
        [states] = yield from self._tower.run(torch.cat(windows), patches, self._norm)
        return Encoded(states)


class LearnedPositions(ResidualStream):
    """Whisper has no rotary. It adds to each token's embedding that of its place in the sequence."""

    def __init__(self, body: Loader, config: DecoderConfig) -> None:
        super().__init__(config.width)
        self._ops = body.ops
        self._table = Linear.load(body.without_adapters(), "embed_positions", config.context, config.width, bias=False)

    def before_layers(self, x: Tensor, batch: Batch) -> None:
        assert batch.indices is not None
        self._ops.add(self._ops.embed(self._table.matrix, batch.indices), to=x)
