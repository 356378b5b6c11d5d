"""Plan: from an item's probe to the size, frames and tokens that the model will get of it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, VideoProbe
from mirada.prompt.media.cache import Probe
from mirada.prompt.media.items import LabelTokens, with_warnings
from mirada.prompt.media.options import BUDGET, MediaOptions
from mirada.prompt.media.pruning import dropped_count

_BISECTIONS = 20
_SOUND_IS_UNUSED = "the video's sound is left out, since this model takes no audio"


@dataclass(frozen=True)
class MediaPlanner:
    """Plans one item. The family's layout decides; this class only adds the budgets."""

    probe: Probe
    options: MediaOptions
    pruning_rate: float
    video_warnings: Sequence[str]
    """About the way in which a video was given."""

    def plan(self, most_tokens: int | None, label_tokens: LabelTokens) -> MediaPlan:
        """As large as the options ask, but within the item's own budget and, with its labels, within `most_tokens`.

        If it cannot fit `most_tokens`, the plan is the least possible. If it cannot fit its own budget, it is refused.
        """
        own_budget = self.options.budget if isinstance(self.options.budget, int) else None

        def fits(plan: MediaPlan) -> bool:
            billed = self._billed_tokens(plan)
            if own_budget is not None and billed > own_budget:
                return False
            return most_tokens is None or billed + label_tokens(plan) <= most_tokens

        plan = self._plan_with(self.options.processor)
        if fits(plan):
            return plan
        if not isinstance(self.probe, AudioProbe):
            plan = self._shrunk(plan, fits)
        if own_budget is not None:
            least = self._billed_tokens(plan)
            check.that(least <= own_budget, BUDGET, f"at least {least} for this item", own_budget)
        return plan

    def _billed_tokens(self, plan: MediaPlan) -> int:
        return plan.tokens - dropped_count(plan, self.pruning_rate)

    def _shrunk(self, whole: MediaPlan, fits: Callable[[MediaPlan], bool]) -> MediaPlan:
        """The largest plan that fits, or else the least. It is found by bisection on the share of `whole`."""
        layout = self.options.layout

        def plan_at(share: float) -> MediaPlan:
            return self._plan_with(layout.override(self.options.processor, layout.shrunk(whole, share)))

        best = plan_at(0)
        low = 0.0
        high = 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            candidate = plan_at(middle)
            if fits(candidate):
                low = middle
                if candidate.tokens >= best.tokens:
                    best = candidate
            else:
                high = middle
        if best.tokens >= whole.tokens:
            return whole
        choice = f"{best.size.width}x{best.size.height}"
        if best.timestamps:
            choice += f", {len(best.timestamps)} frames"
        return with_warnings(best, f"{BUDGET} chose {choice}: {best.tokens} tokens, not {whole.tokens}")

    def _plan_with(self, processor: Any) -> MediaPlan:
        """`processor` holds the processor's options, in the family's own form."""
        if isinstance(self.probe, ImageProbe):
            return self._plan_image(self.probe, processor)
        if isinstance(self.probe, AudioProbe):
            return self._plan_audio(self.probe, processor)
        return self._plan_video(self.probe, processor)

    def _plan_image(self, probe: ImageProbe, processor: Any) -> MediaPlan:
        plan = self.options.layout.plan_image(probe, processor)
        if probe.page is None:
            return plan
        return with_warnings(dataclasses.replace(plan, page=probe.page), *probe.warnings)

    def _plan_audio(self, probe: AudioProbe, processor: Any) -> MediaPlan:
        heard = dataclasses.replace(probe, samples=len(self.options.heard(probe)))
        return with_warnings(self.options.layout.plan_audio(heard, processor), *probe.warnings)

    def _plan_video(self, probe: VideoProbe, processor: Any) -> MediaPlan:
        layout = self.options.layout
        plan = layout.plan_video(probe, processor)
        warnings = []
        if probe.has_sound and "audio" not in layout.placeholders:
            warnings.append(_SOUND_IS_UNUSED)
        warnings += self.video_warnings
        if probe.sound:
            warnings += probe.sound.warnings
        return with_warnings(plan, *warnings)
