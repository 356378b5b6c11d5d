"""Writes small recordings, and clips with sound, whose content a test can compute at any rate."""

import io
import wave
from fractions import Fraction

import av
import numpy as np

from tests.samples.clips import numbered

RATE = 16_000


def tones(seconds, rate=RATE, pitch=440):
    """A rising tone, so that a shift in time shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (pitch + 30 * time) * time)).astype(np.float32)


def as_integers(samples):
    return np.round(samples * 2**15).astype(np.int16)


def wav(samples, rate=RATE) -> bytes:
    """By the standard library, from [samples] or [samples, channels]."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((samples[0].size, 2, rate, 0, "NONE", ""))
        file.writeframes(as_integers(samples).tobytes())
    return buffer.getvalue()


def recording(samples, rate=RATE, format="flac", codec="flac", muxer=None) -> bytes:
    """From [samples] or [channels, samples]."""
    buffer, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(np.atleast_2d(samples))]
    with av.open(buffer, "w", format, options=muxer or {}) as out:
        stream = out.add_stream(codec, rate, layout=layout)
        if codec == "wavpack":  # its default is 8 bits
            stream.format = "fltp"
        out.mux(stream.encode(_frame(samples, rate, layout, 0)) + stream.encode())
    return buffer.getvalue()


def multitrack(tracks, labels=(), starts=(), format="matroska", codec="flac") -> bytes:
    """A label is a track's language or its disposition, and `starts` are in seconds."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as out:
        streams = [out.add_stream(codec, RATE, layout="mono") for _ in tracks]
        for stream, label in zip(streams, labels, strict=False):
            if isinstance(label, str):
                stream.metadata["language"] = label
            else:
                stream.disposition = label
        for stream, samples, start in zip(streams, tracks, starts or [0] * len(tracks), strict=True):
            out.mux(stream.encode(_frame(samples, RATE, "mono", round(start * RATE))) + stream.encode())
    return buffer.getvalue()


def talkie(runs, frames=8, fps=2, first_frame=0, format="matroska", codec="pcm_f32le") -> bytes:
    """`runs` has samples by the second at which they start. `first_frame` is in seconds too."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format) as out:
        video, audio = out.add_stream("libx264", fps, width=64, height=48), out.add_stream(codec, RATE, layout="mono")
        for start, samples in runs.items():
            for at in range(0, len(samples), 1024):
                out.mux(audio.encode(_frame(samples[at : at + 1024], RATE, "mono", round(start * RATE) + at)))
        out.mux(audio.encode())
        for number in range(frames):
            frame = av.VideoFrame.from_image(numbered(number))
            frame.pts, frame.time_base = number + first_frame * fps, Fraction(1, fps)
            out.mux(video.encode(frame))
        out.mux(video.encode())
    return buffer.getvalue()


def _frame(samples, rate, layout, stamp):
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(np.atleast_2d(samples)), "fltp", layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, stamp, Fraction(1, rate)
    return frame
