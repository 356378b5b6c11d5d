"""Finds Gemma 3's decoder in a checkpoint that has a tower too."""

from mirada.layers.config import DecoderConfig
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader


def load_decoder(loader: Loader, config: DecoderConfig) -> Decoder:
    """In the published files the head is under `language_model` as well, and in today's it is at the top."""
    if loader.has("language_model.model.norm.weight"):
        return Decoder(loader.at("language_model"), config, "model")
    return Decoder(loader, config, "model.language_model")
