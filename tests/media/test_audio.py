"""Sound from files and arrays, against signals that are known at every rate; log-mel against transformers."""

import struct
import tracemalloc

import numpy as np
import pytest
import torch
from av.stream import Disposition

from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.media.audio.item import NoSound
from mirada.media.audio.mel import log_mel, mel_filters
from mirada.media.audio.opening import open_audio, read_audio
from mirada.media.dummy import dummy_sound
from mirada.media.identify import identify
from mirada.media.video.opening import open_video
from tests.samples.clips import clip
from tests.samples.recordings import RATE, as_integers, multitrack, recording, talkie, tones, wav

INNER = slice(800, -800)  # a filter rings where a signal starts and stops


def heard(item, warning=None, limits=None):
    samples, warnings = read_audio(item, RATE, limits or Limits())
    assert samples.dtype == np.float32
    assert any(warning in text for text in warnings) if warning else not warnings
    return samples


def track(data):
    sound = open_video(data).sound(RATE, lambda: None)
    return sound.samples(range(sound.probe.samples)), sound.probe.warnings


def error(samples, expected):
    return np.sqrt(np.mean((samples[: len(expected)] - expected)[INNER] ** 2))


@pytest.mark.parametrize(
    ("format", "codec", "rate", "most"),
    [
        *(("wav", f"pcm_{kind}le", 44_100, 1e-4) for kind in ("s16", "s24", "s32", "s64", "f32", "f64")),
        ("wav", "pcm_u8", 11_025, 0.01),
        ("wav", "pcm_mulaw", 8000, 0.01),
        ("aiff", "pcm_s16be", 22_050, 1e-4),
        ("ipod", "alac", 32_000, 1e-4),
        ("caf", "alac", 16_000, 1e-4),
        ("flac", "flac", 96_000, 1e-4),
        ("mp3", "libmp3lame", 44_100, 0.02),
        ("ipod", "aac", 44_100, 0.02),
        ("ogg", "libopus", 48_000, 0.02),
        ("webm", "libopus", 48_000, 0.02),
    ],
)
def test_a_file_is_mixed_down_and_resampled_without_a_shift(format, codec, rate, most):
    data = recording(np.stack([tones(2, rate), tones(2, rate, 900)]), rate, format, codec)
    samples = heard(data)
    assert 0 <= len(samples) - 2 * RATE <= (400 if codec == "aac" else 0)
    assert error(samples, (tones(2) + tones(2, pitch=900)) / 2) < most
    assert identify(data) == identify(data, check=False) == ("audio", data)


@pytest.mark.parametrize("channels", [6, 8])
def test_every_channel_counts_alike(channels):
    signals = np.stack([tones(1, pitch=200 * n) for n in range(1, channels + 1)])
    for data in (recording(signals), recording(signals, format="wv", codec="wavpack")):
        assert error(heard(data), signals.mean(axis=0)) < 1e-4


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (0, 0, 1, 0, 0, 0), (1, -1, 0, 0, 0, 0), (1, -1) * 4])
def test_opposite_and_dead_channels_lose_nothing(gains):
    channels = np.outer(gains, tones(9)).astype(np.float32)
    for item in ((channels, RATE), recording(channels)):
        assert error(heard(item), tones(9)) < 1e-3


def test_one_live_channel_among_many_keeps_its_level():
    channels = np.random.default_rng(0).normal(0, 1e-4, (64, 2 * RATE))
    channels[40] += tones(2)
    assert error(heard((channels, RATE)), tones(2)) < 2e-3


