"""The sound in a file. Its tracks are mixed, except those that stand in for another, as a dubbed one does."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.stream import Disposition

from mirada.core.errors import RequestError
from mirada.core.limits import Limits
from mirada.core.media import AudioProbe
from mirada.media.audio_item import BLOCK, MAX_CHANNELS, AudioItem, Block, NoSound, check_length
from mirada.media.audio_mix import Mixer
from mirada.media.audio_track import FORMATS, UNKNOWN_FORMAT, AudioTrack, starts
from mirada.media.containers import moving_pictures, open_container
from mirada.media.sources import Content, open_file

_EXTRAS = Disposition.dub | Disposition.comment | Disposition.visual_impaired | Disposition.hearing_impaired
_STEP, _STEPS = 0.04, 12  # the seconds over which loudness is measured, and how many of those make a moment
_SILENT, _FAINT = 3e-5, 3e-3  # loudness: that of the last bit of 16, and that of an open line
_TOGETHER = 0.25  # two voices at once tend to overlap by more, and a voice and music by less
_BAND_EDGES = np.geomspace(100, 3600, 13)  # in hertz
# In a copy, no band of any moment is off by more than these shares of its own level and of the usual one together.
_COPY_ERROR, _COPY_FLOOR = 0.25, 0.05


class _Outline(NamedTuple):
    """A track's loudness, which is too coarse to show a codec's noise or delay."""

    steps: npt.NDArray[np.float64]
    """[moments, steps]: the root mean square of each."""
    bands: npt.NDArray[np.float64]
    """[moments, bands of frequencies]"""

    def overlap(self, other: "_Outline") -> float:
        """From 0 to 1: how much the loudness of two tracks swings in the same moments, as it does with syllables."""
        moments = min(len(self.steps), len(other.steps))
        shared = self.steps[:moments].std(axis=1) @ other.steps[:moments].std(axis=1)
        return float(shared * _STEPS / np.linalg.norm(self.steps) / np.linalg.norm(other.steps))

    def adds_to(self, other: "_Outline") -> bool:
        """Whether anything in it rises above the other, once the two are about as loud."""
        theirs = np.pad(other.bands, ((0, len(self.bands)), (0, 0)))[: len(self.bands)]
        usual = np.sqrt(np.mean(theirs**2))
        gain = np.sum(self.bands * theirs) / max(np.sum(theirs**2), _SILENT)
        return bool((self.bands > gain * ((1 + _COPY_ERROR) * theirs + _COPY_FLOOR * usual)).any())


class _Label(NamedTuple):
    """What the header says of a track."""

    place: int
    """Among the file's tracks of sound."""
    language: str | None
    is_default: bool
    is_extra: bool

    def __str__(self) -> str:
        return f"{self.place + 1} ({self.language})" if self.language else f"{self.place + 1}"

    def stands_in_for(self, other: "_Label") -> bool:
        return self.is_extra or len({self.language, other.language} - {None}) == 2


class AudioFile(AudioItem):
    def __init__(
        self, content: Content, rate: int, limits: Limits, go_on: Callable[[], None], origin: float | None = None
    ) -> None:
        """`origin` is the time of a video's first frame on the file's clock. The sound then keeps to that clock."""
        super().__init__(go_on)
        with open_file(content, limits) as file, open_container(file, FORMATS, UNKNOWN_FORMAT, limits) as container:
            streams = container.streams.audio
            if not streams:
                raise NoSound("the file has no sound")
            labels = [_label(place, stream) for place, stream in enumerate(streams) if stream.codec_context is not None]
            start = min(starts(streams), default=None) if len(streams) > 1 else None
        if not labels:
            raise NoSound("the audio's codec is not supported")
        labels.sort(key=lambda label: (not label.is_default, label.is_extra))
        values = 0

        def read(label: _Label) -> AudioTrack:
            nonlocal values
            track = AudioTrack(content, label.place, rate, limits, go_on, origin, start)
            values += track.values
            check_length(0, values, limits)
            return track

        used, needless = _choose(labels[:MAX_CHANNELS], read) if len(labels) > 1 else ({labels[0]: read(labels[0])}, [])
        self._tracks = list(used.values())
        warnings = dict.fromkeys(warning for track in self._tracks for warning in track.probe.warnings)
        if len(used) + len(needless) < len(streams) or len(used) > 1:
            warnings[_report(list(used), len(streams) - len(needless))] = None
        self.probe = AudioProbe(max(track.probe.samples for track in self._tracks), rate, tuple(warnings))

    def _blocks(self) -> Iterator[Block]:
        if len(self._tracks) == 1:
            yield from self._tracks[0]._blocks()
            return
        mixer, empty = Mixer(), np.zeros(0, np.float32)
        for pieces in itertools.zip_longest(*(track.in_pieces(BLOCK) for track in self._tracks), fillvalue=empty):
            length = max(map(len, pieces))
            channels = np.stack([np.pad(piece, (0, length - len(piece))) for piece in pieces])
            yield Block(mixer.mix(channels), self.probe.rate)


