"""Qwen3's audio encoder before a dense Qwen3, under the makers' names or those of transformers."""

from collections.abc import Sequence

from mirada.core.media import Encoded, Unit
from mirada.families.parts.audio.qwen3_encoder import Qwen3AudioEncoder
from mirada.families.parts.names import DECODER_NAMES
from mirada.families.parts.omni.thinker import AUDIO_NAMES, thinker_loader
from mirada.families.qwen3_asr.layout import Qwen3AsrLayout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding, Model


class Qwen3Asr(Model):
    def __init__(self, loader: Loader, layout: Qwen3AsrLayout) -> None:
        thinker = thinker_loader(loader)
        self.decoder = Decoder(thinker, layout.decoder, *DECODER_NAMES)
        tower = thinker.at(*AUDIO_NAMES)
        projector = thinker.at("model.multi_modal_projector", "multi_modal_projector")
        self._audio = Qwen3AudioEncoder(
            tower,
            layout.audio,
            layout.windows.spectrum.bands,
            layout.audio_channels,
            layout.decoder.width,
            projector=None if tower.has("proj1.weight") else projector,
        )

    def encode(self, units: Sequence[Unit]) -> Encoding:
        return Encoded((yield from self._audio(units)))
