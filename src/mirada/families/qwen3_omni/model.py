"""Qwen3-VL's encoder for pictures, under other names, and Qwen3's for sound, before Qwen3 with experts."""

from collections.abc import Sequence

from mirada.core.media import Unit
from mirada.families.parts.audio.qwen3_encoder import Qwen3AudioEncoder
from mirada.families.parts.names import DECODER_NAMES, TOWER_NAMES
from mirada.families.parts.omni.thinker import AUDIO_NAMES, see_and_hear, thinker_loader
from mirada.families.parts.vision.qwen_encoders import QWEN2_MERGER_NAMES, Qwen3VisionEncoder
from mirada.families.qwen3_omni.layout import Qwen3OmniLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Qwen3Omni(Model):
    def __init__(self, loader: Loader, layout: Qwen3OmniLayout) -> None:
        thinker = thinker_loader(loader)
        width = layout.decoder.width
        self.decoder = Decoder(thinker, layout.decoder, *DECODER_NAMES)
        self._vision = Qwen3VisionEncoder(
            thinker.at(*TOWER_NAMES),
            layout.vision,
            layout.deepstack,
            width,
            merger_names=QWEN2_MERGER_NAMES,
            inner_mergers_name="merger_list",
        )
        bands = layout.windows.spectrum.bands
        self._audio = Qwen3AudioEncoder(thinker.at(*AUDIO_NAMES), layout.audio, bands, layout.audio_channels, width)

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return see_and_hear(units, self._vision, self._audio, self._vision.additions)
