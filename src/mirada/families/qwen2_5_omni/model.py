"""Qwen2.5-VL's encoder for pictures, and Whisper's with a pooling for sound, before Qwen2."""

from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.families.parts.audio.encoder import encode_windows
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.families.parts.omni.thinker import AUDIO_NAMES, see_and_hear, thinker_loader
from mirada.families.parts.vision.qwen_encoders import Qwen2VisionEncoder
from mirada.families.qwen2_5_omni.layout import Qwen25OmniLayout
from mirada.layers.basic import Linear, Norm
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.layers.towers.audio import Conv1d, sinusoids
from mirada.layers.towers.tower import Tower


class Qwen25Omni(Model):
    def __init__(self, loader: Loader, layout: Qwen25OmniLayout) -> None:
        thinker = thinker_loader(loader)
        self.decoder = Decoder(thinker, layout.decoder, *DECODER_NAMES)
        self._vision = Qwen2VisionEncoder(thinker.at(*TOWER_NAMES), layout.vision, layout.decoder.width)
        self._audio = PooledAudioEncoder(thinker.at(*AUDIO_NAMES), layout)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return see_and_hear(units, self._vision, self._audio)


class PooledAudioEncoder:
    def __init__(self, loader: Loader, layout: Qwen25OmniLayout) -> None:
        width = layout.audio.width
        loader.skip("audio_bos_eos_token")  # The reference never uses it.
        self._ops = loader.ops
        self._tower = Tower(loader.at("layers"), layout.audio)
        self._norm = Norm(loader.at("ln_post"), width, layout.audio.eps, centred=True)
        self._first = Conv1d(loader, "conv1", width, layout.windows.spectrum.bands)
        self._second = Conv1d(loader, "conv2", width, width, stride=2)
        self._positions = loader.ops.constant(sinusoids(layout.windows.window // 2, width))
        self._linear = Linear.load(loader, "proj", layout.decoder.width, width, bias=True)

    def __call__(self, units: Sequence[Unit]) -> Generator[None, None, Tensor]:
        """[tokens, the decoder's width]"""
        return encode_windows(self._ops, units, self._embed, self._tower, self._project)

    def _embed(self, features: Tensor, tokens: int) -> Tensor:
        """[frames, bands] -> [frames / 2, width]"""
        x = self._second(self._first(features))
        return x + self._positions[: len(x)]

    def _project(self, windows: Sequence[Tensor]) -> Tensor:
        """Each pair of a window's [rows, width] becomes a token. An odd last row is dropped."""
        x = torch.cat([rows[: len(rows) // 2 * 2] for rows in windows])
        return self._linear(self._norm((x[0::2] + x[1::2]) / 2))
