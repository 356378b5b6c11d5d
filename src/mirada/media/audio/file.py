"""The sound in a file: its one track, or a mix of several."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe
from mirada.media.audio.choosing import TrackLabel, choose_tracks
from mirada.media.audio.item import BLOCK_SAMPLES, MAX_CHANNELS, AudioItem, NoSound, SampleBlock, check_length
from mirada.media.audio.mix import Downmix
from mirada.media.audio.track import FORMATS, UNKNOWN_FORMAT, AudioTrack, start_times
from mirada.media.cancelling import CheckCancelled
from mirada.media.containers import moving_pictures, open_container
from mirada.media.fetch.sources import Content, open_file


class AudioFile(AudioItem):
    def __init__(
        self,
        content: Content,
        rate: int,
        limits: Limits,
        check_cancelled: CheckCancelled,
        first_frame_time: float | None = None,
    ) -> None:
        """`first_frame_time` is that of a video, in seconds on the file's clock. The sound then keeps to that clock."""
        super().__init__(check_cancelled)
        with open_file(content, limits) as file, open_container(file, FORMATS, UNKNOWN_FORMAT, limits) as container:
            streams = container.streams.audio
            if not streams:
                raise NoSound("the file has no sound")
            labels = [
                TrackLabel.of(number, stream)
                for number, stream in enumerate(streams)
                if stream.codec_context is not None
            ]
            common_start = min(start_times(streams), default=None) if len(streams) > 1 else None
        if not labels:
            raise NoSound("the audio's codec is not supported")
        labels.sort(key=lambda label: (not label.is_default, label.is_extra))
        decoded_samples = 0

        def open_track(label: TrackLabel) -> AudioTrack:
            """The limit on samples holds for all the tracks together."""
            nonlocal decoded_samples
            track = AudioTrack(content, label.number, rate, limits, check_cancelled, first_frame_time, common_start)
            decoded_samples += track.stored_samples
            check_length(0, decoded_samples, limits)
            return track

        chosen = choose_tracks(labels[:MAX_CHANNELS], open_track)
        self._tracks = list(chosen.used.values())
        warnings = [warning for track in self._tracks for warning in track.probe.warnings]
        about_the_choice = chosen.warning(len(streams))
        if about_the_choice:
            warnings.append(about_the_choice)
        length = max(track.probe.samples for track in self._tracks)
        self.probe = AudioProbe(length, rate, tuple(dict.fromkeys(warnings)))

    def blocks(self) -> Iterator[SampleBlock]:
        if len(self._tracks) == 1:
            yield from self._tracks[0].blocks()
            return
        downmix = Downmix()
        of_each_track = [track.in_pieces(BLOCK_SAMPLES) for track in self._tracks]
        for pieces in itertools.zip_longest(*of_each_track, fillvalue=np.zeros(0, np.float32)):
            length = max(map(len, pieces))
            channels = np.stack([np.pad(piece, (0, length - len(piece))) for piece in pieces])
            yield SampleBlock(downmix.mix(channels), self.probe.rate)


def is_audio(content: Content, limits: Limits) -> bool:
    """Whether it has sound and no moving pictures, by the header alone."""
    with (
        contextlib.suppress(RequestError),
        open_file(content, limits) as file,
        open_container(file, FORMATS, "", limits) as container,
    ):
        return bool(container.streams.audio) and not moving_pictures(container)
    return False
