import dataclasses
import math
from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.families.gemma3n.config import VISION_WIDTH
from mirada.families.gemma3n.conformer import Conformer
from mirada.families.gemma3n.decoder import GemmaDecoder
from mirada.families.gemma3n.embedder import Embedder
from mirada.families.gemma3n.layout import Gemma3nLayout, Gemma3nTextLayout
from mirada.families.gemma3n.mobilenet import MobileNet
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model
from mirada.ops.reference import ReferenceOps


class Gemma3nText(Model):
    def __init__(self, loader: Loader, layout: Gemma3nTextLayout) -> None:
        self.decoder = GemmaDecoder(loader, layout.text)


class Gemma3n(Model):
    def __init__(self, loader: Loader, layout: Gemma3nLayout) -> None:
        self._ops, width = loader.ops, layout.decoder.width
        # The decoder needs the embedders' tokens even where the encoders are left out.
        tokens = torch.cat([Embedder(loader.for_decoder(), config, width).tokens for config in layout.embedders])
        self.decoder = GemmaDecoder(loader, layout.text, tokens)
        vision, audio = layout.embedders
        self._conformer = Conformer(loader.at("model.audio_tower"), layout.conformer)
        self._embed_sound = Embedder(loader, audio, width)
        if loader.ops.dtype == torch.float16:  # MobileNet's convolutions overflow it before they are normalised
            loader = dataclasses.replace(loader, ops=ReferenceOps(loader.ops.device, torch.float32))
        self._vision_ops = loader.ops
        self._mean, self._std = torch.tensor([layout.pixels.mean, layout.pixels.std]).to(loader.ops.device)
        self._mobilenet = MobileNet(loader.at("model.vision_tower.timm_model"), layout.mobilenet)
        self._embed_picture = Embedder(loader, vision, width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        """One unit at a time: each is thousands of rows of work, so a batch would be no faster."""
        outputs = []
        for unit in units:
            data = self._ops.upload(torch.from_numpy(np.require(unit.data, requirements=["C", "W"])))
            outputs.append((yield from self._hear(data, unit.tokens) if unit.is_sound else self._see(data[0])))
        return Encoded(torch.cat(outputs))

    def _see(self, pixels: Tensor) -> Generator[None, None, Tensor]:
        pixels = (pixels - self._mean) / self._std if pixels.dtype == torch.uint8 else pixels
        features = yield from self._mobilenet(self._vision_ops.constant(pixels))
        return self._ops.constant(self._embed_picture(features * math.sqrt(VISION_WIDTH)))

    def _hear(self, features: Tensor, tokens: int) -> Generator[None, None, Tensor]:
        heard = self._embed_sound((yield from self._conformer(self._ops.constant(features))))
        filler = self._embed_sound.tokens[-1].expand(tokens - len(heard), -1)
        return torch.cat([heard, filler])
