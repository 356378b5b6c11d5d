"""Divides a decoder's layers among the stages of a pipeline. Settings are checked with this, so it has no torch."""

import itertools

from mirada.layers.config import DecoderConfig


def possible_cuts(config: DecoderConfig) -> list[int]:
    """The layers with which a later stage can begin. A cache stays on one stage, so all that read it must too."""
    cuts = set(range(1, len(config.layers)))
    for index, layer in enumerate(config.layers):
        for mixer in layer.mixers:
            if mixer.shares_cache_of is not None:
                cuts -= set(range(mixer.shares_cache_of + 1, index + 1))
    return sorted(cuts)


def layers_by_stage(config: DecoderConfig, stages: int) -> list[range]:
    """As evenly as the possible cuts allow. There must be enough of those."""
    count = len(config.layers)
    remaining = possible_cuts(config)
    starts = [0]
    for stage in range(1, stages):
        even = count * stage // stages
        later_stages = stages - 1 - stage
        candidates = remaining[: len(remaining) - later_stages]
        _, start = min((abs(cut - even), cut) for cut in candidates)
        starts.append(start)
        remaining = [cut for cut in remaining if cut > start]
    return [range(start, end) for start, end in itertools.pairwise([*starts, count])]
