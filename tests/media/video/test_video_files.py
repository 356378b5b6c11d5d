"""Whole files: the frames that a player shows, at their times, as it shows them."""

import base64
import io
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from mirada.core.config.limits import Limits
from mirada.media.video import container as video_container
from mirada.media.video import decoder as video_decoder
from mirada.media.video import matroska as video_matroska
from mirada.media.video.display import picture as video_picture
from mirada.media.video.opening import open_video
from tests.samples.clips import LOSSLESS, SIZE, clip, number_of, numbered, played, remuxed

KINDS = [
    ("mp4", "libx264"),
    ("mp4", "libx265"),
    ("mov", "mpeg4"),
    ("matroska", "libx264"),
    ("webm", "libvpx-vp9"),
    ("avi", "libx264"),
    ("avi", "mpeg4"),
    ("mpegts", "libx264"),
    ("mpeg", "mpeg2video"),
    ("flv", "libx264"),
    ("asf", "wmv2"),
    ("mxf", "mpeg2video"),
    ("h264", "libx264"),
    ("hevc", "libx265"),
    ("mpeg2video", "mpeg2video"),
    ("m4v", "mpeg4"),
]


def numbers(video, places=slice(None)):
    return [number_of(picture) for picture in video.frames(video.probe.times[places])]


def first_picture(data):
    video = open_video(data)
    [picture] = video.frames([0.0])
    assert (picture.mode, picture.size) == ("RGB", video.probe.size)
    return picture


def assert_plays(data, expected, fps):
    video, count = open_video(data), len(expected)
    assert played(data) == list(expected)
    assert video.probe.times.tolist() == [n / float(fps) for n in range(count)]
    assert count / video.probe.duration == pytest.approx(float(fps), rel=3e-16, abs=0)
    assert (video.probe.size, video.probe.sampled, video.probe.warnings) == (SIZE, False, ())
    for places in (range(count), range(0, count, 47), [count // 2] * 2 + [count - 1]):
        assert numbers(video, list(places)) == [expected[place] for place in places]


@pytest.mark.parametrize("fps", [25, Fraction(60000, 1001)], ids=str)
@pytest.mark.parametrize(("format", "codec"), KINDS)
def test_formats(format, codec, fps, capfd):
    data = clip(100, fps, format, codec)
    capfd.readouterr()
    assert_plays(data, range(100), fps)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("fps", [Fraction(1, 2), 24, 30, Fraction(30000, 1001), Fraction(25, 2)], ids=str)
@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_short_clips_keep_their_rate(format, count, fps):
    assert_plays(clip(count, fps, format), range(count), fps)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(lambda: remuxed(clip(60, 30), shift=-0.5), range(15, 60), id="trimmed"),
        pytest.param(lambda: remuxed(clip(60, 30), shift=5), range(60), id="late start"),
        pytest.param(lambda: remuxed(clip(60, 30, "matroska")), range(60), id="once in Matroska"),
        pytest.param(lambda: remuxed(clip(60, 30, "mpegts"), "mpegts", skip=5), range(12, 60), id="starts mid-group"),
        pytest.param(lambda: clip(30, 30, "mpegts") * 2, [*range(30)] * 2, id="joined"),
        pytest.param(lambda: clip(60, 30, muxer={"movflags": "frag_keyframe+empty_moov"}), range(60), id="fragments"),
        pytest.param(lambda: clip(60, 30, "webm", "libvpx-vp9", muxer={"live": "1"}), range(60), id="live"),
        pytest.param(lambda: clip(60, 30, options={"x264-params": "scenecut=0"}), range(60), id="one keyframe"),
        pytest.param(
            lambda: clip(99, 30, options={"x264-params": "keyint=12:open-gop=1"}), range(99), id="open groups"
        ),
        pytest.param(
            lambda: clip(99, 30, options={"x264-params": "keyint=12:intra-refresh=1"}), range(99), id="intra refresh"
        ),
    ],
)
def test_awkward_timelines(make, expected):
    assert_plays(make(), expected, 30)


@pytest.mark.parametrize("format", ["mp4", "matroska", "mpegts", "flv"])
def test_longer_sound_changes_nothing(format):
    assert_plays(clip(20, 10, format, sound=5), range(20), 10)


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_variable_rate(format, codec):
    times = [0, 0.01, 0.02, 0.5, 0.51, 2, 2.1, 2.2, 4]
    video = open_video(clip(9, 10, format, codec, times=times))
    assert video.probe.times.tolist() == times
    assert 4 < video.probe.duration < 6
    assert numbers(video, [2, 3, 8]) == [2, 3, 8]


def test_gif(tmp_path):
    first, *rest = (numbered(n + 1) for n in range(4))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[100, 100, 100, 2000], loop=0)
    video = open_video(tmp_path / "a.gif")
    assert (video.probe.times.tolist(), video.probe.duration) == ([0, 0.1, 0.2, 0.3], 2.3)
    assert numbers(video, [1, 3]) == [2, 4]


def test_transparency_is_laid_over_white():
    hidden = Image.new("RGBA", SIZE, (255, 0, 0, 0))
    hidden.save(buffer := io.BytesIO(), "PNG", save_all=True, append_images=[numbered(1).convert("RGBA")], duration=100)
    assert first_picture(buffer.getvalue()).getpixel((5, 5)) == (255, 255, 255)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_and_mirroring(degrees, mirror):
    upright = numbered(0b1000_0010_0111)
    stored = (ImageOps.mirror(upright) if mirror else upright).rotate(-degrees, expand=True)
    picture = first_picture(clip([stored], prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirror)))
    assert (picture.size, number_of(picture)) == (SIZE, number_of(upright))


