"""Per-layer embeddings. They are made once for a token, and travel beside its state to the layers that read them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mirada.checkpoint.formats.codes import Coded
from mirada.families.parts.gemma.config import PerLayerConfig
from mirada.layers.basic import Linear, Norm
from mirada.layers.config import DecoderConfig
from mirada.layers.loader import Loader
from mirada.layers.vocabulary import TokenShare

PER_LAYER_TENSORS = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")
"""Only a pipeline's first stage reads these."""


class PerLayerEmbeddings:
    """Each is part looked up by the token's id, and part projected from its embedding."""

    def __init__(self, loader: Loader, decoder: DecoderConfig, config: PerLayerConfig) -> None:
        self._ops = loader.ops
        self._decoder = decoder
        self._config = config
        self._width = len(decoder.layers) * config.width
        self._share = TokenShare(loader, config.vocabulary)
        shape = (config.vocabulary, self._width)
        table = loader.projection("embed_tokens_per_layer", *shape, bias=False, rows=self._share.rows)
        # The table is as large as all the layers together, and is only looked up. Packing would hold it twice, so it
        # is kept as it is stored. Codes are the exception, since their values would take several times the room.
        self._packed = loader.ops.pack([table]) if isinstance(table.stored, Coded) else None
        if self._packed is None:
            narrowest = min(table.weight.dtype, loader.ops.dtype, key=lambda dtype: dtype.itemsize)
            self._table = table.weight.to(loader.ops.device, narrowest)
        self._project = Linear.load(loader, "per_layer_model_projection", self._width, decoder.width, bias=False)
        self._norm = Norm(loader.at("per_layer_projection_norm"), config.width, decoder.eps)

        row_of = torch.arange(decoder.vocabulary, dtype=torch.int32)
        row_of[config.vocabulary :] = config.blank_row
        row_of[[token for token in config.blank_ids if token < decoder.vocabulary]] = config.blank_row
        self._row_of = row_of.to(loader.ops.device)

    def look_up(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, layers * their width]"""
        rows = self._ops.empty(len(token_ids), dtype=torch.int32)
        self._ops.in_place(self._find_rows, rows, token_ids)
        return self._ops.scale(self._share.look_up(rows, self._read_rows), math.sqrt(self._config.width))

    def add_projection(self, embedded: Tensor, looked_up: Tensor) -> None:
        """Completes `looked_up`, [rows, layers, their width], in place, from `embedded`, [rows, width]."""
        root = math.sqrt(self._decoder.width)
        projected = self._ops.in_place(lambda x: x.div_(root), self._project(embedded))
        normed = self._norm(projected.view(looked_up.shape))
        self._ops.in_place(add_and_rescale, looked_up, normed)

    def _find_rows(self, rows: Tensor, token_ids: Tensor) -> None:
        torch.index_select(self._row_of, 0, token_ids, out=rows)

    def _read_rows(self, indices: Tensor) -> Tensor:
        if self._packed is not None:
            return self._ops.embed(self._packed, indices)
        rows = self._ops.empty(len(indices), self._width)
        return self._ops.in_place(lambda rows, indices: rows.copy_(F.embedding(indices, self._table)), rows, indices)


class PerLayerGate:
    """What one layer makes of its own embedding of a token, as far as the token's state lets it through."""

    def __init__(self, layer: Loader, decoder: DecoderConfig, config: PerLayerConfig) -> None:
        self._ops = layer.ops
        gate = layer.projection("per_layer_input_gate", config.width, decoder.width, bias=False)
        self._gate = Linear(layer.ops, [gate], "gelu_tanh")
        self._project = Linear.load(layer, "per_layer_projection", decoder.width, config.width, bias=False)
        self.output_norm = Norm(layer.at("post_per_layer_input_norm"), decoder.width, decoder.eps)

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        """[rows, width], [rows, the per-layer width] -> [rows, width], which is yet to pass `output_norm`."""
        return self._project(self._ops.multiply(self._gate(x), embedding))


def add_and_rescale(x: Tensor, other: Tensor) -> None:
    """In place. The sum keeps the magnitude that its two parts have."""
    x.add_(other).div_(math.sqrt(2))
