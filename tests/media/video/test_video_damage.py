"""Files that are damaged, too large, or no video at all."""

import base64
import contextlib
import io
import os
import re
import socket
from fractions import Fraction

import av
import numpy as np
import pytest

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media import containers
from mirada.media.video import container as video_container
from mirada.media.video import decoder as video_decoder
from mirada.media.video import file as video_file
from mirada.media.video.item import ProbeChanged
from mirada.media.video.opening import open_video, timed_jpeg_frames
from tests.samples.clips import LOSSLESS, add_silence, clip, number_of, numbered, played, remuxed

INTRA = LOSSLESS | {"g": "1"}


def settle(video, count=8):
    """Plans again until the frames come, as a caller does: their times, their numbers, and the rounds taken."""
    for rounds in range(1, 6):
        times = video.probe.times[np.linspace(0, len(video.probe.times) - 1, count).astype(int)]
        with contextlib.suppress(ProbeChanged):
            return times, [number_of(picture) for picture in video.frames(times)], rounds
    raise AssertionError("the probe keeps changing")


def wiped(data, places):
    damaged = bytearray(data)
    with av.open(io.BytesIO(data)) as source:
        for place, packet in enumerate(source.demux(video=0)):
            if place in places and packet.size:
                damaged[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    return bytes(damaged)


def index_first(data, folder):
    with av.open(io.BytesIO(data)) as source, av.open(folder / "a.mp4", "w", options={"movflags": "faststart"}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                out.mux(packet)
    return (folder / "a.mp4").read_bytes()


@pytest.mark.parametrize("kind", ["mp4", "fragmented", "matroska", "avi", "flv"])
def test_a_lost_tail_gives_what_remains_with_a_warning(kind, tmp_path, capfd):
    if kind == "fragmented":
        data = clip(200, muxer={"movflags": "frag_keyframe+empty_moov"})
    else:
        data = index_first(clip(200), tmp_path) if kind == "mp4" else clip(200, format=kind, options=INTRA)
    data = data[: len(data) * 3 // 4]
    video = open_video(data)
    times, numbers, _ = settle(video)
    assert numbers == np.rint(times * 10).tolist()
    assert 199 > numbers[-1] >= max(played(data)) - 3
    assert video.probe.duration == pytest.approx(times[-1] + 0.1)
    assert video.probe.warnings
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("lost", [range(70, 100), range(30, 60), range(1, 100, 2), range(1, 100)], ids=str)
def test_frames_that_do_not_decode_leave_the_probe(lost):
    data = wiped(clip(100, options=INTRA), lost)
    video = open_video(data)
    assert (len(video.probe.times), video.probe.warnings) == (100, ())
    times, numbers, rounds = settle(video, 20)
    assert 1 < rounds <= video_file.LOCAL_REPAIRS + 2
    assert numbers == np.rint(times * 10).tolist()
    assert np.rint(video.probe.times * 10).tolist() == played(data)
    assert ["damaged" in warning for warning in video.probe.warnings] == [True]


@pytest.mark.parametrize("place", [26, 27, 28, 29])
def test_damage_near_the_end_costs_no_good_frame(place, monkeypatch):
    monkeypatch.setattr(video_decoder, "usable_cores", lambda: 8)
    video = open_video(wiped(clip(30, options=LOSSLESS), [place]))
    settle(video, 30)
    assert np.rint(video.probe.times * 10).tolist() == [number for number in range(30) if number != place]


def test_damage_in_a_long_clip():
    video = open_video(wiped(remuxed(clip(60), repeat=20), range(600, 1200)))
    times, numbers, rounds = settle(video)
    assert (numbers, rounds) == ((np.rint(times * 10) % 60).tolist(), 2)
    assert video.probe.duration == pytest.approx(60, abs=0.3)


@pytest.mark.parametrize("muxer", [{}, {"live": "1"}], ids=["sized", "live"])
def test_a_long_matroska_file_that_is_cut_or_damaged_is_probed_as_by_its_packets(muxer, monkeypatch):
    whole = remuxed(clip(60), "matroska", repeat=10, muxer=muxer)
    middle = len(whole) // 2
    files = [whole[: len(whole) * n // 10] for n in (5, 7, 9)] + [whole[:middle] + bytes(900) + whole[middle + 900 :]]
    quick = [open_video(data).probe for data in files]
    monkeypatch.setattr(video_file, "scan_matroska_blocks", lambda *_: None)
    for probe, full in zip(quick, (open_video(data).probe for data in files), strict=True):
        assert 200 < len(full.times) < 600
        assert (probe.times.tolist(), probe.warnings) == (full.times.tolist(), full.warnings)


@pytest.mark.parametrize(
    ("format", "codec", "pix_fmt", "mark"),
    [
        ("gif", "gif", "rgb8", b"!\xf9\x04"),
        ("apng", "apng", "rgb24", b"\0\0\0\x1afcTL"),
        ("yuv4mpegpipe", "rawvideo", "yuv420p", b"FRAME\n"),
    ],
)
def test_a_frame_of_zeros_loses_none_in_silence(format, codec, pix_fmt, mark):
    data = clip(12, 10, format, codec, pix_fmt=pix_fmt)
    start, end = [found.start() for found in re.finditer(mark, data)][6:8]
    video = open_video(data[:start] + bytes(end - start) + data[end:])
    assert video.probe.warnings
    assert settle(video, len(video.probe.times))[1][:6] == list(range(6))


def test_a_hole_that_ends_the_reading_gives_a_warning():
    data = clip(60, format="mpegts")
    middle = len(data) // 376 * 188
    assert open_video(data[:middle] + bytes(188 * 1000) + data[middle:]).probe.warnings


@pytest.mark.parametrize(
    ("format", "codec", "muxer"),
    [
        ("flv", "flv", {"flvflags": "no_duration_filesize"}),
        ("ivf", "libvpx", {}),
        ("yuv4mpegpipe", "rawvideo", {}),
        ("mpegts", "libx264", {"mpegts_m2ts_mode": "1"}),
    ],
)
def test_junk_after_the_end_is_no_cut(format, codec, muxer):
    data = clip(12, 10, format, codec, muxer=muxer)
    for junk in (b"\n", bytes(7), b"A comment that was added.\n", np.random.default_rng(0).bytes(3000)):
        video = open_video(data + junk)
        assert (settle(video, 12)[1], video.probe.warnings) == (list(range(12)), ())
    assert open_video(data[:-9]).probe.warnings


def test_a_damaged_start_is_passed_over():
    video = open_video(wiped(clip(20, options=INTRA), range(5)))
    assert settle(video, 15)[1] == list(range(5, 20))
    assert video.probe.times[0] == 0


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("mpegts", "libx264"), ("avi", "mpeg4"), ("h264", "libx264")],
)
def test_random_damage_settles_or_is_refused(format, codec, capfd):
    whole, answered = np.frombuffer(clip(80, 10, format, codec), np.uint8), 0
    for seed in range(15):
        random, data = np.random.default_rng(seed), whole.copy()
        data[random.integers(len(data), size=12)] = random.integers(256, size=12)
        with contextlib.suppress(RequestError):
            video = open_video(data.tobytes())
            assert len(settle(video)[1]) == 8
            assert video.probe.times[0] == 0
            assert (np.diff([*video.probe.times, video.probe.duration]) > 0).all()
            answered += 1
    assert answered >= 5
    assert capfd.readouterr().err == ""


def sound_only(cover):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as out:
        if cover:
            stream = out.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
            stream.disposition = av.stream.Disposition.attached_pic.value
        add_silence(out, 1)
        if cover:
            out.mux(stream.encode(av.VideoFrame.from_image(numbered(1))) + stream.encode())
    return buffer.getvalue()


def still(format):
    numbered(1).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "empty"),
        (lambda: bytes(range(256)) * 8, "not a video"),
        (lambda: b"<html>404</html>", "not a video"),
        (lambda: still("JPEG"), "not a video"),
        (lambda: still("AVIF"), "an image"),
        (lambda: clip(30)[:1000], "header is lost"),
        (lambda: wiped(clip(30), range(30)), "no frame decodes"),
        (lambda: sound_only(cover=False), "only sound"),
        (lambda: sound_only(cover=True), "only sound"),
        (lambda: "no/such/clip.mp4", "cannot read"),
        (lambda: ".", "cannot read"),
        (lambda: 3, "not int"),
        (lambda: b"YUV4MPEG2 W16100 H16100 F25:1 C420\nFRAME\n", "16100x16100, more than the limit"),
        (lambda: clip(3, 1, "matroska", times=[0, 1, 90000]), "limit of 86400 seconds"),
    ],
)
def test_refusals(make, message, capfd):
    with pytest.raises(RequestError, match=message):
        open_video(make())
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_too_many_frames(format):
    with pytest.raises(RequestError, match="limit of 1000 frames"):
        open_video(remuxed(clip(60), format, repeat=20), Limits(frames=1000))


