"""A checkpoint's draft head is left to speculative decoding, which loads it if it is asked for."""

from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.families.parts.vision.qwen_encoders import Qwen3VisionEncoder
from mirada.families.qwen3_5.config import MTP
from mirada.families.qwen3_5.layout import Qwen35Layout, Qwen35TextLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Qwen35(Model):
    def __init__(self, loader: Loader, layout: Qwen35Layout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        visual = loader.at(*TOWER_NAMES)
        self._vision = Qwen3VisionEncoder(visual, layout.vision, layout.deepstack, layout.decoder.width)
        loader.skip(*MTP.prefixes)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return self._vision(units)


class Qwen35Text(Model):
    """As in the reference, it also reads the decoder out of a checkpoint that has a tower."""

    def __init__(self, loader: Loader, layout: Qwen35TextLayout) -> None:
        self.decoder = Decoder(loader, layout.decoder, *DECODER_NAMES)
        loader.skip(*MTP.prefixes, *TOWER_NAMES)
