from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.families.parts.vision.qwen_encoders import Qwen2VisionEncoder
from mirada.families.qwen2_vl.layout import Qwen2VlLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Qwen2Vl(Model):
    def __init__(self, loader: Loader, layout: Qwen2VlLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        self._vision = Qwen2VisionEncoder(loader.at(*TOWER_NAMES), layout.vision, layout.decoder.width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return self._vision(units)
