"""Chooses which of a file's tracks of sound are heard.

Tracks that add to each other, such as a microphone and a game's sound, are mixed. One that stands in for another, as a
dubbed one does, is left out. So is a copy, and a second voice that speaks at the same time.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import av
import numpy as np
import numpy.typing as npt
from av.stream import Disposition

from mirada.core.errors import RequestError
from mirada.media.audio.item import NoSound
from mirada.media.audio.track import AudioTrack

_EXTRAS = Disposition.dub | Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired

_STEP_SECONDS = 0.04  # Loudness is measured over so long.
_STEPS_PER_MOMENT = 12
_BAND_EDGES_HERTZ = np.geomspace(100, 3600, 13)

_SILENT = 3e-5  # This is as loud as the last bit of 16.
_FAINT = 3e-3  # This is as loud as an open line.
_MOST_OVERLAP = 0.25  # Two voices at once tend to overlap by more, and a voice and music by less.
# In a copy, no band of any moment is off by more than these shares of its own level and of the usual one together.
_COPY_ERROR = 0.25
_COPY_FLOOR = 0.05


class TrackLabel(NamedTuple):
    """What the header says of a track."""

    number: int
    """Among the file's tracks of sound, from 0."""
    language: str | None
    is_default: bool
    is_extra: bool

    @classmethod
    def of(cls, number: int, stream: av.AudioStream) -> Self:
        language = (stream.language or "und")[:20]
        return cls(
            number=number,
            language=None if language == "und" else language,
            is_default=bool(stream.disposition & Disposition.default),
            is_extra=bool(stream.disposition & _EXTRAS),
        )

    def __str__(self) -> str:
        return f"{self.number + 1} ({self.language})" if self.language else f"{self.number + 1}"

    def stands_in_for(self, other: "TrackLabel") -> bool:
        if self.is_extra:
            return True
        return self.language is not None and other.language is not None and self.language != other.language


class ChosenTracks(NamedTuple):
    used: dict[TrackLabel, AudioTrack]
    redundant: int = 0
    """How many of the others are silent or copies, so that nothing is lost with them."""

    def warning(self, track_count: int) -> str | None:
        """`track_count` is that of the file. There is no warning if one track holds all that there is to hear."""
        left_out = track_count - self.redundant - len(self.used)
        if len(self.used) == 1 and not left_out:
            return None
        names = ", ".join(map(str, sorted(self.used)))
        heard = f"audio tracks {names} are mixed" if len(self.used) > 1 else f"audio track {names} is used"
        if not left_out:
            return heard
        causes = "another language, a commentary, a voice at the same time, damage, or the media limits"
        return f"{heard}, and {left_out} more left out: {causes}"


def choose_tracks(labels: Sequence[TrackLabel], open_track: Callable[[TrackLabel], AudioTrack]) -> ChosenTracks:
    """Earlier labels are preferred. A faint track never keeps another from being heard."""
    if len(labels) == 1:
        return ChosenTracks({labels[0]: open_track(labels[0])})
    used: dict[TrackLabel, AudioTrack] = {}
    silent: dict[TrackLabel, AudioTrack] = {}
    loud: dict[TrackLabel, _Loudness] = {}
    copies = 0
    failure = None
    for label in labels:
        if any(label.stands_in_for(other) for other in loud):
            continue
        try:
            track = open_track(label)
        except NoSound as cause:
            failure = cause
            continue
        except RequestError:
            if not loud:
                raise
            break  # The tracks have reached a limit, or one is damaged. That is no cause to refuse those before it.
        loudness = _Loudness.of(track)
        if loudness.steps.max() <= _SILENT:
            silent[label] = track
        elif not all(loudness.adds_to(other) for other in loud.values()):
            copies += 1
        elif not any(loudness.overlap(other) > _MOST_OVERLAP for other in loud.values()):
            used[label] = track
            if loudness.steps.max() > _FAINT:
                loud[label] = loudness
    if not used:
        if not silent:
            assert failure
            raise failure
        first = next(iter(silent))
        used[first] = silent.pop(first)
    return ChosenTracks(used, len(silent) + copies)


class _Loudness(NamedTuple):
    """A track's loudness over time. It is too coarse to show a codec's noise or delay."""

    steps: npt.NDArray[np.float64]
    """[moments, steps]: the root mean square of each."""
    bands: npt.NDArray[np.float64]
    """[moments, bands of frequencies]"""

    @classmethod
    def of(cls, track: AudioTrack) -> Self:
        rate = track.probe.rate
        size = _STEPS_PER_MOMENT * round(_STEP_SECONDS * rate)
        edges = np.searchsorted(np.fft.rfftfreq(size, 1 / rate), _BAND_EDGES_HERTZ)
        window = np.hanning(size)
        steps = []
        bands = []
        for piece in track.in_pieces(size):
            moment = np.pad(piece - piece.mean(), (0, size - len(piece)))
            steps.append(moment.reshape(_STEPS_PER_MOMENT, -1).std(axis=1, dtype=np.float64))
            power = abs(np.fft.rfft(moment * window)) ** 2
            bands.append(np.sqrt(np.add.reduceat(power, edges)[:-1]))
        return cls(np.array(steps), np.array(bands))

    def overlap(self, other: "_Loudness") -> float:
        """From 0 to 1: how much the loudness of two tracks swings in the same moments, as it does with syllables."""
        moments = min(len(self.steps), len(other.steps))
        shared = self.steps[:moments].std(axis=1) @ other.steps[:moments].std(axis=1)
        return float(shared * _STEPS_PER_MOMENT / np.linalg.norm(self.steps) / np.linalg.norm(other.steps))

    def adds_to(self, other: "_Loudness") -> bool:
        """Whether anything in it rises above the other, once the two are about as loud."""
        theirs = np.pad(other.bands, ((0, len(self.bands)), (0, 0)))[: len(self.bands)]
        usual = np.sqrt(np.mean(theirs**2))
        gain = np.sum(self.bands * theirs) / max(np.sum(theirs**2), _SILENT)
        return bool((self.bands > gain * ((1 + _COPY_ERROR) * theirs + _COPY_FLOOR * usual)).any())
