"""Sound that is decoded as it arrives. It can be read only once, and has no known length."""

import types
from collections.abc import Callable, Iterator

import av

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe
from mirada.media.audio.item import AudioItem, NoSound, SampleBlock, check_format
from mirada.media.audio.mix import Downmix, as_floats
from mirada.media.audio.track import DAMAGED, FORMATS, UNKNOWN_FORMAT, by_channel
from mirada.media.cancelling import never_cancelled
from mirada.media.containers import READ_ERRORS, decoder_options, keep_only

_OPTIONS = {
    "format_whitelist": ",".join(FORMATS),
    "protocol_whitelist": "none",
    "analyzeduration": "500000",  # FFmpeg would otherwise wait for 5 s of sound.
    "ignore_length": "1",  # A recorder cannot know the length when it writes a WAV header.
    "max_size": "4096",  # Packets of WAV are short.
}


class PipedAudio(AudioItem):
    def __init__(self, read: Callable[[int], bytes], rate: int, limits: Limits, warn: Callable[[str], None]) -> None:
        """`read` gives what has arrived, up to a size. It waits only while nothing has."""
        super().__init__(never_cancelled)
        self._warn = warn
        self.probe = AudioProbe(0, rate, ())
        try:
            self._container = av.open(
                types.SimpleNamespace(read=read),
                "r",
                options=decoder_options(limits),
                container_options=_OPTIONS,
                metadata_errors="replace",
            )
        except av.FFmpegError:
            raise RequestError(UNKNOWN_FORMAT) from None
        stream = self._container.streams.best("audio")
        if not isinstance(stream, av.AudioStream) or stream.codec_context is None:
            self._container.close()
            raise NoSound("the stream has no sound in a known codec")
        self._stream = stream

    def blocks(self) -> Iterator[SampleBlock]:
        downmixes: dict[int, Downmix] = {}
        for frame in self._frames():
            channels = frame.layout.nb_channels
            check_format(frame.sample_rate, channels)
            downmix = downmixes.setdefault(channels, Downmix())
            yield SampleBlock(downmix.mix(as_floats(by_channel(frame))), frame.sample_rate)

    def _frames(self) -> Iterator[av.AudioFrame]:
        """Passes over damage, and tells of it once."""
        has_warned = False
        with self._container as container:
            keep_only(container, self._stream)
            try:
                for packet in container.demux(self._stream):
                    try:
                        yield from self._stream.decode(packet)
                    except av.FFmpegError:
                        if not has_warned:
                            self._warn(DAMAGED)
                        has_warned = True
            except READ_ERRORS:
                raise RequestError("the stream is damaged, and the rest of it cannot be read") from None
