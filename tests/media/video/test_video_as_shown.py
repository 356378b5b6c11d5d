"""Whole files whose frames are not plain: see-through, deep, interlaced, of changing size, or in an animation."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.image.item import ImageItem
from mirada.media.video import container as video_container
from mirada.media.video.item import ProbeChanged
from mirada.media.video.opening import open_video
from tests.media.video.test_video_files import assert_plays, first_picture, numbers
from tests.samples.clips import LOSSLESS, SIZE, clip, number_of, numbered, played, remuxed


def pictures(video):
    return list(video.frames(video.probe.times))


def packets_of(codec, frames, options=None):
    coder = av.CodecContext.create(codec, "w")
    coder.width, coder.height = frames[0].size
    coder.pix_fmt = "yuv420p"
    coder.time_base = Fraction(1, 10)
    coder.options = options or {}
    coder.thread_count = 1
    packets = []
    for number, picture in enumerate(frames):
        frame = av.VideoFrame.from_image(picture)
        frame.pts = number
        packets += coder.encode(frame)
    return [(bytes(packet), packet.is_keyframe) for packet in packets + coder.encode()]


def muxed(packets, format, codec, size=SIZE, rate=10, ticks=None, **muxer):
    """`packets` are bytes, each with whether it is a keyframe. `ticks` says how long each lasts."""
    with av.open(file := io.BytesIO(), "w", format, options=muxer) as out:
        stream = out.add_mux_stream(codec, rate=rate, width=size[0], height=size[1])
        clock = 0
        for (data, is_key), length in zip(packets, ticks or [1] * len(packets), strict=True):
            packet = av.Packet(data)
            packet.stream = stream
            packet.time_base = Fraction(1, rate)
            packet.pts = packet.dts = clock
            packet.duration = length
            packet.is_keyframe = is_key
            out.mux(packet)
            clock += length
    return file.getvalue()


def black(alpha):
    return Image.new("RGBA", SIZE, (0, 0, 0, alpha))


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_webms_transparency_is_laid_over_white(codec):
    frames = [av.VideoFrame.from_ndarray(np.asarray(black(4 * n)), "rgba") for n in range(60)]
    options = {"g": "12", "auto-alt-ref": "0", "crf": "4", "qmax": "4", "deadline": "realtime"}
    video = open_video(clip(frames, 10, "webm", codec, pix_fmt="yuva420p", options=options))
    places = [0, 1, 55, 59]
    shown = [picture.getpixel((9, 9))[0] for picture in video.frames(video.probe.times[places])]
    assert shown == pytest.approx([255 - 4 * place for place in places], abs=1)


@pytest.mark.parametrize("pix_fmt", ["gray16le", "gray10le", "gbrp12le", "yuv422p10le", "yuva444p16le"])
def test_deep_samples_are_scaled(pix_fmt):
    data = clip([Image.new("RGB", SIZE, (77, 77, 77))], 10, "matroska", "ffv1", pix_fmt=pix_fmt)
    assert first_picture(data).getpixel((9, 9)) == pytest.approx((77, 77, 77), abs=2)


def hdr_pixel(curve, *values):
    """As a flat frame of BT.2020 is shown, from its luma and its two chromas in 10 bits."""

    def prepare(stream):
        stream.codec_context.color_trc = curve
        stream.codec_context.color_primaries = stream.codec_context.colorspace = 9

    frame = av.VideoFrame(*SIZE, "yuv444p10le")
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
    return first_picture(clip([frame], options=LOSSLESS, pix_fmt="yuv444p10le", prepare=prepare)).getpixel((9, 9))


@pytest.mark.parametrize(("curve", "signals"), [(16, (0.38, 0.58, 0.65, 0.9)), (18, (0.38, 0.75, 0.85, 1))])
def test_hdr_is_tone_mapped(curve, signals):
    """ITU-R BT.2408 gives the first two signals: a grey card of 26 nits, and white paper of 203."""
    grey, paper, bright, brighter = (hdr_pixel(curve, 64 + 876 * signal, 512, 512)[1] for signal in signals)
    assert grey == pytest.approx(255 * (26 / 203) ** (1 / 2.4), abs=3)
    assert 235 < paper < bright < brighter


def test_hdr_colours_are_as_ffmpeg_converts_them():
    """The colour was recorded from PyAV's `reformat` with BT.709 as its target, which takes seconds."""
    assert hdr_pixel(16, 400, 480, 530) == pytest.approx((139, 103, 72), abs=4)


