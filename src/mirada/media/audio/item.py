"""What every kind of sound offers: one channel at the model's rate. It is mixed down first, and then resampled."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, Samples
from mirada.media.cancelling import CheckCancelled

BLOCK_SAMPLES = 1 << 16
"""So many are converted at a time."""
MIN_RATE = 1000
MAX_RATE = 768_000
MAX_CHANNELS = 64
_FILTER_SIZE = 64  # The resampler's filter spans so many samples at the lower rate.


class NoSound(RequestError):
    """The item opens, but has nothing to hear."""


class SampleBlock(NamedTuple):
    samples: Samples
    rate: int


class AudioItem(ABC):
    """It holds none of the samples that it makes."""

    probe: AudioProbe

    def __init__(self, check_cancelled: CheckCancelled) -> None:
        self._check_cancelled = check_cancelled

    @abstractmethod
    def blocks(self) -> Iterator[SampleBlock]:
        """All the sound in one channel, at the rate at which it is stored. That may change on the way."""

    def samples(self, span: range) -> Samples:
        """[len(span)]. A sample has the same value whichever span it is asked for in. Past the end is silence."""
        samples = np.zeros(len(span), np.float32)
        at = -span.start  # This is where the next piece would stand in `samples`.
        for piece in self._resampled_pieces():
            wanted = piece[max(0, -at) : len(span) - at]
            start = max(0, at)
            samples[start : start + len(wanted)] = wanted
            at += len(piece)
            if at >= len(span):
                break
        return samples

    def in_pieces(self, size: int) -> Iterator[Samples]:
        """All the samples, `size` at a time but for the last."""
        held = np.zeros(0, np.float32)
        for piece in self._resampled_pieces():
            held = np.concatenate([held, piece])
            while len(held) >= size:
                yield held[:size]
                held = held[size:]
        if len(held):
            yield held

    def _resampled_pieces(self) -> Iterator[Samples]:
        for rate, blocks in itertools.groupby(self.blocks(), lambda block: block.rate):
            for piece in _resampled((block.samples for block in blocks), rate, self.probe.rate):
                self._check_cancelled()
                yield piece


def check_format(rate: Any, channels: int) -> None:
    check.integer("the audio's sample rate", rate, MIN_RATE, MAX_RATE)
    check.integer("the audio's number of channels", channels, 1, MAX_CHANNELS)


def check_length(seconds: float, stored_samples: int, limits: Limits) -> None:
    """`stored_samples` counts those of all channels, at the sound's own rate."""
    limits.check("audio_seconds", seconds, f"the audio lasts at least {seconds:.7g} seconds")
    limits.check("samples", stored_samples, f"the audio's channels have at least {stored_samples} samples")


def resampled_length(samples: int, source_rate: int, target_rate: int) -> int:
    return math.ceil(Fraction(samples * target_rate, source_rate))


def _resampled(pieces: Iterable[Samples], source: int, target: int) -> Iterator[Samples]:
    if source == target:
        yield from pieces
        return
    import av  # It is slow to import, and samples at the model's rate do without it.

    resampler = av.AudioResampler("flt", "mono", target, options={"filter_size": str(_FILTER_SIZE)}, threads=1)

    def convert(piece: Samples) -> Samples:
        frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
        frame.sample_rate = source
        return np.concatenate([piece[:0], *(made.to_ndarray()[0] for made in resampler.resample(frame))])

    taken = 0
    given = 0
    for piece in pieces:
        converted = convert(piece)
        taken += len(piece)
        given += len(converted)
        yield converted
    # Silence pushes the rest out. A flush would give nothing for a clip that is shorter than the filter.
    rest = convert(np.zeros(4 * _FILTER_SIZE * (source // target + 1), np.float32))
    yield rest[: resampled_length(taken, source, target) - given]