@pytest.mark.parametrize("size", [(96, 64), (1280, 720)], ids=["a little", "far"])
@pytest.mark.parametrize(("format", "codec"), [("h264", "libx264"), ("mpegts", "libx264"), ("hevc", "libx265")])
def test_a_frame_that_grows_past_the_limit_is_refused(format, codec, size):
    data = clip(100, 10, format, codec) + clip([numbered(1, size)] * 3, 10, format, codec)
    with pytest.raises(RequestError, match=f"{size[0]}x{size[1]}, more than the limit of 4000 pixels"):
        settle(open_video(data, Limits(pixels=4000)))


@pytest.mark.parametrize(("name", "amount"), [("pixels", 64 * 48), ("frames", 30), ("seconds", 3), ("bytes", None)])
def test_each_limit_is_exact_and_names_its_setting(name, amount):
    data, jpeg = clip(30), still("JPEG")
    url = "data:video/jpeg;base64" + f",{base64.b64encode(jpeg).decode()}" * 30
    for read, size in (
        (lambda limits: open_video(data, limits), len(data)),
        (lambda limits: open_video(timed_jpeg_frames(url, 10, limits), limits), 30 * len(jpeg)),
    ):
        assert len(settle(read(Limits(**{name: amount or size})))[1]) == 8
        with pytest.raises(RequestError, match=f"the setting media_limits.{name}"):
            read(Limits(**{name: (amount or size) - 1}))