@pytest.mark.parametrize(("format", "count"), [("webm", 5), ("webm", 120), ("ivf", 5), ("mp4", 400)])
def test_a_clip_that_grows_is_planned_at_its_full_size(format, count):
    sizes = [(32, 24), (128, 96), (48, 112)]
    options = {"deadline": "realtime", "cpu-used": "8", "g": "5"}
    parts = [packets_of("libvpx-vp9", [numbered(7, size)] * 5, options) * (count // 5) for size in sizes]
    data = muxed([packet for part in parts for packet in part], "webm", "vp9", sizes[0])
    video = open_video(remuxed(data, format))
    assert (video.probe.size, video.probe.warnings) == ((128, 112), ())
    _, large, _ = video.frames(video.probe.times[::count])
    assert np.abs(np.asarray(large.crop((0, 8, 128, 104)), int) - numbered(7, (128, 96))).mean() < 1


def test_a_brief_change_of_size_is_found_by_decoding():
    small, large = (packets_of("libvpx", [numbered(7, size)]) for size in (SIZE, (128, 96)))
    video = open_video(muxed(small + large + small * 98, "webm", "vp8"))
    with pytest.raises(ProbeChanged):
        pictures(video)
    assert (video.probe.size, video.probe.warnings, numbers(video)) == ((128, 96), (), [7] * 100)


def flv_pictures(data, delay):
    """The tags that hold the codec's header and the frames, so many milliseconds later."""
    at, tags = 13, []
    while at < len(data):
        tag = data[at : at + 15 + int.from_bytes(data[at + 1 : at + 4])]
        at += len(tag)
        if tag[0] == 9 and tag[12] != 2:
            tags.append(tag[:4] + (int.from_bytes(tag[4:7]) + delay).to_bytes(3) + tag[7:])
    return b"".join(tags)


@pytest.mark.parametrize(("format", "count"), [("flv", 150), ("mp4", 150), ("mp4", 600)])
def test_a_new_codec_header_holds_for_all_later_frames(format, count):
    """The header is not repeated among the frames. The longest clip is probed by its index."""
    sizes = [SIZE, (96, 72)]
    first, second = (
        clip([numbered(lap * count + n, size) for n in range(count)], format="flv") for lap, size in enumerate(sizes)
    )
    data = first[:13] + flv_pictures(first, 0) + flv_pictures(second, 100 * count)
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", format) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                packet.duration = 100
                out.mux(packet)
    video = open_video(data if format == "flv" else file.getvalue())
    assert (video.probe.size, video.probe.warnings) == (sizes[1], ())
    for places in ([count + 100], [0, 100, count + 60, 2 * count - 1]):
        assert numbers(video, places) == places


def test_a_palette_holds_for_all_later_frames():
    palette = np.zeros((256, 4), np.uint8)
    palette[:, 0] = palette[1] = 255  # all are opaque, and the second is white
    indices = [np.asarray(numbered(n).convert("L")) // 255 for n in range(60)]
    frames = [av.VideoFrame.from_ndarray((frame, palette), "pal8") for frame in indices]
    assert numbers(open_video(clip(frames, 10, "avi", "rawvideo", pix_fmt="pal8")), [9, 59]) == [9, 59]


@pytest.mark.parametrize(("alpha", "shown"), [(0, 0), (100, 155)])
def test_an_avis_fourth_byte_is_transparency_only_if_it_is_used(alpha, shown):
    frames = [av.VideoFrame.from_ndarray(np.asarray(black(alpha)), "rgba")] * 2
    assert first_picture(clip(frames, 10, "avi", "rawvideo", pix_fmt="bgra")).getpixel((9, 9)) == (shown,) * 3


def test_the_shape_of_pixels_may_change():
    def broadcast(aspect):
        def prepare(stream):
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)

        return clip([Image.new("RGB", SIZE, "white")] * 12, format="mpegts", prepare=prepare)

    video = open_video(broadcast(1) + broadcast(2))
    assert [picture.getbbox() for picture in video.frames(video.probe.times[[3, 18]])] == [
        (32, 0, 96, 48),
        (0, 0, 128, 48),
    ]


INDEX, FILLER = (bytes.fromhex("060e2b34" + key) for key in ("025301010d01020101100100", "010101020301021001000000"))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("codec", ["mpeg2video", "libx264"])
def test_mxf_needs_no_index(codec, indexed):
    """Its second half is noisy, so a frame's place in the file does not follow from its time."""
    noise = np.random.default_rng(0).integers(0, 90, (200, 48, 64, 3), np.uint8)
    frames = [Image.fromarray(np.asarray(numbered(n)) ^ noise[n] * (n >= 100)) for n in range(200)]
    data = clip(frames, 25, "mxf", codec)
    assert INDEX in data
    assert_plays(data if indexed else data.replace(INDEX, FILLER), range(200), 25)


@pytest.mark.parametrize("format", ["mxf", "mpeg"])
def test_a_file_without_seeking_is_not_read_again_for_each_frame(format, monkeypatch):
    video = open_video(clip(1000, 25, format, "mpeg2video"))
    opened, real = [], video_container.open_file
    monkeypatch.setattr(video_container, "open_file", lambda *given: opened.append(None) or real(*given))
    assert numbers(video, slice(50, None, 59)) == list(range(50, 1000, 59))
    assert len(opened) <= 4


def golomb(number):
    digits = f"{number + 1:b}"
    return "0" * (len(digits) - 1) + digits


def unit(kind, bits):
    bits += "0" * (-len(bits) % 8)
    return b"\0\0\0\1" + bytes([kind]) + int(bits, 2).to_bytes(len(bits) // 8)


def h264_frame(number, as_fields):
    """The packets of a flat grey frame of 16x32 at 25 a second, whose macroblocks are stored uncompressed."""
    zero = golomb(0)
    timing = "1" + "0000" + "1" + f"{1 << 16 | 0x0101:032b}{50 * (1 << 16 | 0x0101):032b}" + "1" + "0000"
    sequence = "01001101" + "0" * 8 + "00011110" + zero * 2 + golomb(2) + golomb(1) + "0" + zero * 2 + "0010"
    picture = zero * 2 + "00" + zero * 3 + "000" + zero * 3 + "000"
    sets = unit(0x67, sequence + timing + "1") + unit(0x68, picture + "1")
    block = bytes([40 + 10 * number]) * 256 + b"\x80" * 128
    start, uncompressed = zero + golomb(7) + zero + "0000", golomb(25)
    fresh = golomb(number % 2) + "00" + zero + uncompressed
    if not as_fields:
        return [sets + unit(0x65, start + "0" + fresh) + block + unit(0, uncompressed)[5:] + block + b"\x80"]
    top = sets + unit(0x65, start + "10" + fresh) + block + b"\x80"
    return [top, unit(0x61, start + "110" + zero + uncompressed) + block + b"\x80"]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("format", ["mpegts", "matroska", "mp4", "bare", "joined"])
def test_two_fields_are_one_frame(format, mixed):
    frames = [h264_frame(number, as_fields=not mixed or number % 3 != 1) for number in range(12)]
    packets = [(data, data is frame[0]) for frame in frames for data in frame]
    ticks = [2 // len(frame) for frame in frames for _ in frame]
    laps = 2 if format == "joined" else 1
    data = muxed(packets, "mpegts", "h264", (16, 32), 50, ticks) * laps
    if format == "bare":
        data = b"".join(packet for packet, _ in packets)
    elif format in ("matroska", "mp4"):
        data = remuxed(data, format)
    video = open_video(data)
    assert video.probe.times.tolist() == [number / 25 for number in range(12 * laps)]
    assert (video.probe.duration, video.probe.warnings) == (pytest.approx(laps * 12 / 25), ())
    greys = [(40 + 10 * number - 16) * 255 / 219 for number in range(12)] * laps
    assert [picture.getpixel((8, 8))[0] for picture in pictures(video)] == pytest.approx(greys, abs=2)


def test_interlaced_frames_that_speed_up_are_not_taken_for_fields():
    times = [n / 5 for n in range(20)] + [4 + n / 25 for n in range(10)]
    video = open_video(clip(30, 25, "matroska", times=times, options={"flags": "+ildct"}))
    assert (video.probe.times.tolist(), numbers(video)) == (pytest.approx(times), list(range(30)))


def test_movement_is_deinterlaced_and_still_detail_is_kept():
    def field(number):
        pixels = np.zeros((48, 64), np.uint8)
        pixels[:24, 6 * number : 6 * number + 6] = 255
        pixels[32::2] = 255
        return pixels

    # The encoder marks the odd lines as the earlier field.
    woven = [np.where(np.arange(48)[:, None] % 2, field(2 * n), field(2 * n + 1)) for n in range(4)]
    options = {"qp": "1", "flags": "+ildct"}
    video = open_video(clip([Image.fromarray(frame).convert("RGB") for frame in woven], options=options))
    for number, picture in enumerate(pictures(video)):
        wrong = np.abs(np.asarray(picture.convert("L"), int) - field(2 * number))
        assert max(wrong[2:20].max(), wrong[32:].max()) < 20


def test_a_hidden_frame_is_no_damage():
    packets = packets_of("libvpx", [numbered(n) for n in range(8)], {"g": "1"})
    for place in (3, 7):
        data, is_key = packets[place]
        packets[place] = bytes([data[0] & ~0x10]) + data[1:], is_key  # this clears VP8's show_frame
    data = muxed(packets, "webm", "vp8")
    assert played(data) == [0, 1, 2, 4, 5, 6]
    video = open_video(data)
    assert (numbers(video), video.probe.warnings) == ([0, 1, 2, 2, 4, 5, 6, 6], ())


def test_an_avi_that_ends_in_empty_frames_is_not_cut_off():
    packets = packets_of("mpeg4", [numbered(n) for n in range(5)])
    video = open_video(muxed(packets, "avi", "mpeg4", ticks=[1, 1, 1, 1, 20]))
    assert (numbers(video), video.probe.warnings) == ([0, 1, 2, 3, 4], ())


def animation(format, frames, **options):
    frames[0].save(file := io.BytesIO(), format, save_all=True, append_images=frames[1:], **options)
    return file.getvalue()


SAVING = {"GIF": {}, "PNG": {}, "WEBP": {"lossless": True}, "AVIF": {"speed": 10, "max_threads": 1, "quality": 100}}


@pytest.mark.parametrize("tail", [b"", bytes(600), b"A comment that was added.\n"], ids=["bare", "padded", "comment"])
@pytest.mark.parametrize("format", SAVING)
def test_an_animated_picture_is_a_video(format, tail):
    frames = [numbered(n + 1) for n in range(4)]
    video = open_video(animation(format, frames, duration=[100, 200, 100, 2000], **SAVING[format]) + tail)
    assert (video.probe.times.tolist(), video.probe.duration) == ([0, 0.1, 0.3, 0.4], 2.4)
    assert (video.probe.size.width, video.probe.size.height, video.probe.warnings) == (*SIZE, ())
    assert numbers(video, [1, 1, 3]) == [2, 2, 4]


@pytest.mark.parametrize("oddity", ["a stray byte", "a last comment"])
def test_an_odd_gif_plays_as_a_plain_one(oddity):
    data = animation("GIF", [numbered(n + 1) for n in range(4)], duration=100)
    last = data.rindex(b"!\xf9\x04")
    odd = data[:last] + b"\0" + data[last:] if oddity == "a stray byte" else data[:-1] + b"!\xfe\x02hi\0;"
    for video in map(open_video, (data, odd)):
        assert (numbers(video), video.probe.duration, video.probe.warnings) == ([1, 2, 3, 4], 0.4, ())


@pytest.mark.parametrize("format", ["PNG", "WEBP", "AVIF"])
def test_an_animations_transparency_is_laid_over_white(format):
    video = open_video(animation(format, [black(0), black(100), black(255)], duration=100, **SAVING[format]))
    assert [picture.getpixel((9, 9))[0] for picture in pictures(video)] == pytest.approx([255, 155, 0], abs=2)


def test_an_apng_of_16_bits():
    data = clip(9, 10, "apng", "apng", pix_fmt="rgba64be")
    video = open_video(data)
    assert (numbers(video), video.probe.warnings) == (list(range(9)), ())


def test_a_heif_sequence_is_a_video_or_an_image():
    data = clip(30, 10, "mp4", "libx265", muxer={"brand": "msf1"}).replace(b"vide\0", b"pict\0")
    assert_plays(data, range(30), 10)
    image = ImageItem(data)
    assert (image.probe.size, number_of(image.decode())) == (SIZE, 0)
    assert ["only one is used" in warning for warning in image.probe.warnings] == [True]


def test_a_webp_keeps_to_the_limits():
    data = animation("WEBP", [numbered(n) for n in range(4)], duration=1000)
    for name, amount in [("frames", 4), ("seconds", 4), ("pixels", 64 * 48)]:
        assert number_of(pictures(open_video(data, Limits(**{name: amount})))[3]) == 3
        with pytest.raises(RequestError, match=f"media_limits.{name}"):
            open_video(data, Limits(**{name: amount - 1}))
    with pytest.raises(RequestError, match="an image, not a video"):
        open_video(animation("WEBP", [numbered(1)]))
