"""The text tower of CLIP and SigLIP. A text's last token stands for it."""

import math
from collections.abc import Callable, Generator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.clip.layout import TwoTowerLayout
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader
from mirada.layers.towers.tower import Block
from mirada.ops.interface import Batch
from mirada.scheduler.caches.full import FullCache

BLOCK_SIZE = 16

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries, keys and values, each [rows, heads, head_dim], what each row attends to."""
Integers = npt.NDArray[np.int64]


class TextTower:
    def __init__(self, loader: Loader, layout: TwoTowerLayout, causal: bool) -> None:
        config = layout.text
        self._ops = loader.ops
        self._causal = causal
        self._kind = FullCache(config.heads, config.width // config.heads)
        self._scale = self._kind.head_dim**-0.5
        tables = loader.at("embeddings").without_adapters()
        tables.skip("position_ids")
        self._tokens = Linear.load(tables, "token_embedding", layout.vocabulary_size, config.width, bias=False)
        self._positions = tables.constant("position_embedding.weight", layout.context_length, config.width)
        layers = loader.at("encoder.layers").with_role("tower")
        self._blocks = [Block(layers.at(str(index)), config) for index in range(config.layers)]
        self._norm = Norm(loader.at("final_layer_norm"), config.width, config.eps, centred=True)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[units, width]"""
        ops = self._ops
        lengths = np.array([len(unit.data) for unit in units])
        places = np.concatenate([np.arange(length) for length in lengths])
        starts = np.append(0, lengths.cumsum())
        x = ops.embed(self._tokens.matrix, self._upload(np.concatenate([unit.data for unit in units])))
        x = ops.add(self._positions.index_select(0, self._upload(places)), x)
        attention = self._attention(lengths, places, self._upload(starts))
        for block in self._blocks:
            attended = attention(*block.heads(x))
            if block is self._blocks[-1]:
                # Only each text's last row is needed after the last attention.
                last = self._upload(starts[1:] - 1)
                attended = attended.index_select(0, last)
                x = x.index_select(0, last)
            x = block.finish(x, attended)
            yield
        return self._norm(x)

    def _attention(self, lengths: Integers, places: Integers, starts: Tensor) -> Attend:
        """Only paged attention is causal. Its cache lives for this one batch, and each layer overwrites it."""
        ops = self._ops
        scale = self._scale
        if not self._causal:
            return lambda queries, keys, values: ops.attention(queries, keys, values, starts, scale)
        blocks = np.arange(len(lengths) * math.ceil(lengths.max() / BLOCK_SIZE)).reshape(len(lengths), -1)
        cache = ops.new_cache(self._kind, blocks.size * BLOCK_SIZE)
        slots = self._upload(blocks[:, 0].repeat(lengths) * BLOCK_SIZE + places)
        positions = self._upload(places)[None].float()
        batch = Batch(positions, slots, starts, self._upload(lengths), self._upload(blocks), BLOCK_SIZE)

        def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            ops.store_kv(keys, values, cache, batch)
            return ops.paged_attention(queries, cache, batch, scale)

        return attend

    def _upload(self, values: Integers) -> Tensor:
        return self._ops.upload(torch.from_numpy(values.astype(np.int32)))
