"""A small valid file of every format that is read, made when it is first asked for."""

import functools
import io

import numpy as np
from PIL import Image

from tests.samples.clips import clip, numbered, remuxed
from tests.samples.documents import coloured, tiff
from tests.samples.recordings import recording, talkie, tones


def image(format, mode="RGB", frames=1, **options):
    if format == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(numbered(5)).save(file := io.BytesIO())
        return file.getvalue()
    first, *rest = (numbered(5 + number).convert(mode) for number in range(frames))
    first.save(file := io.BytesIO(), format, **options, **({"save_all": True, "append_images": rest} if rest else {}))
    return file.getvalue()


def sound(format, codec, rate=16_000, seconds=4):
    noise = np.random.default_rng(0).normal(0, 0.05, seconds * rate).astype(np.float32)
    return recording(tones(seconds, rate) + noise, rate, format, codec)


def _turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif.tobytes()


_RECIPES = {
    "image": {
        "jpeg": lambda: image("JPEG", exif=_turned()),
        "cmyk": lambda: image("JPEG", "CMYK", progressive=True),
        "png": lambda: image("PNG", "P", transparency=0, exif=_turned()),
        "apng": lambda: image("PNG", "RGBA", 2),
        "webp": lambda: image("WEBP", frames=2),
        "gif": lambda: image("GIF", frames=2),
        "bmp": lambda: image("BMP", "1"),
        "tiff": lambda: image("TIFF", "I;16", compression="tiff_lzw"),
        "avif": lambda: image("AVIF", speed=10, max_threads=1),
        "ppm": lambda: image("PPM", "1"),
        "ico": lambda: image("ICO"),
        "jpeg2000": lambda: image("JPEG2000"),
        "heic": lambda: image("HEIF"),
        "pages": lambda: tiff([numbered(n, (8, 8)) for n in range(3)]),
        "pdf": coloured,
    },
    "video": {
        "mp4": lambda: clip(30, sound=1),
        "long mp4": lambda: remuxed(clip(60), repeat=17),
        "fragmented": lambda: clip(40, muxer={"movflags": "frag_keyframe+empty_moov"}),
        "matroska": lambda: talkie({0: tones(4)}, codec="aac"),
        "long matroska": lambda: remuxed(clip(60), "matroska", repeat=4),
        "live webm": lambda: clip(40, 10, "webm", "libvpx-vp9", muxer={"live": "1"}),
        "avi": lambda: talkie({0: tones(4)}, format="avi", codec="libmp3lame"),
        "mpegts": lambda: talkie({0: tones(4)}, format="mpegts", codec="aac"),
        "mpeg": lambda: clip(100, 25, "mpeg", "mpeg2video"),
        "flv": lambda: talkie({0: tones(4)}, format="flv", codec="aac"),
        "asf": lambda: clip(100, 10, "asf", "wmv2"),
        "ogg": lambda: clip(60, 10, "ogg", "libvpx"),
        "mxf": lambda: clip(30, 25, "mxf", "mpeg2video"),
        "ivf": lambda: clip(30, 10, "ivf", "libvpx-vp9"),
        "y4m": lambda: clip(5, 10, "yuv4mpegpipe", "rawvideo"),
        "gif": lambda: image("GIF", frames=20, duration=100),
        "apng": lambda: image("PNG", frames=20, duration=100),
        "h264": lambda: clip(30, 10, "h264"),
        "hevc": lambda: clip(30, 10, "hevc", "libx265"),
    },
    "audio": {
        "wav": lambda: sound("wav", "pcm_s16le", 8000),
        "w64": lambda: sound("w64", "pcm_s16le", 8000),
        "aiff": lambda: sound("aiff", "pcm_s16be", 8000),
        "au": lambda: sound("au", "pcm_mulaw", 8000),
        "caf": lambda: sound("caf", "alac"),
        "flac": lambda: sound("flac", "flac"),
        "wavpack": lambda: sound("wv", "wavpack"),
        "tta": lambda: sound("tta", "tta"),
        "mp3": lambda: sound("mp3", "libmp3lame"),
        "m4a": lambda: sound("ipod", "aac"),
        "aac": lambda: sound("adts", "aac"),
        "ac3": lambda: sound("ac3", "ac3", 32_000),
        "ogg": lambda: sound("ogg", "libopus"),
        "webm": lambda: sound("webm", "libopus"),
        "avi": lambda: sound("avi", "libmp3lame"),
        "mpegts": lambda: sound("mpegts", "aac"),
        "wma": lambda: sound("asf", "libmp3lame"),
    },
}
FORMATS = [(kind, name) for kind, recipes in _RECIPES.items() for name in recipes]


@functools.cache
def valid(kind, name) -> bytes:
    return _RECIPES[kind][name]()


def mutated(data, draw) -> bytes:
    """With a few bytes changed, dropped or repeated, mostly near the ends, where headers and indexes are."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 4, 12])):
        at = draw.randrange(min(len(data), draw.choice([64, 256, 1024, len(data)])) or 1)
        at, length = draw.choice([at, at, max(0, len(data) - at - 1)]), draw.choice([1, 1, 2, 4, 8])
        data[at : at + length] = draw.choice(
            [
                draw.randbytes(length),
                bytes(length),
                b"\xff" * length,
                b"\x7f" + b"\xff" * (length - 1),
                bytes(byte ^ 1 << draw.randrange(8) for byte in data[at : at + length]),
                draw.choice([b"", data[at : at + length] * 2, data[at // 2 : at]]),
            ]
        )
    return bytes(data[: draw.randrange(len(data) + 1)] if draw.random() < 0.1 else data)
