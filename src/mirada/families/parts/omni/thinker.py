"""A thinker is a vision model with an audio encoder beside it."""

from collections.abc import Callable, Generator, Sequence

import torch
from torch import Tensor

from mirada.core.media import Encoded, Unit
from mirada.layers.loader import Loader
from mirada.layers.model import Encoding

AUDIO_NAMES = ("model.audio_tower", "audio_tower")

VisionEncoder = Callable[[Sequence[Unit]], Encoding]
AudioEncoder = Callable[[Sequence[Unit]], Generator[None, None, Tensor]]


def thinker_loader(loader: Loader) -> Loader:
    """The parts that speak are left out. A thinker that was saved alone has no prefix."""
    loader.skip("talker", "token2wav", "code2wav")
    if any(name.startswith("thinker.") for name in loader.weights.names):
        return loader.at("thinker")
    return loader


def see_and_hear(units: Sequence[Unit], vision: VisionEncoder, audio: AudioEncoder, additions: int = 0) -> Encoding:
    """`additions` says how many the vision encoder makes. For sound they are zeros."""
    pictures = [unit for unit in units if not unit.is_sound]
    sounds = [unit for unit in units if unit.is_sound]
    if not sounds:
        return (yield from vision(units))
    heard = yield from audio(sounds)
    sound_rows = _by_unit([heard] + [torch.zeros_like(heard)] * additions, sounds)
    picture_rows = []
    if pictures:
        seen = yield from vision(pictures)
        picture_rows = _by_unit(seen.parts, pictures)
    in_order = [sound_rows.pop(0) if unit.is_sound else picture_rows.pop(0) for unit in units]
    embeddings, *added = torch.cat(in_order, dim=1)
    return Encoded(embeddings, tuple(added))


def _by_unit(parts: Sequence[Tensor], units: Sequence[Unit]) -> list[Tensor]:
    """[all tokens, width] for each part -> [parts, tokens, width] for each unit"""
    return list(torch.stack(list(parts)).split([unit.tokens for unit in units], dim=1))
