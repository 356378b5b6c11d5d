"""A thinker is its vision model with an audio tower beside it. The parts that speak are left out."""

from collections.abc import Generator, Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.qwen2_5_omni.layout import OmniLayout
from mirada.families.qwen2_vl.model import Qwen2Vl
from mirada.layers.audio import Conv1d, sinusoids
from mirada.layers.basic import Linear, Norm
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding
from mirada.layers.patches import Patches
from mirada.layers.tower import Tower

SPEECH = ("talker", "token2wav", "code2wav")

AnyLayout = TypeVar("AnyLayout", bound=OmniLayout)


class AudioTower(Tower):
    """Convolutions, then blocks that attend within a unit, then a head."""

    def __init__(self, loader: Loader, layout: OmniLayout) -> None:
        super().__init__(loader.at("layers"), layout.audio)
        self._norm = Norm(loader.at("ln_post"), layout.audio.width, layout.audio.eps, centred=True)

    def embed(self, features: Tensor, tokens: int) -> Tensor:
        """A unit's [frames, bands] -> [rows, width]."""
        raise NotImplementedError

    def head(self, rows: Sequence[Tensor]) -> Tensor:
        """From each unit's last state, all their tokens."""
        raise NotImplementedError

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        rows = []
        for unit in units:
            features = self._ops.upload(torch.from_numpy(np.require(unit.data, requirements=["C", "W"])))
            rows.append(self.embed(self._ops.constant(features), unit.tokens))
            yield
        lengths = list(map(len, rows))
        starts = self._ops.upload(torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)))
        [tokens] = yield from self.run(
            torch.cat(rows), Patches(starts, starts, None), lambda x: self.head(x.split(lengths))
        )
        return tokens


class PooledAudioTower(AudioTower):
    def __init__(self, loader: Loader, layout: OmniLayout) -> None:
        super().__init__(loader, layout)
        width = layout.audio.width
        loader.skip("audio_bos_eos_token")  # the reference never uses it
        self._first = Conv1d(loader, "conv1", width, layout.windows.bands)
        self._second = Conv1d(loader, "conv2", width, width, stride=2)
        self._table = self._ops.constant(sinusoids(layout.windows.window // 2, width))
        self._project = Linear.load(loader, "proj", layout.decoder.width, width, bias=True)

    def embed(self, features: Tensor, tokens: int) -> Tensor:
        x = self._second(self._first(features))
        return x + self._table[: len(x)]

    def head(self, rows: Sequence[Tensor]) -> Tensor:
        """A unit's odd last row is dropped."""
        x = torch.cat([own[: len(own) // 2 * 2] for own in rows])
        return self._project(self._norm((x[0::2] + x[1::2]) / 2))


class Thinker(Qwen2Vl[AnyLayout]):
    audio_tower: ClassVar[type[AudioTower]] = PooledAudioTower

    def __init__(self, loader: Loader, layout: AnyLayout) -> None:
        loader.skip(*SPEECH)
        if any(name.startswith("thinker.") for name in loader.weights.names):
            loader = loader.at("thinker")
        super().__init__(loader, layout)
        self._audio = self.audio_tower(loader.at("model.audio_tower", "audio_tower"), layout)
        self._additions = sum(layer < layout.vision.layers for layer in self._inner_mergers)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        pictures, sounds = ([unit for unit in units if unit.is_sound == kind] for kind in (False, True))
        if not sounds:
            return (yield from super().encode(units))
        heard = yield from self._audio(sounds)
        parts = {True: (heard, *[torch.zeros_like(heard)] * self._additions)}
        if pictures:
            parts[False] = (yield from super().encode(pictures)).parts
        rows = {
            kind: iter(torch.stack(both).split([unit.tokens for unit in (sounds if kind else pictures)], dim=1))
            for kind, both in parts.items()
        }
        embeddings, *additions = torch.cat([next(rows[unit.is_sound]) for unit in units], dim=1)
        return Encoded(embeddings, tuple(additions))
