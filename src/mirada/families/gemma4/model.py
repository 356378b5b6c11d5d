"""Gemma 4's decoder, with an encoder for pictures and, in some sizes, one for sound."""

import itertools
from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit, UnitModality
from mirada.families.gemma4.config import PictureTowerConfig, RawSoundConfig, SoundTowerConfig
from mirada.families.gemma4.conformer import SoundEncoder
from mirada.families.gemma4.decoder import load_decoder
from mirada.families.gemma4.layout import Gemma4Layout
from mirada.families.gemma4.unified import RawPictureEncoder, RawSoundEncoder
from mirada.families.gemma4.vision import PictureEncoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model

_Encoder = Callable[[Sequence[Unit]], Generator[None, None, Tensor]]


class Gemma4(Model):
    def __init__(self, loader: Loader, layout: Gemma4Layout) -> None:
        self.decoder = load_decoder(loader, layout.text)
        width = layout.decoder.width
        self._encoders: dict[UnitModality, _Encoder] = {}
        if isinstance(layout.vision, PictureTowerConfig):
            self._encoders["image"] = PictureEncoder(loader, layout.vision, width)
        else:
            self._encoders["image"] = RawPictureEncoder(loader, layout.vision, width)
        if isinstance(layout.audio, SoundTowerConfig):
            self._encoders["audio"] = SoundEncoder(loader, layout.audio, width)
        elif isinstance(layout.audio, RawSoundConfig):
            self._encoders["audio"] = RawSoundEncoder(loader, layout.audio, width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        outputs = []
        for modality, alike in itertools.groupby(units, lambda unit: unit.modality):
            output = yield from self._encoders[modality](list(alike))
            outputs.append(output)
        return Encoded(torch.cat(outputs))
