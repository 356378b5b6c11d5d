"""Writes small clips whose frames carry their own number, so that a test can tell which frame it got."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

SIZE = (64, 48)
LOSSLESS = {"qp": "0"}
_OPTIONS = {
    "libx264": {"preset": "veryfast", "x264-params": "keyint=12:scenecut=0:bframes=2:b-adapt=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "keyint=12:log-level=none:pools=none"},
    "libvpx-vp9": {"g": "12", "deadline": "realtime", "cpu-used": "8"},
    "mpeg4": {"g": "12", "bf": "2"},
    "mpeg2video": {"g": "12", "bf": "2"},
}


def numbered(number, size=SIZE) -> Image.Image:
    """Sixteen black or white cells, one for each bit, which survive any codec."""
    bits = (number >> np.arange(16) & 1).reshape(4, 4)
    return Image.fromarray((bits * 255).astype(np.uint8)).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(picture) -> int:
    cells = np.asarray(picture.convert("L").resize((4, 4), Image.Resampling.BOX)).ravel() > 127
    return int(cells @ (1 << np.arange(16)))


def clip(
    frames=30,
    fps=10,
    format="mp4",
    codec="libx264",
    *,
    times=None,
    options=None,
    muxer=None,
    pix_fmt="yuv420p",
    prepare=None,
    sound=0,
) -> bytes:
    """`frames` is a list of pictures, or how many numbered ones. `times` and `sound` are in seconds.

    `options` go to the encoder and `muxer` to the container; `prepare` is given the stream before it is opened.
    """
    pictures = [numbered(n) for n in range(frames)] if isinstance(frames, int) else frames
    buffer, tick = io.BytesIO(), 1 / Fraction(fps) if times is None else Fraction(1, 1000)
    with av.open(buffer, "w", format, options=muxer or {}) as out:
        stream = out.add_stream(codec, Fraction(fps), options=_OPTIONS.get(codec, {}) if options is None else options)
        stream.width, stream.height = pictures[0].width, pictures[0].height
        stream.pix_fmt, stream.codec_context.time_base, stream.thread_count = pix_fmt, tick, 1
        if prepare:
            prepare(stream)
        if sound:
            add_silence(out, sound)
        for number, picture in enumerate(pictures):
            frame = picture if isinstance(picture, av.VideoFrame) else av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = number if times is None else round(times[number] / tick), tick
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return buffer.getvalue()


def add_silence(out, seconds) -> None:
    stream = out.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * seconds)), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    out.mux(stream.encode(frame) + stream.encode())


def remuxed(data, format="mp4", *, shift=0, skip=0, repeat=1, muxer=None) -> bytes:
    """Without re-encoding: `repeat` times over, less the first `skip` packets, and `shift` seconds later."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", format, options=muxer or {}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        length = sum(packet.duration for packet in packets)
        for lap in range(repeat):
            for old in packets[0 if lap else skip :]:
                new, offset = av.Packet(bytes(old)), lap * length + round(shift / old.time_base)
                new.pts, new.duration = old.pts + offset, old.duration
                new.dts = None if old.dts is None else old.dts + offset
                new.stream, new.time_base, new.is_keyframe = stream, old.time_base, old.is_keyframe
                out.mux(new)
    return buffer.getvalue()


def played(data) -> list[int]:
    """The numbers that a plain decode from start to end shows."""
    numbers = []
    with av.open(io.BytesIO(data)) as source:
        for packet in source.demux(video=0):
            try:
                numbers += [number_of(frame.to_image()) for frame in packet.decode()]
            except av.InvalidDataError:
                continue
    return numbers
