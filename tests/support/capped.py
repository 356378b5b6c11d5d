"""Reads media under a cap on memory, in a process of its own that loads no torch. It prints its outcomes as JSON.

python -m tests.support.capped limits|slow_limits|streams|growth|starved FOLDER_OF_A_TINY_OMNI_MODEL [MIB ...]
"""

import contextlib
import hashlib
import http.server
import io
import json
import multiprocessing
import resource
import struct
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import av
import numpy as np
from PIL import Image

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.media.audio.opening import open_audio
from mirada.media.document.pdf import _workers as pdf_workers
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests.samples.clips import add_silence, clip, numbered, remuxed
from tests.samples.documents import SLOW, filled, nested, page, pdf, tiff
from tests.samples.formats import image
from tests.samples.recordings import recording, talkie, tones, wav

ROOM = 300 << 20


@contextlib.contextmanager
def cap(room):
    """On the address space: so many bytes more than are in use."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def outcome(prompts, kind, data, count=1, **options):
    part = {"type": kind, kind: data, **options}
    try:
        prompt = prompts.build(Chat(messages=[{"role": "user", "content": [part] * count}]))
    except RequestError as error:
        return str(error)
    content = [prompt.media, list(prompt.item_of)]
    return hashlib.sha256(repr(content).encode()).hexdigest()


def png_of(width, height):
    """Its header alone is true."""
    small, header = image("PNG"), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return small[:12] + header + zlib.crc32(header).to_bytes(4) + small[33:]


def many_streams():
    """Forty that each take some 10 MB to decode."""
    one = clip([Image.new("RGB", (2048, 2048))], 10, "matroska", options={"preset": "ultrafast"})
    with av.open(io.BytesIO(one)) as source, av.open(file := io.BytesIO(), "w", "matroska") as out:
        streams, first = [out.add_stream_from_template(source.streams[0]) for _ in range(40)], next(source.demux())
        add_silence(out, 1)
        for stream in streams:
            packet = av.Packet(bytes(first))
            packet.pts, packet.stream, packet.time_base, packet.is_keyframe = 0, stream, first.time_base, True
            out.mux(packet)
    return file.getvalue()


def many_frames(count):
    """One that decodes, and then packets of a byte, 100 a second."""
    first = clip(1, 100, "ivf", "libvpx-vp9")
    rest = np.zeros(count - 1, [("size", "<u4"), ("stamp", "<u8"), ("data", "u1")])
    rest["size"], rest["stamp"], rest["data"] = 1, np.arange(1, count), 0x88
    return first + rest.tobytes()


class Site(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        kind, number = self.path[1:].split("/")
        hop = f"302 Found\r\nlocation: /hops/{int(number) - 1}" if int(number) else "404 Not Found"
        head = hop if kind == "hops" else f"200 OK\r\ncontent-length: {number}"
        self.wfile.write(f"HTTP/1.0 {head}\r\n\r\n".encode())
        self.rfile.read()


def limits(folder, site):
    """By the words that its refusal must have, a request that is just above each default limit."""
    (large := Path(folder, "large.png")).write_bytes(image("PNG"))
    with large.open("r+b") as file:
        file.truncate(2**30 + 1)

    def frames(count, fps):
        return np.broadcast_to(np.uint8(0), (count, 1, 1, 3)), {"fps": fps}

    def samples(channels, count, rate):
        return np.broadcast_to(np.int16(0), (channels, count)), rate

    return [
        ("limit of 1073741824 bytes", "image", str(large), {}),
        ("limit of 1073741824 bytes", "image", f"{site}/bytes/{2**30 + 1}", {}),
        ("limit of 268435456 fetch_bytes", "image", f"{site}/bytes/{2**28 + 1}", {}),
        ("more than 10 redirects", "image", f"{site}/hops/11", {}),
        ("limit of 256000000 pixels", "image", png_of(16_001, 16_000), {}),
        ("limit of 256000000 pixels", "image", pdf([page(size=(16_001, 16_000))]), {"dpi": 72}),
        ("limit of 256000000 pixels", "video", b"YUV4MPEG2 W16002 H16000 F25:1 C420\nFRAME\n", {}),
        ("limit of 3000000 frames", "video", frames(3_000_001, 100), {}),
        ("limit of 86400 seconds", "video", clip(3, 1, "matroska", times=[0, 43_201, 86_400]), {}),
        ("100000", "video", clip(2), {"num_frames": 100_001}),
        ("limit of 14400 audio_seconds", "audio", talkie({0: tones(0.1), 14_401: tones(0.1)}), {}),
        ("limit of 14400 audio_seconds", "audio", samples(1, 14_400 * 16_000 + 1, 16_000), {}),
        ("limit of 4294967296 samples", "audio", samples(64, 2**26 + 1, 48_000), {}),
        ("from 1 to 64", "audio", samples(65, 99, 16_000), {}),
        ("from 1000 to 768000", "audio", samples(1, 99, 768_001), {}),
        ("from 1000 to 768000", "audio", samples(1, 99, 999), {}),
        ("limit of 4096 items", "image", image("PNG"), {"count": 4097}),
        ("limit of 2000 pages", "image", pdf([page()] * 2001), {}),
        ("limit of 5000000000 document_pixels", "image", pdf([page(size=(10_000, 10_001))] * 50), {"dpi": 72}),
        ("dpi must be", "image", pdf([page()]), {"dpi": 1201}),
    ]


def slow_limits(_, site):
    """Those that show only after some work, or some waiting."""
    return [
        ("limit of 3000000 frames", "video", many_frames(3_000_001), {}),
        ("limit of 14400 audio_seconds", "audio", recording(np.zeros(14_401_000, np.float32), 1000), {}),
        ("limit of 2000 pages", "image", tiff([Image.new("1", (1, 1))] * 2001), {}),
        ("longer than 30 s", "image", f"{site}/bytes/1", {}),
        ("more than 10 s of processor time", "image", SLOW, {"dpi": 200}),
        ("more than 1073741824 bytes of memory", "image", nested(8, "0 0 1 1 re f"), {"dpi": 9}),
    ]


def refusals(prompts, table):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        for words, kind, data, options in table(folder, f"http://127.0.0.1:{site.server_port}"):
            with cap(ROOM):
                start = time.process_time()
                yield words, outcome(prompts, kind, data, **options), round(time.process_time() - start, 3)


def starved(prompts, rooms):
    """For each file: its outcomes with that many MiB, and then with all the memory."""
    picture, files = numbered(7, (2500, 2500)), {}
    for format, options in {"JPEG": {"progressive": True}, "WEBP": {"method": 0}}.items():
        picture.save(file := io.BytesIO(), format, **options)
        files[format] = "image", file.getvalue()
    files["PDF"] = "image", pdf([page(size=(1500, 1500))])
    files["MP4"] = "video", clip([numbered(n, (1920, 1080)) for n in range(4)], options={"preset": "ultrafast"})
    files["FLAC"] = "audio", recording(tones(100, 1000), 1000)
    for name, (kind, data) in files.items():
        outcomes = [outcome(prompts, kind, data)]
        for room in rooms:
            with cap(room << 20):
                outcomes.append(outcome(prompts, kind, data))
        yield name, outcomes, outcome(prompts, kind, data)


def growth(prompts):
    """For each kind of input, at a usual size and at ten times that: processor seconds, and MiB at the peak."""

    def jpeg(number, size):
        numbered(number, size).save(file := io.BytesIO(), "JPEG")
        return file.getvalue()

    small = clip(60, 30)
    large = clip([numbered(n, (640, 360)) for n in range(24)], 2, options={"preset": "ultrafast", "g": "12"})
    for name, usual, kind, make, kept in [
        ("JPEGs", 10, "image", lambda n: [jpeg(number, (1200, 900)) for number in range(n)], 0),
        ("megapixels", 4, "image", lambda n: [jpeg(1, (int(1000 * n**0.5),) * 2)], 0),
        ("frames kept", 24, "video", lambda n: [remuxed(large, repeat=n // 24)], None),
        ("minutes of MP4", 2, "video", lambda n: [remuxed(small, repeat=30 * n)], 8),
        ("minutes of MPEG-TS", 2, "video", lambda n: [remuxed(small, "mpegts", repeat=30 * n)], 8),
        ("seconds of WAV", 30, "audio", lambda n: [wav(tones(n, 48_000), 48_000)], 0),
        ("PDF pages", 5, "image", lambda n: [pdf([filled((red, 0, 0), (595, 842)) for red in range(n)])], 0),
        ("TIFF pages", 50, "image", lambda n: [tiff([Image.new("L", (28, 28), grey % 256) for grey in range(n)])], 0),
    ]:
        costs = []
        for size in (usual, 10 * usual):
            options = {"num_frames": kept or size} if kind == "video" else {}
            parts = [{"type": kind, kind: data, **options} for data in make(size)]
            costs.append(cost_of(prompts.build, Chat(messages=[{"role": "user", "content": parts}])))
        yield name, usual, *costs


def cost_of(work, given):
    """In a copy of this process, so that each starts alike. The time includes that of PDF workers."""

    def mebibytes(name):
        return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) >> 10

    def measure():
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        memory, start = mebibytes("VmRSS"), time.process_time()
        work(given)
        for worker in pdf_workers._idle:
            worker.end()
        seconds = time.process_time() - start + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        results.put((round(seconds, 2), mebibytes("VmHWM") - memory))

    forking = multiprocessing.get_context("fork")
    results, process = forking.SimpleQueue(), forking.Process(target=measure)
    process.start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def main(task, model, *rooms):
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    settings = Settings(
        allowed_media_domains=["127.0.0.1"],
        mm_processor_cache_gb=0,
        mm_processor_kwargs={"min_pixels": 784, "max_pixels": 50_176},
    )
    prompts = Frontend(model, settings).prompts
    prompts.capacity = PromptCapacity(10**7, 10**7)
    if task == "growth":
        return list(growth(prompts))
    if task == "streams":
        return cost_of(lambda data: open_audio(data, 16_000), many_streams())
    if task == "starved":
        return list(starved(prompts, list(map(int, rooms))))
    return list(refusals(prompts, {"limits": limits, "slow_limits": slow_limits}[task]))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