def test_a_part_in_opposite_phase_is_heard_beside_what_is_in_phase():
    soft, loud = tones(6, pitch=1500) / 3, tones(6, pitch=100)
    assert error(heard((np.stack([loud + soft, loud - soft]), RATE)), loud + soft) < 2e-3
    turning = np.where(np.arange(len(soft)) < 3 * RATE, soft, -soft)
    samples = heard((np.stack([soft, turning]), RATE))
    assert (
        error(samples, soft[: 5 * RATE // 2]) < 1e-3 and error(samples[7 * RATE // 2 :], soft[7 * RATE // 2 :]) < 1e-3
    )


def voice(pitch, *seconds):
    """It has four syllables in each of those of six seconds."""
    times = np.arange(6 * RATE) / RATE
    return tones(6, pitch=pitch) * (np.isin(times // 1, seconds) & (times % 0.25 < 0.125))


ONE, REPLY, DUBBED, STEADY = voice(400, 0, 1, 4), voice(900, 2, 5), voice(1400, 0, 1, 4), tones(6, pitch=100)


@pytest.mark.parametrize(
    ("tracks", "labels", "expected", "warning"),
    [
        ([0 * ONE, ONE], (), ONE, None),
        ([0 * ONE, ONE], ("eng", "deu"), ONE, None),
        ([0 * ONE, 0 * ONE], (), 0 * ONE, None),
        ([STEADY / 1000, ONE], ("eng", "deu"), (STEADY / 1000 + ONE) / 2, "are mixed"),
        ([ONE, REPLY, 0 * ONE], (), (ONE + REPLY) / 2, "tracks 1, 2 are mixed"),
        ([STEADY, ONE], ("eng", "eng"), (STEADY + ONE) / 2, "are mixed"),
        ([ONE, REPLY], ("eng", "deu"), ONE, "track 1 (eng) is used, and 1 more left out"),
        ([REPLY, ONE], (Disposition.comment, Disposition.default), ONE, "track 2 is used, and 1 more left out"),
        ([ONE, DUBBED], (), ONE, "left out"),
        ([ONE, -ONE], (), ONE, None),
        ([STEADY + ONE / 3, np.roll(STEADY + ONE / 3, 256) / 2], (), STEADY + ONE / 3, None),
        ([STEADY, STEADY + REPLY / 10], (), STEADY + REPLY / 20, "are mixed"),
        ([ONE, ONE + REPLY / 10], (), ONE, "left out"),
    ],
)
def test_tracks_are_mixed_unless_one_stands_in_for_another(tracks, labels, expected, warning):
    assert error(heard(multitrack(tracks, labels), warning), expected) < 1e-4


def test_tracks_share_one_clock_and_one_limit():
    data = multitrack([tones(1), tones(1, pitch=900)], starts=(2, 0))
    expected = np.concatenate([tones(1, pitch=900), np.zeros(RATE), tones(1)]) / 2
    assert error(heard(data, "mixed"), expected) < 1e-4
    first = np.concatenate([np.zeros(2 * RATE), tones(1)])
    assert error(heard(data, "1 more left out", Limits(samples=3 * RATE // 2)), first) < 1e-4
    with pytest.raises(RequestError, match=r"media_limits\.samples"):
        read_audio(data, RATE, Limits(samples=RATE // 2))


def test_what_the_model_cannot_hear_does_not_fold_back():
    assert np.abs(heard((tones(1, 48_000, 8600), 48_000))[INNER]).max() < 1e-3
    assert error(heard((tones(1, 48_000, 6900), 48_000)), tones(1, pitch=6900)) < 1e-3


def test_samples_at_the_models_rate_are_kept_to_the_bit(tmp_path):
    integers = as_integers(tones(5))
    (path := tmp_path / "named wrongly.mp3").write_bytes(wav(tones(5)))
    exact = integers / np.float32(2**15)
    forms = [integers, integers.astype(">i2"), integers.astype(np.int32) << 16, exact.astype(float), exact.tolist()]
    forms += [torch.tensor(exact, requires_grad=True), exact[None], exact[:, None], np.stack([exact] * 2, axis=1)]
    for item in [path, str(path), path.read_bytes(), *((form, RATE) for form in forms), [exact, np.float32(RATE)]]:
        assert np.array_equal(heard(item), exact)
    assert np.array_equal(heard((integers.tolist(), RATE), "read as 16-bit"), exact)
    assert np.array_equal(heard((integers.astype(np.int32), RATE), "read as 16-bit"), exact)
    assert np.array_equal(heard((np.array([0, 128, 192], np.uint8), RATE)), [-1, 0, 0.5])
    assert np.array_equal(heard((integers.astype(np.float32), RATE), "expects -1 to 1"), integers)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 44_101])
def test_any_length_and_any_span(rate):
    for count in (1, 2, 50):
        for item in (wav(np.full(count, 0.5), rate), (np.full(count, 0.5), rate)):
            assert len(samples := heard(item)) == -(-count * RATE // rate)
            assert samples.max() > 0.01
    random = np.random.default_rng(rate)
    for item in (wav(tones(9, rate), rate), (tones(9, rate), rate)):
        whole, audio = heard(item), open_audio(item, RATE)
        assert error(whole, tones(9)) < 1e-4
        for start, stop in np.sort(random.integers(0, len(whole), (4, 2))).tolist():
            assert np.array_equal(audio.samples(range(start, stop)), whole[start:stop])


def test_samples_are_counted_whatever_the_header_says():
    def stating(whole, samples):
        return data[:4] + struct.pack("<I", whole) + data[8:40] + struct.pack("<I", samples) + data[44:]

    data, tag = wav(tones(2)), b"\x64\0\0\0" + b"x" * 100
    unknown = [stating(size, size) for size in (0, 2**31 - 1, 2**32 - 1)]
    tagged = [data + b"TAG" + bytes(125), stating(len(data) + 100, 4 * RATE) + b"note" + tag]
    for file in (*unknown, *tagged, stating(36, 0), stating(10**6, 4 * RATE)):
        assert np.array_equal(heard(file), heard(data))
    piped = bytearray(recording(tones(2), format="aiff", codec="pcm_s16be"))  # as SoX writes it
    for name, after, size in [(b"FORM", 4, 0x7F000050), (b"COMM", 10, 0x3F800000), (b"SSND", 4, 0x7F000008)]:
        struct.pack_into(">I", piped, piped.index(name) + after, size)
    assert len(heard(bytes(piped))) == 2 * RATE
    assert np.array_equal(heard(stating(2084, 2048), "longer than its header"), heard(data))
    assert len(heard(recording(tones(2, 48_000), 48_000, "webm", "libopus", {"live": "1"}))) == 2 * RATE
    assert len(heard(data[:-3200], "cut off")) == 1.9 * RATE
    mp3 = recording(tones(6), format="mp3", codec="libmp3lame")
    assert len(heard(mp3[: len(mp3) // 2], "cut off")) == pytest.approx(3 * RATE, rel=0.05)


@pytest.mark.parametrize(("format", "codec", "second"), [("adts", "aac", 24_000), ("ogg", "libopus", 48_000)])
def test_recordings_joined_end_to_end_are_heard_whole(format, codec, second):
    parts = [recording(tones(2, rate), rate, format, codec) for rate in (48_000, second)]
    samples, _ = read_audio(b"".join(parts), RATE)
    assert len(samples) == pytest.approx(sum(len(heard(part)) for part in parts), abs=400)
    assert np.abs(samples[-RATE:]).mean() > 0.2


def test_a_videos_sound_keeps_the_frames_clock():
    one, two = tones(1), tones(1, pitch=900)
    samples, warnings = track(data := talkie({0.5: one, 2.5: two}))
    assert np.array_equal(samples, np.concatenate([np.zeros(RATE // 2), one, np.zeros(RATE), two]))
    assert "gaps" in warnings[0]
    assert np.array_equal(heard(data, "gaps"), samples)
    assert identify(data)[0] == "video"
    samples, warnings = track(data := talkie({0: tones(3)}, first_frame=1))
    assert np.array_equal(samples, tones(3)[RATE:])
    assert "before the video's first frame" in warnings[0]
    assert np.array_equal(heard(data), tones(3))


@pytest.mark.parametrize("format", ["mp4", "mpegts", "matroska"])
@pytest.mark.parametrize("start", [0, 1])
def test_a_codecs_delay_does_not_shift_a_videos_sound(format, start):
    samples, warnings = track(talkie({start: tones(2)}, format=format, codec="aac"))
    assert error(samples[start * RATE :], tones(2)) < 0.02
    assert not warnings


def test_a_clip_without_sound_says_so():
    for read in (track, heard):
        with pytest.raises(NoSound, match="has no sound"):
            read(clip(3))


def _halved(data):
    return data[: len(data) // 2]


def _holed(data):
    return data[: len(data) // 3] + bytes(len(data) // 3) + data[2 * len(data) // 3 :]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"<html>404</html>" * 99, "not audio"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n", "not audio"),
        (lambda: wav(tones(1))[:44], "no samples"),
        (lambda: _halved(wav(tones(3))), "cut off: of its [23].[0-9]+ seconds, 1.499 decode"),
        (lambda: _halved(recording(tones(3))), "cut off"),
        *(
            (lambda kind=kind: _halved(recording(tones(3), RATE, *kind)), "cut off: of its 3.000 seconds")
            for kind in [("wav", "pcm_s16le", {"rf64": "always"}), *((f, "pcm_s16be") for f in ("aiff", "au", "caf"))]
        ),
        (lambda: wav(tones(1)) * 2, "several WAV files"),
        (lambda: _holed(recording(tones(3))), "damaged"),
        (lambda: _halved(recording(tones(3), format="ipod", codec="aac")), "header is lost"),
        (lambda: recording(tones(1) * np.nan, format="wav", codec="pcm_f32le"), "not finite"),
        (lambda: wav(tones(1), 1), "sample rate must be"),
        (lambda: tones(1), "need their rate"),
        (lambda: tones(1).tolist(), "need their rate"),
        (lambda: (tones(1), None), "need their rate"),
        (lambda: (RATE, tones(1)), "need their rate after them"),
        *((lambda rate=rate: (tones(1), rate), "sample rate must be") for rate in (0, -1, 1.5, "16000", True, np.nan)),
        *((lambda bad=bad: ([0, bad], RATE), "not finite") for bad in (np.nan, np.inf, -np.inf, 1e300, 1e20)),
        (lambda: (np.zeros((2, 0)), RATE), "no samples"),
        (lambda: (np.zeros((2, 2, 9)), RATE), "of shape"),
        (lambda: (np.zeros((80, 3000)), RATE), "number of channels"),
        (lambda: ([[0.0], [0.0, 1.0]], RATE), "list of numbers"),
        (lambda: (np.zeros(9, complex), RATE), "not 'complex128'"),
        (lambda: ("a.wav", RATE), "integers or floating-point"),
        (lambda: ["a.wav", "b.wav"], "one recording"),
        (lambda: 3, "not int"),
    ],
)
def test_bad_input_is_refused_by_name(make, cause):
    with pytest.raises(RequestError, match=cause):
        read_audio(make(), RATE)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("webm", "libopus")])
def test_any_damage_gives_samples_or_a_refusal(format, codec):
    data, random, answered = recording(tones(1), format=format, codec=codec), np.random.default_rng(0), 0
    for _ in range(30):
        spoilt = np.frombuffer(data, np.uint8).copy()
        spoilt[random.integers(0, random.choice([60, 700, len(data)]), 3)] = random.integers(0, 256, 3)
        try:
            samples, _ = read_audio(spoilt.tobytes(), RATE, Limits(audio_seconds=60))
        except RequestError:
            continue
        assert len(samples)
        assert np.isfinite(samples).all()
        answered += 1
    assert answered > 10


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_small_file_that_decodes_to_much_is_refused_before_any_is_held():
    silence = recording(np.zeros(120 * RATE, np.float32))

    def refused():
        for item, limits, name in [
            (silence, Limits(audio_seconds=100), "audio_seconds"),
            (silence, Limits(samples=10**6), "samples"),
            (gap, Limits(), "audio_seconds"),
            ((np.broadcast_to(0.0, 10**10), RATE), Limits(), "audio_seconds"),
        ]:
            with pytest.raises(RequestError, match=f"media_limits.{name}"):
                read_audio(item, RATE, limits)

    gap = talkie({0: tones(0.1), 10**6: tones(0.1)})
    assert peak_memory(refused) < 2**20
    assert len(heard(silence, limits=Limits(audio_seconds=120))) == 120 * RATE


def test_memory_is_that_of_the_result():
    data, samples = wav(np.zeros((40 * 48_000, 2), np.float32), 48_000), np.zeros(100 * RATE, np.float32)
    assert peak_memory(lambda: heard(data)) < 4 * 40 * RATE + 2**21
    assert peak_memory(lambda: log_mel(samples, 80)) < 4 * 10_000 * 80 + 2**22


def test_reading_stops_when_nobody_waits():
    calls = []

    def check_cancelled():
        calls.append(None)
        if len(calls) == 3:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        open_audio(wav(tones(30)), RATE, check_cancelled=check_cancelled)


@pytest.mark.parametrize(("bands", "fft_size", "hop"), [(80, 400, 160), (128, 400, 160), (40, 512, 100)])
def test_log_mel_equals_the_reference(bands, fft_size, hop):
    from transformers import WhisperFeatureExtractor

    reference = WhisperFeatureExtractor(feature_size=bands, n_fft=fft_size, hop_length=hop)
    sound = np.pad(dummy_sound(5, RATE), (0, RATE))
    for count in (hop, hop + 1, 257, 2 * hop, 256 * hop, 257 * hop + 3, len(sound)):
        expected = reference._np_extract_fbank_features(sound[None, :count], "cpu")[0].T
        np.testing.assert_allclose(log_mel(sound[:count], bands, fft_size, hop), expected, atol=1e-5, rtol=0)
    assert log_mel(sound[:1], bands, fft_size, hop).shape == (0, bands)


@pytest.mark.parametrize(("slaney", "options"), [(True, {"norm": "slaney", "mel_scale": "slaney"}), (False, {})])
def test_mel_filters_equal_the_reference(slaney, options):
    from transformers.audio_utils import mel_filter_bank

    expected = mel_filter_bank(513, 128, 125, 7600, RATE, **options)
    np.testing.assert_allclose(mel_filters(128, 1024, RATE, 125, 7600, slaney), expected, atol=1e-12)
