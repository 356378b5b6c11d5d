"""The processor's pixels and features, or the embedders' output for them."""

from mirada.core.media import NO_SIZE, MediaPlan, Size, Unit
from mirada.families.base import PrecomputedItem
from mirada.families.gemma3n.inputs import Features
from mirada.families.parts.precomputed.fields import Fields
from mirada.families.parts.precomputed.units import EncoderOutput, picture_unit


def read_images(fields: Fields, output: EncoderOutput, size: Size, tokens: int) -> list[PrecomputedItem]:
    """`tokens` are those of each image."""
    if not fields.encoded:
        pictures = fields.data(None, 3, size.height, size.width)
        return [_item("image", [picture_unit(picture, tokens)], size) for picture in pictures]
    items = []
    for rows in fields.matrices(output.width):
        items += [_item("image", [unit]) for unit in output.units_of(rows, tokens, fields.data_name)]
    return items


def read_sounds(fields: Fields, output: EncoderOutput, features: Features, tokens: int) -> list[PrecomputedItem]:
    """`tokens` are those of each unit."""
    if fields.encoded:
        clips = fields.matrices(output.width)
        return [_item("audio", output.units_of(rows, tokens, fields.data_name)) for rows in clips]
    items = []
    for clip in fields.features(features.bands, bands_first=False):
        starts = range(0, len(clip), features.unit_frames)
        units = [Unit(clip[start : start + features.unit_frames].copy(), tokens, modality="audio") for start in starts]
        items.append(_item("audio", units, duration=len(clip) * features.hop / features.sample_rate))
    return items


def _item(modality: str, units: list[Unit], size: Size = NO_SIZE, duration: float | None = None) -> PrecomputedItem:
    tokens = sum(unit.tokens for unit in units)
    plan = MediaPlan(type=modality, tokens=tokens, units=len(units), source_size=size, size=size, duration=duration)
    return plan, units
