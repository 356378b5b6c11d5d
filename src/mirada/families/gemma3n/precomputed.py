"""The processor's pixels and features, or the embedders' output for them."""

from collections.abc import Sequence

from mirada.core.media import NO_SIZE, MediaPlan, Size, Unit
from mirada.families.gemma3n.layout import Gemma3nLayout
from mirada.families.precomputed import SOUND_NAMES, Fields, Precomputed, ReadItem
from mirada.media.tensors import Array


class Gemma3nPrecomputed(Precomputed[Gemma3nLayout]):
    def names(self, modality: str) -> Sequence[str]:
        return ("token_type_ids", *SOUND_NAMES) if modality == "audio" else ("token_type_ids",)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        layout, tokens = self.layout, self.layout.unit_tokens[modality]
        if fields.encoded:
            items = [
                self.encoded_tiles(rows, tokens, fields.data_name) for rows in fields.matrices(layout.decoder.width)
            ]
            if modality == "image":
                items = [[unit] for units in items for unit in units]
            return [_item(modality, units) for units in items]
        if modality == "audio":
            return [self._heard(clip, tokens) for clip in fields.features(layout.features.bands, bands_first=False)]
        size = layout.default_options
        pictures = fields.data(None, 3, size.height, size.width)
        return [_item(modality, [Unit(one.transpose(1, 2, 0)[None].copy(), tokens)], size) for one in pictures]

    def _heard(self, clip: Array, tokens: int) -> ReadItem:
        features = self.layout.features
        starts = range(0, len(clip), features.unit_frames)
        units = [Unit(clip[start : start + features.unit_frames].copy(), tokens) for start in starts]
        return _item("audio", units, duration=len(clip) * features.hop / self.layout.sample_rate)


def _item(modality: str, units: list[Unit], size: Size = NO_SIZE, duration: float | None = None) -> ReadItem:
    tokens = sum(unit.tokens for unit in units)
    plan = MediaPlan(type=modality, tokens=tokens, units=len(units), source_size=size, size=size, duration=duration)
    return plan, units
