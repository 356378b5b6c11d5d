from mirada.families.base import Layout
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.layers.model import Model


class TextModel(Model):
    """The model of any family that takes only text, and keeps its layers under the usual name."""

    def __init__(self, loader: Loader, layout: Layout) -> None:
        self.decoder = Decoder(loader, layout.decoder, "model")
