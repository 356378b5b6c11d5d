"""Qwen's pictures, and for sound the extractor's features or the audio tower's output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.media import NO_PIXELS, Encoded, MediaPlan, Unit
from mirada.families.base import PrecomputedItem
from mirada.families.parts.audio.windows import MelWindows
from mirada.families.parts.omni.timeline import Timeline
from mirada.families.parts.precomputed.arrays import split_by
from mirada.families.parts.precomputed.fields import SOUND_NAMES, Fields
from mirada.families.parts.precomputed.grids import GridReader
from mirada.families.parts.precomputed.units import EncoderOutput
from mirada.media.tensors import Array


def read_omni_items(
    timeline: Timeline, output: EncoderOutput, modality: str, given: Mapping[str, Any]
) -> list[PrecomputedItem]:
    if modality != "audio":
        return GridReader(timeline.geometry, output, with_spacing=timeline.with_spacing).read(modality, given)
    fields = Fields(given, modality, SOUND_NAMES)
    windows = timeline.windows
    if fields.encoded:
        clips = [[_sound_unit(rows, output)] for rows in _embeddings_by_clip(fields, windows, output.width)]
    else:
        clips = [list(windows.cut(features)) for features in fields.features(windows.spectrum.bands, bands_first=True)]
    check.that(all(clips), fields.data_name, "long enough for a token in each clip", [len(units) for units in clips])
    items = []
    for units in clips:
        plan = MediaPlan(type="audio", tokens=sum(unit.tokens for unit in units), units=len(units))
        items.append((plan, units))
    return items


def _embeddings_by_clip(fields: Fields, windows: MelWindows, width: int) -> list[Array]:
    """[tokens, width] each. The tower joins its clips end to end, and the frame counts say where."""
    matrices = fields.matrices(width)
    counts = fields.frame_counts()
    if counts is None:
        return matrices
    tokens = [windows.tokens(frames) for frames in counts]
    rows = [len(matrix) for matrix in matrices]
    fit = all(tokens) and rows in (tokens, [sum(tokens)])
    check.that(fit, fields.data_name, f"as many rows as the mask or lengths make, {sum(tokens)}", rows)
    return matrices if rows == tokens else list(split_by(matrices[0], tokens))


def _sound_unit(embeddings: Array, output: EncoderOutput) -> Unit:
    """From [tokens, width]. Sound adds nothing to the decoder's later layers."""
    zeros = (np.zeros_like(embeddings),) * (output.parts - 1)
    return Unit(NO_PIXELS, len(embeddings), encoded=Encoded(embeddings.copy(), zeros))
