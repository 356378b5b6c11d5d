import dataclasses
import functools
import math
from collections.abc import Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.gemma3n.config import VISION_WIDTH, TextConfig
from mirada.families.gemma3n.conformer import Conformer
from mirada.families.gemma3n.embedder import Embedder
from mirada.families.gemma3n.layer import Gemma3nLayer
from mirada.families.gemma3n.layout import Gemma3nLayout, Gemma3nTextLayout
from mirada.families.gemma3n.mobilenet import MobileNet
from mirada.families.gemma3n.stream import Gemma3nStream
from mirada.families.parts.towers import upload
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.ops.reference import ReferenceOps

_BODY = ("model.language_model", "model")


def _load_decoder(loader: Loader, text: TextConfig, last_tokens: Tensor | None = None) -> Decoder:
    # The stream holds the largest tensor, so it is read first, while little else takes memory.
    stream = Gemma3nStream(loader.for_decoder().at(*_BODY), text, last_tokens)
    return Decoder(loader, text.decoder, *_BODY, layer=functools.partial(Gemma3nLayer, text=text), stream=stream)


class Gemma3nText(Model):
    def __init__(self, loader: Loader, layout: Gemma3nTextLayout) -> None:
        self.decoder = _load_decoder(loader, layout.text)


class Gemma3n(Model):
    def __init__(self, loader: Loader, layout: Gemma3nLayout) -> None:
        self._ops = loader.ops
        width = layout.decoder.width
        # The decoder needs the embedders' tokens even where the encoders are left out.
        tokens = torch.cat([Embedder(loader.for_decoder(), config, width).tokens for config in layout.embedders])
        self.decoder = _load_decoder(loader, layout.text, tokens)
        vision, audio = layout.embedders
        self._conformer = Conformer(loader.at("model.audio_tower"), layout.conformer)
        self._embed_sound = Embedder(loader, audio, width)
        if loader.ops.dtype == torch.float16:
            # MobileNet's convolutions overflow that type before they are normalised.
            loader = dataclasses.replace(loader, ops=ReferenceOps(loader.ops.device, torch.float32))
        self._vision_ops = loader.ops
        self._mean = torch.tensor(layout.pixels.mean, device=loader.ops.device)
        self._std = torch.tensor(layout.pixels.std, device=loader.ops.device)
        self._mobilenet = MobileNet(loader.at("model.vision_tower.timm_model"), layout.mobilenet)
        self._embed_picture = Embedder(loader, vision, width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """One unit at a time: each is thousands of rows of work, so a batch would be no faster."""
        outputs = []
        for unit in units:
            data = upload(self._ops, unit)
            if unit.is_sound:
                output = yield from self._hear(data, unit.tokens)
            else:
                output = yield from self._see(data[0])
            outputs.append(output)
        return Encoded(torch.cat(outputs))

    def _see(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        """[height, width, 3], as bytes or already normalised -> [tokens, the decoder's width]"""
        if pixels.dtype == torch.uint8:
            pixels = (pixels - self._mean) / self._std
        features = yield from self._mobilenet(self._vision_ops.constant(pixels))
        return self._ops.constant(self._embed_picture(features * math.sqrt(VISION_WIDTH)))

    def _hear(self, features: Tensor, tokens: int) -> Generator[None, None, Tensor]:
        """[frames, bands] -> [tokens, the decoder's width]. The embedder's last token fills up a short clip."""
        states = yield from self._conformer(self._ops.constant(features))
        heard = self._embed_sound(states)
        filler = self._embed_sound.tokens[-1].expand(tokens - len(heard), -1)
        return torch.cat([heard, filler])
