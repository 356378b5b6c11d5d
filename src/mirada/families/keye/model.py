"""SigLIP at any size, with its position table stretched and rotary besides, before Qwen3."""

from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.keye.layout import KeyeLayout
from mirada.families.parts.names import DECODER_NAMES
from mirada.families.parts.vision.navit_encoder import NavitEncoder
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Keye(Model):
    def __init__(self, loader: Loader, layout: KeyeLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        self._vision = NavitEncoder(loader, layout.navit, layout.decoder.width, merge_first=True)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return self._vision(units)
