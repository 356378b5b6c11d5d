from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.families.parts.vision.qwen_encoders import Qwen3VisionEncoder
from mirada.families.qwen3_vl.layout import Qwen3VlLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Qwen3Vl(Model):
    def __init__(self, loader: Loader, layout: Qwen3VlLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        visual = loader.at(*TOWER_NAMES)
        self._vision = Qwen3VisionEncoder(visual, layout.vision, layout.deepstack, layout.decoder.width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return self._vision(units)