@pytest.mark.parametrize("format", ["mp4", "matroska", "h264"])
def test_reading_stops_when_nobody_waits(format):
    def check_cancelled():
        calls.append(None)
        if len(calls) >= most:
            raise TimeoutError

    data, calls, most = clip(100, format=format, options={"g": "1000", "sc_threshold": "0"}), [], 50
    with pytest.raises(TimeoutError):
        open_video(data, check_cancelled=check_cancelled)
    most = 1000
    video = open_video(data, check_cancelled=check_cancelled)
    most = len(calls) + 50  # on the way to the one frame that is wanted
    with pytest.raises(TimeoutError):
        next(video.frames(video.probe.times[-1:]))


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("mpegts", "libx264"), ("avi", "libx264")])
def test_a_file_of_many_streams_reads_the_same_without_decoding_them_first(format, codec, monkeypatch):
    def read():
        video = open_video(data)
        return video.probe.size, video.probe.duration, video.probe.warnings, *map(list, settle(video)[:2])

    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    data = clip(30, 10, format, codec, prepare=stretch)
    usual = read()
    monkeypatch.setattr(containers, "FEW_STREAMS", 0)
    assert read() == usual


HLS = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"


@pytest.mark.parametrize(("name", "text"), [("a.m3u8", HLS), ("a.ffconcat", "ffconcat version 1.0\nfile {}\n")])
def test_a_playlist_opens_no_other_file(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(clip(30, format="mpegts"))
    (tmp_path / name).write_text(text.format("other.ts"))
    with av.open(name) as unguarded:
        assert len(list(unguarded.decode(video=0))) == 30
    for source in (name, (tmp_path / name).read_bytes()):
        with pytest.raises(RequestError, match="not a video"):
            open_video(source)
    monkeypatch.setattr(video_container, "FORMATS", ("hls", "concat", "mpegts"))  # the second guard holds alone
    with pytest.raises(RequestError):
        open_video(name)


def test_a_playlist_opens_no_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(RequestError, match="not a video"):
            open_video(HLS.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts").encode())
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_no_file_stays_open(tmp_path, monkeypatch):
    opened, real = [], video_container.open_file
    monkeypatch.setattr(video_container, "open_file", lambda *given: opened.append(real(*given)) or opened[-1])
    path = tmp_path / "a.mp4"
    path.write_bytes(wiped(clip(30, options=INTRA), range(20, 30)))
    video = open_video(path)
    assert opened and all(file.closed for file in opened)
    settle(video)
    abandoned = video.frames(video.probe.times)
    next(abandoned)
    assert not opened[-1].closed
    del abandoned
    os.truncate(path, 100)
    with pytest.raises(RequestError):
        settle(video)
    assert all(file.closed for file in opened)
