"""Qwen's pictures, and for sound the extractor's features or the audio tower's output."""

from collections.abc import Sequence

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.media import NO_PIXELS, Encoded, MediaPlan, Unit
from mirada.families.precomputed import SOUND_NAMES, Fields, ReadItem, runs
from mirada.families.qwen2_5_omni.layout import ClipPlan, OmniLayout
from mirada.families.qwen2_vl.precomputed import QwenPrecomputed
from mirada.media.tensors import Array


class OmniPrecomputed(QwenPrecomputed):
    layout: OmniLayout

    def names(self, modality: str) -> Sequence[str]:
        return SOUND_NAMES if modality == "audio" else super().names(modality)

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        if modality != "audio":
            return super().read(modality, fields)
        windows = self.layout.windows
        if fields.encoded:
            clips = [[self._encoded(rows)] for rows in self._clips(fields)]
        else:
            clips = [list(windows.cut(features)) for features in fields.features(windows.bands, bands_first=True)]
        check.that(all(clips), fields.data_name, "long enough for a token in each clip", list(map(len, clips)))
        return [
            (MediaPlan(type="audio", tokens=sum(u.tokens for u in units), units=len(units)), units) for units in clips
        ]

    def with_spacing(self, plan: MediaPlan, seconds: float) -> MediaPlan:
        return ClipPlan(**vars(super().with_spacing(plan, seconds)), spacing=seconds, places=tuple(range(plan.units)))

    def _clips(self, fields: Fields) -> list[Array]:
        """The tower joins its clips end to end, and the frame counts say where."""
        matrices, counts = fields.matrices(self.layout.decoder.width), fields.frame_counts()
        if counts is None:
            return matrices
        tokens, rows = list(map(self.layout.windows.tokens, counts)), list(map(len, matrices))
        fit = all(tokens) and rows in (tokens, [sum(tokens)])
        check.that(fit, fields.data_name, f"as many rows as the mask or lengths make, {sum(tokens)}", rows)
        return matrices if rows == tokens else list(runs(matrices[0], tokens))

    def _encoded(self, rows: Array) -> Unit:
        nothing = (np.zeros_like(rows),) * (self.layout.output_parts - 1)
        return Unit(NO_PIXELS, len(rows), encoded=Encoded(rows.copy(), nothing))
