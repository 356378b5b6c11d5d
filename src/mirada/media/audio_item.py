"""What every kind of sound offers: one channel at the model's rate. It is mixed down first, and then resampled."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import AudioProbe, Samples

BLOCK = 1 << 16  # samples that are converted at a time
RATES = 1000, 768_000
MAX_CHANNELS = 64
_FILTER_SIZE = 64  # in samples at the lower rate


class NoSound(RequestError):
    """The item opens, but has nothing to hear."""


class Block(NamedTuple):
    samples: Samples
    rate: int


class AudioItem(ABC):
    """Holds none of the samples that it makes."""

    probe: AudioProbe

    def __init__(self, go_on: Callable[[], None]) -> None:
        self._go_on = go_on

    @abstractmethod
    def _blocks(self) -> Iterator[Block]:
        """From the start."""

    def samples(self, span: range) -> Samples:
        """The same values whichever span they are asked for in. Past the end is silence."""
        samples, at = np.zeros(len(span), np.float32), -span.start
        for piece in self._at_rate():
            wanted = piece[max(0, -at) : len(span) - at]
            samples[max(0, at) : max(0, at) + len(wanted)] = wanted
            if (at := at + len(piece)) >= len(span):
                break
        return samples

    def in_pieces(self, size: int) -> Iterator[Samples]:
        """All the samples, `size` at a time but for the last."""
        held = np.zeros(0, np.float32)
        for piece in self._at_rate():
            held = np.concatenate([held, piece])
            while len(held) >= size:
                yield held[:size]
                held = held[size:]
        if len(held):
            yield held

    def _at_rate(self) -> Iterator[Samples]:
        for rate, blocks in itertools.groupby(self._blocks(), lambda block: block.rate):
            for piece in _resampled((block.samples for block in blocks), rate, self.probe.rate):
                self._go_on()
                yield piece


def check_form(rate: Any, channels: int) -> None:
    check.integer("the audio's sample rate", rate, *RATES)
    check.integer("the audio's number of channels", channels, 1, MAX_CHANNELS)


def check_length(seconds: float, values: int, limits: Limits) -> None:
    limits.check("audio_seconds", seconds, f"the audio lasts at least {seconds:.7g} seconds")
    limits.check("samples", values, f"the audio's channels have at least {values} samples")


def _resampled(pieces: Iterable[Samples], source: int, target: int) -> Iterator[Samples]:
    if source == target:
        yield from pieces
        return
    import av  # slow

    resampler = av.AudioResampler("flt", "mono", target, options={"filter_size": str(_FILTER_SIZE)}, threads=1)

    def convert(piece: Samples) -> Samples:
        frame = av.AudioFrame.from_ndarray(piece[None], "flt", "mono")
        frame.sample_rate = source
        return np.concatenate([piece[:0], *(made.to_ndarray()[0] for made in resampler.resample(frame))])

    taken = given = 0
    for piece in pieces:
        made = convert(piece)
        taken, given = taken + len(piece), given + len(made)
        yield made
    # Silence pushes the rest out. A flush would give nothing for a clip that is shorter than the filter.
    rest = convert(np.zeros(4 * _FILTER_SIZE * (source // target + 1), np.float32))
    yield rest[: -(-taken * target // source) - given]