def test_wide_pixels_are_stretched_before_turning():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(90)

    picture = first_picture(clip([numbered(7)], prepare=prepare))
    assert (picture.size, number_of(picture.rotate(-90, expand=True))) == ((48, 96), 7)


def test_a_change_of_size_gives_the_largest_size_and_keeps_each_shape():
    sizes = [SIZE, (128, 96), (32, 48)]
    video = open_video(b"".join(clip([Image.new("RGB", size, "white")] * 5, format="h264") for size in sizes))
    pictures = list(video.frames(video.probe.times[::5]))
    assert [picture.size for picture in pictures] == [(128, 96)] * 3
    assert [picture.getbbox() for picture in pictures] == [(0, 0, 128, 96), (0, 0, 128, 96), (32, 0, 96, 96)]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("tag", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
def test_true_colours(tag, red, blue, full):
    r, g, b = colour = (200, 40, 90)
    y = red * r + (1 - red - blue) * g + blue * b
    u, v = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    values = (y, 128 + u, 128 + v) if full else (16 + y * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255)
    frame = av.VideoFrame.from_ndarray(np.tile(np.rint(values).astype(np.uint8)[:, None, None], (48, 64)), "yuv444p")

    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 2 if full else 1

    data = clip([frame], options=LOSSLESS, pix_fmt="yuv444p", prepare=prepare)
    assert first_picture(data).getpixel((9, 9)) == pytest.approx(colour, abs=2)


def test_hdr_is_read_with_a_warning():
    data = clip(3, pix_fmt="yuv420p10le", prepare=lambda stream: setattr(stream.codec_context, "color_trc", 18))
    video = open_video(data)
    assert numbers(video) == [0, 1, 2]
    assert "HDR" in video.probe.warnings[0]


def test_every_kind_of_source(tmp_path):
    data, path = clip(5), tmp_path / "a clip: 100%d.jpg"
    path.write_bytes(data)
    for source in (bytearray(data), "data:video/mp4;base64," + base64.b64encode(data).decode()):
        assert numbers(open_video(source)) == [0, 1, 2, 3, 4]
    for source in (path, str(path), path.as_uri()):  # files are read in place
        assert numbers(open_video(source, Limits(bytes=1))) == [0, 1, 2, 3, 4]


@pytest.fixture
def work(monkeypatch):
    """Counts the packets read, the frames decoded and the pictures made."""
    done = {"packets": 0, "decode": 0, "picture": 0}

    def count_items(owner, name):
        def counting(*arguments, real=getattr(owner, name)):  # noqa: B008
            for item in real(*arguments):
                done[name] += 1
                yield item

        monkeypatch.setattr(owner, name, counting)

    def picture(*arguments, real=video_picture.Display.picture):
        done["picture"] += 1
        return real(*arguments)

    count_items(video_container.VideoTrack, "packets")
    count_items(video_decoder, "decode")
    monkeypatch.setattr(video_picture.Display, "picture", picture)
    return done


@pytest.mark.parametrize(("format", "trimmed"), [("mp4", 0), ("mp4", 5), ("matroska", 0), ("mpegts", 0)])
def test_work_follows_the_frames_kept(format, trimmed, work):
    video = open_video(remuxed(clip(60), format, repeat=100, shift=-trimmed / 10))
    assert len(video.probe.times) == 6000 - trimmed
    assert work["packets"] < 500 or format == "mpegts"
    places = list(range(11, 5990, 751))
    pictures = video.frames(video.probe.times[places])
    assert (number_of(next(pictures)), work["picture"]) == (11 + trimmed, 1)
    assert [number_of(picture) for picture in pictures] == [(place + trimmed) % 60 for place in places[1:]]
    assert work["picture"] == 8
    assert work["decode"] <= 8 * 17


def test_a_long_clip_with_one_pause_is_not_taken_for_constant():
    times = [(n + 3 * (n > 600)) / 10 for n in range(1100)]
    video = open_video(clip([numbered(n, (16, 16)) for n in range(1100)], times=times))
    assert video.probe.times.tolist() == times
    assert numbers(video, [600, 601]) == [600, 601]


@pytest.mark.parametrize(
    ("format", "codec", "more"),
    [
        ("matroska", "libx264", {"sound": 70}),
        ("webm", "libvpx-vp9", {"muxer": {"live": "1"}}),
        ("webm", "libvpx-vp9", {"pix_fmt": "yuva420p"}),  # its blocks come in groups
    ],
)
def test_long_matroska_at_a_variable_rate_is_known_without_reading_every_packet(format, codec, more, work, monkeypatch):
    monkeypatch.setattr(video_matroska, "WINDOW_BYTES", 101)  # so that headers lie across its edge
    times = [(10 * n + 7 * (n > 300) - 7 * (n > 310)) / 100 for n in range(600)]
    video = open_video(clip([numbered(n, (16, 16)) for n in range(600)], 10, format, codec, times=times, **more))
    assert (video.probe.times.tolist(), video.probe.warnings) == (times, ())
    assert work["packets"] < 300
    assert numbers(video, [5, 305, 599]) == [5, 305, 599]
    assert work["decode"] <= 3 * 17


def test_times_must_be_the_probes():
    video = open_video(clip(5))
    assert numbers(video, []) == []
    for times in ([0.05], [9.0], [0.2, 0.1]):
        with pytest.raises(ValueError, match="current probe"):
            list(video.frames(times))


def test_av_is_imported_only_for_a_file():
    code = "import sys, mirada.media.video.opening; sys.exit('av' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