def is_audio(content: Content, limits: Limits) -> bool:
    """Sound without moving pictures, by the header alone."""
    with (
        contextlib.suppress(RequestError),
        open_file(content, limits) as file,
        open_container(file, FORMATS, "", limits) as opened,
    ):
        return bool(opened.streams.audio) and not moving_pictures(opened)
    return False


def _label(place: int, stream: av.AudioStream) -> _Label:
    language = (stream.language or "und")[:20]
    is_default, is_extra = (bool(stream.disposition & flags) for flags in (Disposition.default, _EXTRAS))
    return _Label(place, None if language == "und" else language, is_default, is_extra)


def _choose(
    labels: list[_Label], read: Callable[[_Label], AudioTrack]
) -> tuple[dict[_Label, AudioTrack], list[_Label]]:
    """The tracks to mix, and those that are silent or copies. A faint track never keeps another from being heard."""
    used: dict[_Label, AudioTrack] = {}
    silent: dict[_Label, AudioTrack] = {}
    copies = []
    loud: dict[_Label, _Outline] = {}
    failure = None
    for label in labels:
        if any(label.stands_in_for(other) for other in loud):
            continue
        try:
            track = read(label)
        except NoSound as cause:
            failure = cause
            continue
        except RequestError:
            if not loud:
                raise
            break  # the tracks have reached a limit, or one is damaged, which is no cause to refuse those before it
        outline = _outline(track)
        if outline.steps.max() <= _SILENT:
            silent[label] = track
        elif not all(outline.adds_to(other) for other in loud.values()):
            copies.append(label)
        elif not any(outline.overlap(other) > _TOGETHER for other in loud.values()):
            used[label] = track
            if outline.steps.max() > _FAINT:
                loud[label] = outline
    if not used and not silent:
        assert failure
        raise failure
    if not used:
        first = next(iter(silent))
        used[first] = silent.pop(first)
    return used, [*silent, *copies]


def _outline(track: AudioTrack) -> _Outline:
    size = _STEPS * round(_STEP * track.probe.rate)
    edges = np.searchsorted(np.fft.rfftfreq(size, 1 / track.probe.rate), _BAND_EDGES)
    taper = np.hanning(size)
    steps = []
    bands = []
    for piece in track.in_pieces(size):
        moment = np.pad(piece - piece.mean(), (0, size - len(piece)))
        steps.append(moment.reshape(_STEPS, -1).std(axis=1, dtype=np.float64))
        bands.append(np.sqrt(np.add.reduceat(abs(np.fft.rfft(moment * taper)) ** 2, edges)[:-1]))
    return _Outline(np.array(steps), np.array(bands))


def _report(used: list[_Label], tracks: int) -> str:
    """`tracks` counts those that may have sound of their own."""
    names = ", ".join(map(str, sorted(used)))
    heard = f"audio tracks {names} are mixed" if len(used) > 1 else f"audio track {names} is used"
    if tracks == len(used):
        return heard
    causes = "another language, a commentary, a voice at the same time, damage, or the media limits"
    return f"{heard}, and {tracks - len(used)} more left out: {causes}"
