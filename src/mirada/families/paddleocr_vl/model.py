"""SigLIP at any size, before a small dense Ernie 4.5."""

from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.paddleocr_vl.layout import PaddleOcrVlLayout
from mirada.families.parts.names import DECODER_NAMES
from mirada.families.parts.vision.navit_encoder import NavitEncoder
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class PaddleOcrVl(Model):
    def __init__(self, loader: Loader, layout: PaddleOcrVlLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        self._vision = NavitEncoder(loader, layout.navit, layout.decoder.width, merge_first=False)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return self._vision(units)
