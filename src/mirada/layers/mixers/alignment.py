"""Some heads of cross-attention look at the moment of the sound that a token is spoken in.

No back end's attention gives its weights, so those heads' queries and keys are copied out instead.
"""

import torch
from torch import Tensor

from mirada.layers.config import CrossAttentionConfig, DecoderConfig
from mirada.layers.mixers.base import Mixer
from mirada.layers.mixers.cross_attention import CrossAttention, HeadTap
from mirada.ops.interface import Ops
from mirada.ops.place import Place


class AlignmentTaps:
    """It must be made before any pass is recorded. All devices of a replica read it at the same times."""

    def __init__(
        self, ops: Ops, place: Place, config: DecoderConfig, mixers: dict[int, list[Mixer]], rows: int
    ) -> None:
        """`mixers` are this device's, by layer. A step has at most so many `rows`."""
        self._place = place
        heads = [(layer, head) for layer, mixer in aligning_mixers(config) for head in mixer.alignment_heads]
        _, sizes = aligning_mixers(config)[0]
        # The places of other devices' heads stay zero.
        self._queries = ops.constant(torch.zeros(rows, len(heads), sizes.head_dim))
        self._keys = ops.constant(torch.zeros(sizes.context_rows, len(heads), sizes.head_dim))
        for layer, own in mixers.items():
            for mixer in own:
                if isinstance(mixer, CrossAttention):
                    places = {head: index for index, (of, head) in enumerate(heads) if of == layer}
                    mixer.taps = self._taps(mixer, places)

    def queries(self, rows: int) -> Tensor:
        """[rows, heads, dim]: those of the latest pass."""
        return self._whole(self._queries[:rows])

    def keys(self) -> Tensor:
        """[context rows, heads, dim]: those of the context that was stored last."""
        return self._whole(self._keys)

    def _taps(self, mixer: CrossAttention, places: dict[int, int]) -> list[HeadTap]:
        """One for each run of neighbouring heads, since each costs a copy in every step."""
        own = [head for head in range(mixer.heads.start, mixer.heads.stop) if head in places]
        firsts = [head for head in own if head - 1 not in own]
        lasts = [head for head in own if head + 1 not in own]
        taps = []
        for first, last in zip(firsts, lasts, strict=True):
            among_own = slice(first - mixer.heads.start, last + 1 - mixer.heads.start)
            among_all = slice(places[first], places[last] + 1)
            taps.append(HeadTap(among_own, self._queries[:, among_all], self._keys[:, among_all]))
        return taps

    def _whole(self, own: Tensor) -> Tensor:
        return self._place.stages.sum(self._place.shards.sum(own.clone()))


def aligning_mixers(config: DecoderConfig) -> list[tuple[int, CrossAttentionConfig]]:
    """Those that have alignment heads, each with its layer's index."""
    return [
        (index, mixer)
        for index, layer in enumerate(config.layers)
        for mixer in layer.mixers
        if isinstance(mixer, CrossAttentionConfig) and mixer.alignment_heads
    ]
